// One reply in progress: it reads the stream into its message, and keeps the screen and the store up with it.

import { chunks } from "./api.js";
import { add, requestFields } from "./chat.js";
import { storeChat } from "./storage.js";

export const STORE_MS = 1000;
const PAINT_MS = 40;

export class Run {
  #aborter = new AbortController();
  #painting = false;

  /** Adds the reply to `chat`, after its last message. `card` is its model's, from /v1/models. */
  constructor(chat, card) {
    this.chat = chat;
    this.fields = requestFields(chat);
    this.waitingFor = card.loaded === false ? `Loading ${card.id}…` : "Reading…";
    this.message = add(chat, chat.leaf, { role: "assistant", content: "", thinking: "", model: card.id });
    this.message.placement = card.placement ?? undefined; // for a reply that never gets its last chunk
  }

  stop() {
    this.#aborter.abort();
  }

  /** Calls `paint` now and then while the message grows. A failure is put in the message. */
  async finish(paint) {
    const { chat, message } = this;
    const storing = setInterval(() => storeChat(chat), STORE_MS);
    let began, pieces = 0;
    storeChat(chat);
    try {
      for await (const { choices, timings, placement } of chunks(this.fields, this.#aborter.signal)) {
        const { content = "", reasoning_content: thinking = "" } = choices[0]?.delta ?? {};
        message.content += content;
        message.thinking += thinking;
        message.ending ??= choices[0]?.finish_reason ?? undefined;
        if (timings) Object.assign(message, { timings, placement });
        if (!content && !thinking) continue;
        // The server's figures come last. Until then, a chunk is about one token.
        began ??= performance.now();
        const seconds = (performance.now() - began) / 1000;
        if (seconds > 0.2) message.timings = { estimated: true, predicted_per_second: pieces / seconds };
        pieces += 1;
        this.#schedule(paint);
      }
    } catch (error) {
      if (this.#aborter.signal.aborted) message.ending ??= "stopped";
      else Object.assign(message, { ending: "error", error: error.message });
    } finally {
      clearInterval(storing);
    }
  }

  /** A long reply takes longer to lay out, so it is painted less often, and the page still answers keys. */
  #schedule(paint) {
    if (this.#painting) return;
    this.#painting = true;
    requestAnimationFrame(() => {
      const start = performance.now();
      if (!this.message.ending) paint();
      const length = this.message.content.length + this.message.thinking.length;
      setTimeout(() => {
        this.#painting = false;
        if (this.message.content.length + this.message.thinking.length > length) this.#schedule(paint);
      }, Math.max(PAINT_MS, 4 * (performance.now() - start)));
    });
  }
}
