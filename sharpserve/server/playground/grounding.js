// An output as sentences that are coloured by support, and the documents with a sentence's citations marked.

import { createElement, formatPercent, setLevel, showStatus } from "./dom.js";

/** The API's offsets count code points, and a string's indices don't. */
const sliceCodePoints = (text, start, end) => Array.from(text).slice(start, end).join("");

export class SentenceView {
  #pendingText = new Text(); // The text after the last scored sentence.
  #pendingStart = 0;
  #onSelectSpan;

  constructor(root, onSelectSpan) {
    root.append(this.#pendingText);
    this.#onSelectSpan = onSelectSpan;
  }

  addChoice({ delta, grounding }) {
    this.#pendingText.data += delta.content ?? "";
    for (const span of grounding?.spans ?? []) {
      const sentence = setLevel(createElement("span", "sentence", span.text), span.score);
      Object.assign(sentence, { role: "button", tabIndex: 0, title: `Support ${formatPercent(span.score)}` });
      sentence.addEventListener("click", () => this.#onSelectSpan(sentence, span));
      sentence.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        sentence.click();
      });
      const text = this.#pendingText.data;
      this.#pendingText.before(sliceCodePoints(text, 0, span.start - this.#pendingStart), sentence);
      this.#pendingText.data = sliceCodePoints(text, span.end - this.#pendingStart);
      this.#pendingStart = span.end;
    }
  }
}

/** `span` is the selected sentence, if there is one. */
export function showSources(root, documents, span) {
  const paragraphs = documents.map((text, index) => {
    const paragraph = createElement("p", "source");
    const citations = (span?.citations ?? []).filter((citation) => citation.document_index === index);
    let position = 0;
    for (const citation of citations.sort((first, second) => first.start - second.start)) {
      paragraph.append(sliceCodePoints(text, position, citation.start), createElement("mark", "", citation.text));
      position = citation.end;
    }
    paragraph.append(sliceCodePoints(text, position));
    return paragraph;
  });
  root.querySelector(".documents").replaceChildren(...paragraphs);
  if (!span) return showStatus(root, "Choose a sentence of an answer to see the passages that it rests on.");
  showStatus(root, `Support ${formatPercent(span.score)}.${span.citations.length ? "" : " No passage is cited."}`);
  root.scrollIntoView({ block: "nearest" });
}
