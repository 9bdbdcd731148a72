// Usage: node vercel.mjs BASE_URL MODEL. Prints what the SDK got, and what its second turn sent.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name] = process.argv.slice(2);
const sent = [];
const recordingFetch = (url, options) => {
  sent.push(JSON.parse(options.body));
  return fetch(url, options);
};
const model = createOpenAI({ baseURL, apiKey: "unused", fetch: recordingFetch })(name);
const options = { model, temperature: 0, maxOutputTokens: 48, maxRetries: 0 };

const question = { role: "user", content: "What is the capital of France?" };
const first = await generateText({ ...options, messages: [question] });
const second = streamText({
  ...options,
  messages: [question, ...first.response.messages, { role: "user", content: "And of Italy?" }],
});
const texts = [first.text, await second.text];

const capital = z.object({ city: z.enum(["Paris", "Oslo"]) });
const structured = await generateText({
  ...options,
  messages: [question],
  output: Output.object({ schema: capital }),
});
const called = streamText({
  ...options,
  messages: [question],
  tools: { record: tool({ inputSchema: capital }) },
  toolChoice: { type: "tool", toolName: "record" },
});
const [call] = await called.toolCalls;

console.log(JSON.stringify({ texts, secondInput: sent[1].input, object: structured.output, call: call.input }));
