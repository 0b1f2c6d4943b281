// The server's OpenAI routes, as the page uses them.

import { isAble } from "./chat.js";
import { askForKey, keyHeaders } from "./key.js";

const ADVICE = {
  context_length_exceeded: "Shorten a message, or start a new chat.",
  body_too_large: "Use smaller images, start a new chat, or raise the server's --max-body-bytes.",
};

function failure({ message, code }) {
  const sentence = message[0].toUpperCase() + message.slice(1).replace(/\.?$/, ".");
  return new Error(Object.hasOwn(ADVICE, code) ? `${sentence} ${ADVICE[code]}` : sentence);
}

/** Asks for a key until the server takes one, or the user gives up. */
async function request(path, options = {}) {
  for (;;) {
    const headers = { "content-type": "application/json", ...keyHeaders() };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Is cuca serve still running?");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null); // a proxy's error is not JSON
    throw failure(body?.error?.message ? body.error : { message: `the server answered ${response.status}` });
  }
}

/** The cards of the models that can chat. */
export async function chatModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((card) => isAble(card, "completion"));
}

/** Gives the chunks of a streamed chat completion. Throws if it fails or breaks off. */
export async function* chunks(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}
