// One method's output: its tokens, its confidence and its latency.

import { streamChat } from "./api.js";
import { createElement, formatPercent, showStats, showStatus, setLevel } from "./dom.js";
import { SentenceView } from "./grounding.js";

const TIMER_INTERVAL_MS = 100;
const METHOD_DESCRIPTIONS = {
  plain: "The model’s own output.",
  activation: "Prefers tokens that a few words of the prompt point to.",
  ndad: "Steers away from a copy of the model that can’t use the prompt.",
  sled: "Lets the model’s earlier layers vote on each token.",
  dola: "Prefers tokens that gain probability in the later layers.",
  activation_dola: "Both activation and dola.",
  iti: "Shifts some attention heads towards true answers.",
  context: "Amplifies what the documents or the system message change.",
  rerank: "Generates four answers, and keeps the most reliable.",
  grounded: "Replaces or drops a sentence that the documents don’t support.",
};
const formatDuration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export class OutputPanel {
  #text;
  #select;
  #confidence;
  #onSelectToken;
  #onSelectSpan;
  #entries = new WeakMap();

  /** The listeners get the element and the entry of a token or a sentence that the user chooses. */
  constructor(label, onSelectToken, onSelectSpan) {
    this.root = document.querySelector("#output").content.firstElementChild.cloneNode(true);
    this.#text = this.root.querySelector(".text");
    this.#select = this.root.querySelector("select");
    this.#confidence = this.root.querySelector(".confidence");
    this.#onSelectToken = onSelectToken;
    this.#onSelectSpan = onSelectSpan;
    this.root.ariaLabel = `${label} answer`;
    this.#select.ariaLabel = `${label} method`;
    this.#text.addEventListener("click", (event) => this.#selectToken(event.target));
    this.#text.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  setMethods(methods, selected) {
    this.#select.replaceChildren(...methods.map((name) => new Option(name, name, false, name === selected)));
    this.clear();
  }

  /** Changes the method only if it is `previous`. */
  replaceMethod(previous, next) {
    if (this.#select.value === previous) this.#select.value = next;
  }

  onMethodChange(listener) {
    this.#select.addEventListener("change", listener);
  }

  clear() {
    this.root.querySelector(".description").textContent = METHOD_DESCRIPTIONS[this.#select.value] ?? "";
    this.#text.replaceChildren();
    this.#confidence.replaceChildren();
    showStatus(this.root, "");
    showStats(this.root, { first: "–", total: "–", speed: "–", changed: "–" });
  }

  async generate(body, signal) {
    const run = {
      startTime: performance.now(),
      firstTokenMs: null,
      tokenCount: 0,
      changedCount: 0,
      decoder: new TextDecoder(),
    };
    const timer = setInterval(() => this.#showLatency(run), TIMER_INTERVAL_MS);
    this.clear();
    this.#setBusy(true);
    const sentences = body.grounding ? new SentenceView(this.#text, this.#onSelectSpan) : null;
    let refusal = "";
    try {
      for await (const choice of streamChat({ ...body, decoding: this.#select.value }, signal)) {
        for (const entry of choice.confidence?.tokens ?? []) {
          run.firstTokenMs ??= performance.now() - run.startTime;
          run.tokenCount += 1;
          run.changedCount += entry.changed;
          if (!sentences) this.#addToken(entry, run);
        }
        sentences?.addChoice(choice);
        if (choice.delta.refusal) {
          refusal = choice.delta.refusal;
          showStatus(this.root, refusal);
        }
        if (choice.finish_reason && !refusal) {
          this.#showScore(choice.grounding ?? choice.confidence, sentences ? "fully supported" : "correct");
          if (choice.finish_reason === "length") showStatus(this.root, "Cut off at the token limit.");
        }
      }
    } catch (error) {
      showStatus(this.root, signal.aborted ? "Stopped." : error.message, { failed: !signal.aborted });
    } finally {
      clearInterval(timer);
      this.#showLatency(run);
      this.#setBusy(false);
    }
  }

  #setBusy(busy) {
    this.#text.ariaBusy = String(busy);
    this.#select.disabled = busy;
  }

  #addToken(entry, run) {
    // A character can span tokens. It is shown once, with the statistics of the lowest-scoring token.
    const previous = run.pendingEntry ?? entry;
    const merged = { ...(previous.score < entry.score ? previous : entry), changed: previous.changed || entry.changed };
    const text = run.decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
    run.pendingEntry = text ? null : merged;
    if (!text) return;

    const word = text.trimStart() || text; // The space before it stays unshaded.
    const token = setLevel(createElement("span", merged.changed ? "token changed" : "token", word), 1 - merged.score);
    token.role = "button";
    token.title = `Score ${formatPercent(merged.score)}${merged.changed ? ", changed by the method" : ""}`;
    token.tabIndex = this.#text.firstChild ? -1 : 0; // The output is a single tab stop.
    this.#entries.set(token, { ...merged, text });
    this.#text.append(text.slice(0, -word.length), token);
  }

  #showLatency({ startTime, firstTokenMs, tokenCount, changedCount }) {
    const elapsed = performance.now() - startTime;
    showStats(this.root, {
      first: firstTokenMs === null ? "–" : formatDuration(firstTokenMs),
      total: formatDuration(elapsed),
      speed: tokenCount ? ((1000 * tokenCount) / elapsed).toFixed(1) : "–",
      changed: `${changedCount} of ${tokenCount}`,
    });
  }

  #showScore({ score, calibrated }, outcome) {
    this.#confidence.replaceChildren(
      createElement("strong", "", calibrated ? formatPercent(score) : score.toFixed(2)),
      createElement("span", "", calibrated ? ` likely to be ${outcome}` : " uncalibrated score"),
      setLevel(createElement("i", calibrated ? "gauge" : "gauge uncalibrated"), score),
    );
  }

  #handleKey(event) {
    const token = event.target;
    if (!this.#entries.has(token)) return;
    const targets = {
      ArrowLeft: token.previousElementSibling,
      ArrowRight: token.nextElementSibling,
      Home: this.#text.firstElementChild,
      End: this.#text.lastElementChild,
    };
    if (event.key in targets) this.#focusToken(targets[event.key] ?? token);
    else if (event.key === "Enter" || event.key === " ") this.#selectToken(token);
    else return;
    event.preventDefault();
  }

  #focusToken(token) {
    this.#text.querySelector('[tabindex="0"]').tabIndex = -1;
    token.tabIndex = 0;
    token.focus();
  }

  #selectToken(token) {
    if (!this.#entries.has(token)) return;
    this.#focusToken(token);
    this.#onSelectToken(token, this.#entries.get(token));
  }
}
