// Connects to the server, and sends each question to both panels.

import { OutputPanel } from "./output.js";
import { fetchModel, setApiKey } from "./api.js";
import { Figure } from "./figure.js";
import { showSources } from "./grounding.js";

const RETRY_MS = 2000;
const EXAMPLE_DOCUMENTS = `The Harlow Bridge opened in 1987. It has two lanes and a path for cyclists.

Crossing is free at night. By day, a car pays four euros.`;
const EXAMPLE_QUESTION = "When did the Harlow Bridge open, and why was it built?";

const getElement = (id) => document.getElementById(id);
const figure = new Figure();
const panels = ["First", "Second"].map((label) => new OutputPanel(label, selectToken, selectSpan));
let requestBody = null; // The request for the displayed outputs.
let abortController = null; // Set while outputs are streaming.

function showNotice(text) {
  getElement("notice").textContent = text;
  getElement("notice").hidden = !text;
}

async function connectToServer() {
  try {
    const { name, methods, supportsGrounding } = await fetchModel();
    getElement("model").textContent = name;
    panels[0].setMethods(methods, "plain");
    panels[1].setMethods(methods, methods.includes("grounded") ? "grounded" : "activation");
    if (supportsGrounding) {
      getElement("documents-field").hidden = false;
      getElement("documents").value ||= EXAMPLE_DOCUMENTS;
      getElement("question").value ||= EXAMPLE_QUESTION;
    }
    showNotice("");
    getElement("unlock").hidden = true;
    getElement("send").disabled = false;
    getElement("question").focus();
  } catch (error) {
    if (error.status === 401) return promptForKey();
    showNotice(`${error.status ? error.message : "The server can’t be reached."} Trying again…`);
    setTimeout(connectToServer, RETRY_MS);
  }
}

function promptForKey() {
  showNotice(getElement("key").value ? "That isn’t this server’s key." : "");
  getElement("unlock").hidden = false;
  getElement("key").focus();
  getElement("key").select();
}

function buildRequestBody() {
  const system = getElement("system").value.trim();
  const documents = getElement("documents").value.split(/\n\s*\n/).filter((text) => text.trim());
  return {
    documents,
    grounding: documents.length > 0,
    messages: [
      ...(system ? [{ role: "system", content: system }] : []),
      { role: "user", content: getElement("question").value },
    ],
    temperature: getElement("temperature").valueAsNumber,
    max_tokens: getElement("max-tokens").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31), // Shared, so that the outputs differ only by method.
  };
}

async function generateOutputs() {
  requestBody = buildRequestBody();
  abortController = new AbortController();
  figure.clear();
  showSources(getElement("sources"), requestBody.documents);
  getElement("sources").hidden = !requestBody.grounding;
  getElement("figure").hidden = getElement("token-legend").hidden = requestBody.grounding;
  setBusy(true);
  await Promise.all(panels.map((panel) => panel.generate(requestBody, abortController.signal)));
  abortController = null;
  setBusy(false);
}

function setBusy(isBusy) {
  getElement("send").textContent = isBusy ? "Stop" : "Ask";
  for (const example of getElement("examples").children) example.disabled = isBusy;
}

function submitQuestion() {
  if (!abortController && !getElement("send").disabled) getElement("ask").requestSubmit();
}

function markSelected(element) {
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  element.ariaCurrent = "true";
}

function selectToken(token, entry) {
  markSelected(token);
  figure.show(requestBody.messages, entry);
}

function selectSpan(sentence, span) {
  markSelected(sentence);
  showSources(getElement("sources"), requestBody.documents, span);
}

function showOptions(isVisible) {
  getElement("options").hidden = !isVisible;
  getElement("toggle-options").ariaExpanded = String(isVisible);
}

getElement("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value.trim());
  connectToServer();
});
getElement("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  generateOutputs();
});
getElement("send").addEventListener("click", (event) => {
  if (!abortController) return;
  event.preventDefault();
  abortController.abort();
});
getElement("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submitQuestion();
});
for (const example of getElement("examples").children) {
  example.addEventListener("click", () => {
    getElement("question").value = example.textContent;
    getElement("documents").value = ""; // These questions are answered from memory.
    for (const panel of panels) panel.replaceMethod("grounded", "activation");
    submitQuestion();
  });
}
getElement("toggle-options").addEventListener("click", () => showOptions(getElement("options").hidden));
getElement("options").addEventListener("invalid", () => showOptions(true), { capture: true });
document.addEventListener("keydown", (event) => event.key === "Escape" && abortController?.abort());
for (const panel of panels) {
  getElement("outputs").append(panel.root);
  // Never show an output under the name of another method.
  panel.onMethodChange(() => panel.clear());
}

figure.clear();
connectToServer();
