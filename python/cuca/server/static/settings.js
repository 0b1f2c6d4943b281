// The settings dialog. Each field but `system` and `theme` has the name of a request's field.

import { $ } from "./dom.js";
import { forgetKey, hasKey } from "./key.js";
import { recall, remember } from "./storage.js";

const dialog = $("#settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter(({ name }) => name);
const root = document.documentElement;
root.dataset.theme = recall("localStorage", "theme") ?? "";

/** Calls `save` with the fields that are filled in, unless the user cancels. */
export function editSettings(settings, save) {
  const shown = { ...settings, theme: root.dataset.theme };
  for (const field of fields) field.value = shown[field.name] ?? "";
  $("#forget-key").hidden = !hasKey();
  form.onsubmit = (event) => {
    event.preventDefault();
    const filled = fields.filter(({ value }) => value.trim());
    const pairs = filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
    const { theme = "", ...chosen } = Object.fromEntries(pairs);
    remember("localStorage", "theme", (root.dataset.theme = theme));
    dialog.close();
    save(chosen);
  };
  dialog.showModal();
}

form.querySelector(".cancel").onclick = () => dialog.close();
$("#forget-key").onclick = () => {
  forgetKey();
  location.reload();
};
