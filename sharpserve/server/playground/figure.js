// Figure 1 of the Activation Decoding paper: one token's activation by layer and prompt position.

import { fetchActivations } from "./api.js";
import { createElement, formatPercent, showStats, showStatus, formatToken, setLevel } from "./dom.js";

const TITLE = "Activation by layer and prompt position";
const LAYERS_PER_TICK = 5;

/** A token that isn't valid UTF-8 comes as "bytes:" and its escaped bytes. */
function parseTokenBytes(token) {
  if (!/^bytes:(\\x\w\w)+$/.test(token)) return new TextEncoder().encode(token);
  return Uint8Array.from(token.split("\\x").slice(1), (digits) => parseInt(digits, 16));
}

/** Each column has a label and a fraction for each layer. The tokens of one character share a column. */
function buildColumns({ prompt, logits, logsumexp, first_position }) {
  const decoder = new TextDecoder();
  const columns = [];
  prompt.map(parseTokenBytes).forEach((bytes, index) => {
    const continuesCharacter = (bytes[0] & 0xc0) === 0x80;
    if (continuesCharacter && !columns.length) return; // Its character starts among the earlier tokens.
    if (!continuesCharacter) columns.push({ label: "", position: first_position + index + 1, fractions: [] });
    const column = columns.at(-1);
    column.label += decoder.decode(bytes, { stream: true });
    column.fractions = logits.map(
      (layer, layerIndex) => (column.fractions[layerIndex] ?? 0) + Math.exp(layer[index] - logsumexp[layerIndex]),
    );
  });
  if (!first_position) return columns;
  const fractions = logits.map((_, layerIndex) =>
    Math.max(0, 1 - columns.reduce((sum, column) => sum + column.fractions[layerIndex], 0)),
  );
  return [{ label: `${columns[0].position - 1} earlier`, fractions }, ...columns];
}

/** A label and a cell for each layer. The style sheet makes it a column, or a row on a narrow screen. */
function createStrip(className, label, cells) {
  const node = createElement("div", `strip ${className}`);
  node.append(createElement("bdi", "label", label), ...cells);
  return node;
}

function createCell(level, title) {
  return Object.assign(setLevel(createElement("i", "cell"), level), { title });
}

function createStrips(columns, { entropy, prompt, first_position }) {
  const ticks = entropy.map((_, layerIndex) =>
    createElement("i", "cell", (layerIndex + 1) % LAYERS_PER_TICK ? "" : layerIndex + 1),
  );
  const positions = columns.map(({ label, position, fractions }) => {
    const name = formatToken(label);
    // The square root keeps small fractions visible.
    const cells = fractions.map((fraction, layerIndex) =>
      createCell(Math.sqrt(fraction), `${name}, layer ${layerIndex + 1}: ${formatPercent(fraction)}`),
    );
    return createStrip(position ? "position" : "position earlier", name, cells);
  });
  const maxEntropy = Math.log(first_position + prompt.length) || 1;
  const bars = entropy.map((nats, layerIndex) =>
    createCell(nats / maxEntropy, `Layer ${layerIndex + 1}: entropy ${nats.toFixed(2)}`),
  );
  return [createStrip("axis", "layer", ticks), ...positions, createStrip("entropy", "entropy", bars)];
}

function formatSummary(columns) {
  const { label, position, fractions } = columns.reduce((best, column) =>
    column.fractions.at(-1) > best.fractions.at(-1) ? column : best,
  );
  const source = position ? `at “${formatToken(label)}”, position ${position}` : `in the ${label} tokens`;
  const scope = columns[0].position ? "" : ` The first strip adds up the prompt’s ${columns[0].label} tokens.`;
  return `In the last layer, ${formatPercent(fractions.at(-1))} of its activation is ${source}.${scope}`;
}

export class Figure {
  #root = document.querySelector("#figure");
  #map = this.#root.querySelector(".map");
  #abortController = new AbortController();

  clear() {
    this.#reset(TITLE, "Choose a token of an answer to see which parts of the prompt activate it.");
    for (const part of this.#root.querySelectorAll(".stats, .map, .legend")) part.hidden = true;
  }

  async show(messages, entry) {
    const signal = this.#reset(`Where the prompt activates “${formatToken(entry.text)}”`, "Reading the layers…");
    showStats(this.#root, {
      probability: formatPercent(Math.exp(entry.logprob)),
      score: formatPercent(entry.score),
      entropy: entry.contextual_entropy.toFixed(2),
    });
    this.#root.querySelector(".stats").hidden = false;
    this.#map.ariaBusy = "true";
    try {
      this.#draw(await fetchActivations(messages, entry.id, signal));
    } catch (error) {
      if (signal.aborted) return;
      this.#map.hidden = true;
      showStatus(this.#root, error.message, { failed: true });
    }
  }

  /** Aborts the pending request, whose response would be for another token. */
  #reset(title, status) {
    this.#abortController.abort();
    this.#abortController = new AbortController();
    this.#root.querySelector("h2").textContent = title;
    showStatus(this.#root, status);
    return this.#abortController.signal;
  }

  #draw(activations) {
    const columns = buildColumns(activations);
    this.#map.replaceChildren(...createStrips(columns, activations));
    this.#map.ariaLabel = `${TITLE}, over ${activations.logits.length} layers and ${columns.length} positions`;
    this.#map.ariaBusy = "false";
    for (const part of this.#root.querySelectorAll(".map, .legend")) part.hidden = false;
    showStatus(this.#root, formatSummary(columns));
    this.#root.scrollIntoView({ block: "nearest" }); // On a phone it is below both outputs.
  }
}
