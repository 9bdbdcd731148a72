// The page's requests, which use only the public API.

let apiKey = "";

export function setApiKey(key) {
  apiKey = key;
}

async function sendRequest(path, body, signal) {
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const envelope = await response.json().catch(() => null); // A proxy's error may not be JSON.
  const message = envelope?.error?.message ?? `The server responded with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** The list has the model's name, then that name with the suffix of each method that it can use. */
export async function fetchModel() {
  const { data } = await (await sendRequest("v1/models")).json();
  const [name, ...suffixed] = data.map((model) => model.id);
  return { name, methods: suffixed.map((id) => id.slice(name.length + 1)), supportsGrounding: data[0].supports_grounding };
}

export async function fetchActivations(messages, token, signal) {
  return (await sendRequest("v1/activations", { messages, token, whole_prompt: true }, signal)).json();
}

/** Yields the choice of each chunk. */
export async function* streamChat(body, signal) {
  const response = await sendRequest("v1/chat/completions", { ...body, stream: true, confidence: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (partialLine + read.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw new Error("The connection closed before the output ended.");
}
