// A chat, as plain data that is stored as it is. Users keep these, so fields may be added but not changed.
//
// Its messages form a tree, so that an edit or a retry loses nothing: each names its `parent` by its
// index in `messages`, or -1. `leaf` is the last message of the branch that is shown.
//
//   user:       {role, parent, content, images: [{name, url}]}
//   assistant:  {role, parent, content, thinking, model, ending, error, timings, placement}
//
// `ending` is "stop", "length", "stopped" or "error". It is missing until the reply ends.

export function newChat(model, settings) {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { id, updated: Date.now(), model, settings, messages: [], leaf: -1 };
}

/** The messages that are shown, first to last. */
export function branch(chat) {
  const messages = [];
  for (let index = chat.leaf; index >= 0; index = chat.messages[index].parent) messages.push(chat.messages[index]);
  return messages.reverse();
}

/** Adds a message after the one at `parent`, and shows its branch. */
export function add(chat, parent, fields) {
  const message = { ...fields, parent };
  chat.leaf = chat.messages.push(message) - 1;
  chat.updated = Date.now();
  return message;
}

/** A message with its edits or retries, oldest first. */
export function versions(chat, message) {
  return chat.messages.filter(({ parent }) => parent === message.parent);
}

/** Shows the branch through `message` that was last added to. */
export function choose(chat, message) {
  const below = new Set([(chat.leaf = chat.messages.indexOf(message))]);
  chat.messages.forEach(({ parent }, index) => {
    if (below.has(parent)) below.add((chat.leaf = index));
  });
}

export function title(chat) {
  const [first] = branch(chat);
  return first ? first.content.slice(0, 200).replace(/\s+/g, " ").trim() || first.images[0].name : "";
}

/** `card` is a model's, from /v1/models. One whose capabilities are unknown is given the chance. */
export const isAble = (card, capability) => !card.capabilities?.length || card.capabilities.includes(capability);

export const withoutOwner = (model) => model.slice(model.lastIndexOf("/") + 1);

/** The body of the request for the next reply. Replies that have no text are left out of it. */
export function requestFields(chat) {
  const { system, ...options } = chat.settings;
  const said = branch(chat).filter(({ content, images }) => content || images?.length);
  const messages = said.map(({ role, content, images, thinking }) => {
    if (!images?.length) return { role, content, reasoning_content: thinking || undefined };
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
  });
  if (system) messages.unshift({ role: "system", content: system });
  return { model: chat.model, messages, ...options };
}
