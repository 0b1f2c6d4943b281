// The API key. It stays in this tab's storage, or the browser's if the user asks, and never in a URL.

import { $ } from "./dom.js";
import { recall, remember } from "./storage.js";

const dialog = $("#key");
const form = dialog.querySelector("form");
let key = recall("sessionStorage", "key") ?? recall("localStorage", "key");

export const hasKey = () => Boolean(key);

export function keyHeaders() {
  // A header's characters are bytes, and the server takes a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return key ? { authorization: `Bearer ${bytes}` } : {};
}

export function forgetKey() {
  key = undefined;
  remember("sessionStorage", "key", undefined);
  remember("localStorage", "key", undefined);
}

/** For when the server has refused a request. Tells whether the user gave another key. */
export function askForKey() {
  if (!dialog.open) {
    form.querySelector(".error").hidden = !key;
    forgetKey();
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(hasKey()), { once: true }));
}

form.onsubmit = (event) => {
  event.preventDefault();
  key = form.elements.key.value.trim();
  remember(form.elements.remember.checked ? "localStorage" : "sessionStorage", "key", key);
  form.elements.key.value = "";
  dialog.close();
};
