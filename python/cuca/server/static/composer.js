// The message box, and the images attached to it.

import { isAble } from "./chat.js";
import { $, dismiss, element, fitHeight, iconButton, isSendKey, notify } from "./dom.js";
import { recall, remember } from "./storage.js";

const MAX_IMAGE_BYTES = 64 << 20; // far past what a server takes, and short of what would hang the tab

export class Composer {
  #box = $("#prompt");
  #images = []; // of {name, url}
  #refusal = ""; // why images cannot be attached now
  #ready = false;

  /** `send(text, images)` tells whether it took the message. */
  constructor({ send, stop, editLast }) {
    const box = this.#box;
    box.value ||= recall("sessionStorage", "draft") ?? "";
    box.oninput = () => this.#changed();
    addEventListener("resize", () => fitHeight(box));
    box.onkeydown = (event) => {
      const edits = event.key === "ArrowUp" && !box.value && this.#ready;
      if (!edits && !isSendKey(event)) return;
      event.preventDefault();
      if (edits) editLast();
      else $("#composer").requestSubmit();
    };
    $("#composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#empty || !send(box.value, this.#images)) return;
      [box.value, this.#images] = ["", []];
      this.#showImages();
      box.focus();
    };
    $("#stop").onclick = () => {
      stop();
      box.focus();
    };

    $("#attach").onclick = () => (this.#refusal ? notify(this.#refusal) : $("#files").click());
    $("#files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = ""; // or choosing the same file again would be no change
    };
    box.onpaste = (event) => {
      // Spreadsheets and word processors put a picture of the text beside the text.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    document.ondragover = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page to show the file
      if (event.type === "drop") this.#attach([...event.dataTransfer.files]);
    };
    this.#changed();
  }

  get #empty() {
    return !this.#box.value.trim() && !this.#images.length;
  }

  /** `card` is the chosen model's, if there is one. `busy`: its reply is being written. */
  show(card, busy) {
    const blind = card && !isAble(card, "vision");
    this.#refusal = blind ? `${card.id} reads only text, not images.` : "";
    this.#ready = Boolean(card) && !busy;
    $("#attach").title = this.#refusal || "Attach images";
    $("#attach").classList.toggle("faint", Boolean(blind));
    $("#send").hidden = busy;
    $("#stop").hidden = !busy;
    this.#changed();
  }

  #changed() {
    fitHeight(this.#box);
    $("#send").disabled = this.#empty || !this.#ready;
    remember("sessionStorage", "draft", this.#box.value);
  }

  async #attach(files) {
    if (this.#refusal) return notify(this.#refusal);
    dismiss();
    for (const file of files) {
      try {
        const url = await imageUrl(file);
        this.#images.push({ name: file.name, url });
        this.#showImages();
      } catch (error) {
        notify(`${file.name} was not attached: ${error.message}.`);
      }
    }
    this.#box.focus();
  }

  #showImages() {
    const previews = this.#images.map((image) => {
      const remove = iconButton("close", `Remove ${image.name}`, () => {
        this.#images = this.#images.filter((other) => other !== image);
        this.#showImages();
        this.#box.focus();
      });
      return element("div", {}, element("img", { src: image.url, alt: image.name }), remove);
    });
    $("#attachments").replaceChildren(...previews);
    this.#changed();
  }
}

/** The file's own bytes as a data URL. They are not scaled: the model's projector knows best. */
async function imageUrl(file) {
  if (file.size > MAX_IMAGE_BYTES) throw new Error(`it is over ${MAX_IMAGE_BYTES >> 20} MiB`);
  const pixels = await createImageBitmap(file).catch(() => {
    throw new Error("it is not a picture such as a PNG, JPEG or WebP file");
  });
  pixels.close();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
