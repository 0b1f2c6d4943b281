// The messages of the open chat, and the scrolling that follows a reply.

import { branch, versions, withoutOwner } from "./chat.js";
import { $, copyButton, element, fitHeight, iconButton, isSendKey, setChildren, textButton } from "./dom.js";
import { Markdown } from "./markdown.js";

const ENDINGS = { length: "Cut at the length limit", stopped: "Stopped" };

/** What the two roles share: a row of buttons, and the choice among a message's versions. */
class View {
  constructor(message, actions, label) {
    Object.assign(this, { message, actions });
    this.node = element("article", { className: message.role });
    this.node.setAttribute("aria-label", label);
    this.count = element("span");
    const step = (by) => () => actions.choose(this.versions[this.versions.indexOf(message) + by], by);
    this.earlier = iconButton("left", "Previous version", step(-1));
    this.later = iconButton("right", "Next version", step(1));
    this.stepper = element("span", { className: "versions" }, this.earlier, this.count, this.later);
    this.copy = copyButton("Copy", () => message.content);
  }

  /** `busy`: a reply in this chat is being written. */
  refresh(chat, busy) {
    this.versions = versions(chat, this.message);
    const place = this.versions.indexOf(this.message) + 1;
    this.stepper.hidden = this.versions.length < 2;
    this.count.textContent = `${place} / ${this.versions.length}`;
    this.earlier.disabled = busy || place === 1;
    this.later.disabled = busy || place === this.versions.length;
    this.copy.hidden = !this.message.content;
    this.change.disabled = busy;
  }
}

class UserView extends View {
  constructor(message, actions) {
    super(message, actions, "Your message");
    this.change = iconButton("edit", "Edit", () => this.edit());
    const images = message.images.map(({ name, url }) => element("img", { src: url, alt: name }));
    this.images = element("div", { className: "images" }, ...images);
    this.text = element("p", { className: "plain", dir: "auto", hidden: !message.content }, message.content);
    this.tools = element("div", { className: "tools" }, this.stepper, this.copy, this.change);
    this.#read();
  }

  #read() {
    this.node.replaceChildren(this.images, this.text, this.tools);
  }

  edit() {
    const box = element("textarea", { value: this.message.content, rows: 1, dir: "auto" });
    const cancel = () => {
      this.#read();
      $("#prompt").focus();
    };
    const send = () => {
      if ((box.value.trim() || this.message.images.length) && this.actions.edit(this.message, box.value)) cancel();
    };
    box.setAttribute("aria-label", "Edited message");
    box.oninput = () => fitHeight(box);
    box.onkeydown = (event) => {
      const action = event.key === "Escape" && !event.isComposing ? cancel : isSendKey(event) && send;
      if (!action) return;
      event.preventDefault();
      action();
    };
    const buttons = [textButton("Cancel", cancel), textButton("Send again", send, "filled")];
    const editor = element("div", { className: "editor" }, box, element("div", { className: "buttons" }, ...buttons));
    this.node.replaceChildren(this.images, editor);
    fitHeight(box);
    box.focus();
  }
}

class ReplyView extends View {
  constructor(message, actions) {
    super(message, actions, "Reply");
    this.change = iconButton("retry", "Retry", () => actions.retry(message));
    this.thought = new Markdown();
    this.answer = new Markdown();
    this.thinkingLabel = element("summary");
    this.thinking = element("details", { className: "thinking" }, this.thinkingLabel, this.thought.node);
    this.thinking.ontoggle = () => this.#showThinking();
    this.waiting = element("p", { className: "waiting" });
    this.error = element("p", { className: "error" });
    this.ending = element("span", { className: "ending" });
    this.figures = element("details", { className: "figures" });
    this.tools = element("div", { className: "tools" }, this.stepper, this.copy, this.change, this.ending, this.figures);
    this.node.append(this.thinking, this.answer.node, this.waiting, this.error, this.tools);
  }

  #showThinking() {
    if (this.thinking.open) this.thought.show(this.message.thinking);
  }

  refresh(chat, busy, run) {
    super.refresh(chat, busy);
    const { content, thinking, ending = "stopped", error } = this.message;
    const live = run?.message === this.message;
    this.node.setAttribute("aria-busy", live);
    this.thinking.hidden = !thinking;
    this.thinkingLabel.textContent = live && !content ? "Thinking…" : "Thinking";
    this.#showThinking();
    this.answer.show(content);
    this.waiting.hidden = !live || Boolean(content || thinking);
    this.waiting.textContent = live ? run.waitingFor : "";
    this.error.hidden = !error;
    this.error.textContent = error ?? "";
    this.tools.hidden = live;
    this.ending.textContent = ENDINGS[ending] ?? (content || error ? "" : "The reply is empty");
    if (!live && !this.figures.firstChild) this.figures.append(...figures(this.message));
  }
}

/** The summary and the details of a reply's model, rate and placement. */
function figures({ model, timings = {}, placement = "" }) {
  const rate = (value) => value && `${timings.estimated ? "about " : ""}${value.toFixed(value < 100 ? 1 : 0)} tokens/s`;
  const count = (tokens, perSecond) => [`${tokens} tokens`, rate(perSecond)].filter(Boolean).join(" at ");
  // "cuda:0: 20 layers, 1.00 GiB of weights, ...; cpu: 10 layers, ...; context 8192"
  const holders = [...placement.matchAll(/(\S+): [1-9]\d* layers/g)].map(([, device]) => device);
  const devices = holders.join(" + ") + (placement.includes("experts") ? ", experts on the CPU" : "");
  const summary = [withoutOwner(model), rate(timings.predicted_per_second), devices].filter(Boolean).join(" · ");
  const cached = timings.cache_n ? `, and ${timings.cache_n} from the cache` : "";
  const lines = [
    `Model: ${model}`,
    "prompt_n" in timings && `Prompt: ${count(timings.prompt_n, timings.prompt_per_second)}${cached}`,
    "predicted_n" in timings && `Reply: ${count(timings.predicted_n, timings.predicted_per_second)}`,
    placement && `Placement: ${placement}`,
  ];
  return [element("summary", {}, summary), element("p", { className: "plain" }, lines.filter(Boolean).join("\n"))];
}

export class Thread {
  #views = new WeakMap(); // by message
  #shown = [];
  #scroller = $("#scroller");
  #follows = true; // the end, until the user scrolls up

  /** `actions` has `edit(message, text)`, `retry(message)` and `choose(message, direction)`. */
  constructor(actions) {
    this.actions = actions;
    let top = 0;
    this.#scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
      if (scrollHeight - scrollTop - clientHeight < 4) this.#follow(true);
      else if (scrollTop < top) this.#follow(false);
      top = scrollTop;
    };
    // The message box grows, a phone's keyboard opens, an image is decoded.
    const resized = new ResizeObserver(() => this.#keepUp());
    resized.observe(this.#scroller);
    resized.observe($("#thread"));
    // Whoever unfolds something wants to read it from its start.
    $("#thread").onclick = ({ target }) => {
      const unfolds = target.matches(".thinking:not([open]) > summary");
      if (unfolds && this.#scroller.scrollTop > 0) this.#follow(false);
    };
    $("#to-end").onclick = () => this.toEnd();
  }

  #follow(follows) {
    this.#follows = follows;
    $("#to-end").hidden = follows;
  }

  #keepUp() {
    if (this.#follows) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  toEnd() {
    this.#follow(true);
    this.#keepUp();
  }

  /** `run` is the chat's reply in progress, if there is one. */
  show(chat, run) {
    this.#shown = branch(chat).map((message) => {
      if (!this.#views.has(message)) {
        this.#views.set(message, new (message.role === "user" ? UserView : ReplyView)(message, this.actions));
      }
      return this.#views.get(message);
    });
    for (const view of this.#shown) view.refresh(chat, Boolean(run), run);
    setChildren($("#thread"), this.#shown.map(({ node }) => node));
    this.#keepUp();
  }

  /** Cheaper than `show`, for when only the reply in progress has grown. */
  grow(chat, run) {
    this.#views.get(run.message).refresh(chat, true, run);
  }

  editLast() {
    this.#shown.findLast((view) => view instanceof UserView)?.edit();
  }

  /** After a step to another version, the keyboard goes on from the same place. */
  focusStepper(message, direction) {
    const { earlier, later } = this.#views.get(message);
    (later.disabled || (direction < 0 && !earlier.disabled) ? earlier : later).focus();
  }
}
