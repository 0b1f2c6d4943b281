// A model's Markdown as elements. Three things each keep it from acting on the page: Marked is told
// to know no HTML and no images, DOMPurify keeps only the tags of prose, and the server's content
// security policy forbids the rest.

import { copyButton, element, setChildren } from "./dom.js";

const LINK = /^(?:https?:\/\/|mailto:)/i;
const TEX = /^(?:\$\$[^]{1,2000}?\$\$|\\\[[^]{1,2000}?\\\]|\\\(.{1,500}?\\\))/;
const MAX_HIGHLIGHTED = 20_000; // characters of a block; Prism's patterns can take quadratic time
const MAX_SEARCHED = 4_000_000; // characters of a reply searched for closing marks, about 0.2 s
const PROSE = {
  ALLOWED_TAGS:
    "p br hr h1 h2 h3 h4 h5 h6 strong em del code pre blockquote ul ol li a table thead tbody tr th td".split(" "),
  ALLOWED_ATTR: ["href", "align", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: LINK,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

/** The fenced blocks' languages, in the order rendered. A class would have to pass the sanitiser. */
let languages = [];
let searched = 0;

/** Each `*`, `_` or `~` searches the rest of its paragraph for a mate, so a model that loops on them
 * could freeze the page. Past the limit they stay as written; before it, `false` lets Marked look. */
function emphasis(source) {
  if ("*_~".includes(source[0])) searched += source.length;
  return searched > MAX_SEARCHED ? undefined : false;
}

const parser = new marked.Marked({
  breaks: true,
  // With no token for it, HTML is ordinary text and is escaped.
  tokenizer: { html() {}, tag() {}, emStrong: emphasis, del: emphasis },
  // TeX is shown as written. Markdown would eat its backslashes and underscores.
  extensions: [
    {
      name: "tex",
      level: "inline",
      start: (source) => source.match(/\$\$/)?.index,
      tokenizer(source) {
        const raw = TEX.exec(source)?.[0];
        return raw && { type: "text", raw, text: raw };
      },
    },
  ],
  renderer: {
    // `false` leaves a token to Marked's own renderer.
    link: (token) => (LINK.test(token.href) ? false : asText(token.raw)),
    image(token) {
      const tokens = [{ type: "text", text: `Image: ${token.text || token.href}` }];
      return this.link({ ...token, tokens });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    code(token) {
      languages.push(token.lang?.match(/^\S{1,30}/)?.[0] ?? "");
      return false;
    },
  },
});

function asText(text) {
  return element("p", {}, text).innerHTML;
}

/** Shows Markdown that grows. Only the blocks that changed are built again. */
export class Markdown {
  node = element("div", { className: "prose" });
  #text = "";
  #blocks = []; // of {html, node}

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    searched = 0;
    try {
      const tokens = parser.lexer(text).filter(({ type }) => type !== "space" && type !== "def");
      this.#blocks = tokens.map((token, index) => {
        languages = [];
        const html = parser.parser([token]);
        const shown = this.#blocks[index];
        return shown?.html === html ? shown : { html, node: block(html) };
      });
    } catch {
      // Thousands of nested quotes or lists overflow the parser's stack.
      this.#blocks = [{ node: element("p", { className: "plain" }, text) }];
    }
    setChildren(this.node, this.#blocks.map(({ node }) => node));
  }
}

function block(html) {
  const node = element("div", { dir: "auto" }, DOMPurify.sanitize(html, PROSE));
  for (const link of node.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  node.querySelectorAll("pre").forEach((pre, index) => {
    pre.replaceWith(codeBlock(pre.textContent.replace(/\n$/, ""), languages[index]));
  });
  return node;
}

function codeBlock(text, language) {
  const name = { "c++": "cpp", "c#": "csharp", rs: "rust" }[language.toLowerCase()] ?? language.toLowerCase();
  const grammar = Object.hasOwn(Prism.languages, name) && Prism.languages[name];
  const known = typeof grammar === "object" && text.length <= MAX_HIGHLIGHTED;
  const code = element("code", {}, ...spans(known ? Prism.tokenize(text, grammar) : text));
  const bar = element("div", {}, element("span", {}, language), copyButton("Copy code", () => text));
  return element("div", { className: "code", dir: "ltr" }, bar, element("pre", {}, code));
}

/** Prism's tokens as nodes, without going through its HTML. */
function spans(content) {
  return [content].flat().map((token) => {
    if (typeof token === "string") return token;
    const className = [token.type, token.alias ?? []].flat().map((kind) => `t-${kind}`).join(" ");
    return element("span", { className }, ...spans(token.content));
  });
}
