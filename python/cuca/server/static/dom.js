// Small parts that every view uses. Strings become text nodes here, never markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** `name` is one of the symbols in index.html. */
function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS($("#icons").namespaceURI, tag));
  use.setAttribute("href", `#i-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  const button = element("button", { type: "button", title: label, onclick }, icon(name));
  button.setAttribute("aria-label", label);
  return button;
}

export function textButton(label, onclick, className = "outlined") {
  return element("button", { type: "button", className, onclick }, label);
}

/** `text` is a function, since a reply may still be growing. */
export function copyButton(label, text) {
  const button = iconButton("copy", label, () => {
    // Not navigator.clipboard, which is missing over plain HTTP, as from a phone on the network.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!copied) return notify("The browser did not allow copying.");
    announce("Copied");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

/** Makes these the children, and leaves alone those already in place, with their focus and selection. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** A touch keyboard has no Shift+Enter, so there Enter adds a line. An IME's Enter picks a word. */
export function isSendKey(event) {
  const composing = event.isComposing || event.keyCode === 229; // Safari gives only the code
  const sends = event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
  return event.key === "Enter" && !event.shiftKey && !composing && sends;
}

/** Shows a line above the message box until it is dismissed or replaced. */
export function notify(text, button) {
  const close = iconButton("close", "Dismiss", () => {
    dismiss();
    $("#prompt").focus();
  });
  $("#notice").replaceChildren(element("div", {}, element("span", {}, text), button, close));
}

export function dismiss() {
  $("#notice").replaceChildren();
}

/** For screen readers. */
export function announce(text) {
  $("#announcer").textContent = text;
}
