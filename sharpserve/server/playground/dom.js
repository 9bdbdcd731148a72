// The page is built from these helpers, which set text and never markup.

export function createElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Gives the element a level from 0 to 1, which the style sheet turns into a colour or a length. */
export function setLevel(node, level) {
  node.style.setProperty("--level", level.toFixed(3));
  return node;
}

export function showStats(root, stats) {
  for (const [name, text] of Object.entries(stats)) {
    root.querySelector(`[data-stat="${name}"]`).textContent = text;
  }
}

export function showStatus(root, text, { failed = false } = {}) {
  const status = root.querySelector(".status");
  status.textContent = text;
  status.classList.toggle("failed", failed);
  if (failed) status.scrollIntoView({ block: "nearest" });
}

export const formatPercent = (fraction) => `${Math.round(fraction * 100)}%`;

/** A token's text as a standalone label, with whitespace made visible. */
export const formatToken = (text) => text.replaceAll("\n", "↵").trim() || "␣";
