// The page's state, and what each of the user's actions does to it. The open chat's id is the URL's fragment.

import { chatModels } from "./api.js";
import { add, branch, choose, isAble, newChat, title, withoutOwner } from "./chat.js";
import { Composer } from "./composer.js";
import { $, announce, dismiss, element, notify, textButton } from "./dom.js";
import { Run, STORE_MS } from "./run.js";
import { editSettings } from "./settings.js";
import { isDrawerOpen, setDrawer, showChats } from "./sidebar.js";
import { deleteChat, onChatChanged, recall, remember, storeChat, storedChats } from "./storage.js";
import { Thread } from "./thread.js";

const EXAMPLES = ["Why is the sky blue?", "Write a Python function that reverses a string.", "Give me three tips for a good night's sleep."];

const chats = new Map((await storedChats()).map((stored) => [stored.id, stored])); // by id
const runs = new Map(); // by their chat's id; a reply goes on while another chat is open
const busyUntil = new Map(); // by id: until when a chat counts as being answered in another tab
let chat; // the open one, which joins `chats` with its first message
let cards; // of the server's models, once known
let offline; // the error, if they could not be listed

const chosenCard = () => cards?.find(({ id }) => id === chat.model);
const stop = () => runs.get(chat.id)?.stop();

const thread = new Thread({
  edit: ({ parent, images }, content) => ask(parent, { content, images }),
  retry({ parent }) {
    if (ask(parent)) $("#prompt").focus();
  },
  choose(message, direction) {
    choose(chat, message);
    changed();
    thread.focusStepper(message, direction);
  },
});
const composer = new Composer({
  send: (content, images) => ask(chat.leaf, { content, images }),
  stop,
  editLast: () => thread.editLast(),
});

function show() {
  // A chat that has begun never passes to another model unasked.
  if (!chat.messages.length && cards?.length && !chosenCard()) chat.model = cards[0].id;
  document.title = chat.messages.length ? `${title(chat).slice(0, 60)} – cuca` : "cuca";
  showChats(chats.values(), chat, remove);
  showModels();
  showWelcome();
  $("#system-shown").hidden = !chat.settings.system;
  $("#system-shown p").textContent = chat.settings.system ?? "";
  $("#open-settings").classList.toggle("marked", Object.keys(chat.settings).length > 0);
  thread.show(chat, runs.get(chat.id));
  composer.show(chosenCard(), runs.has(chat.id));
}

function showModels() {
  const select = $("#model");
  const ids = (cards ?? []).map(({ id }) => id);
  // At a phone's width the owner would crowd out the name, so it is shown only to tell two apart.
  const isClear = (id) => ids.filter((other) => withoutOwner(other) === withoutOwner(id)).length === 1;
  const options = ids.map((id) => new Option(isClear(id) ? withoutOwner(id) : id, id));
  if (cards?.length && !chosenCard()) options.unshift(new Option(`${chat.model} (not served)`, chat.model));
  // Rebuilding the list would close it under the user's hand.
  const same = options.length === select.length && options.every((option, i) => option.isEqualNode(select[i]));
  if (!same) select.replaceChildren(...options);
  select.value = select.title = chat.model;
  select.hidden = !options.length;
}

function showWelcome() {
  const heading = (text) => element("h1", {}, text);
  const again = textButton("Try again", reconnect);
  let parts = [];
  if (offline) {
    parts = [heading("Not connected"), element("p", {}, offline.message), again];
  } else if (cards?.length) {
    const examples = EXAMPLES.map((content) => textButton(content, () => ask(-1, { content, images: [] }) && $("#prompt").focus()));
    parts = [heading("What would you like to ask?"), element("p", {}, `${chat.model} will answer.`), ...examples];
  } else if (cards) {
    const command = element("code", {}, "cuca serve HuggingFaceTB/SmolLM2-135M-Instruct");
    parts = [heading("This server has no chat model"), element("p", {}, "Start it with one, as in ", command), again];
  }
  $("#welcome").replaceChildren(...parts);
  $("#welcome").hidden = chat.messages.length > 0;
}

/** Stores the open chat, if it has begun, and shows it. */
function changed() {
  if (chats.has(chat.id)) storeChat(chat);
  show();
}

function open() {
  const id = location.hash.slice(1);
  chat = chats.get(id) ?? newChat(recall("localStorage", "model"), recall("localStorage", "settings") ?? {});
  show();
  thread.toEnd();
}

function startChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  open();
  setDrawer(false);
  $("#prompt").focus();
}

function reconnect() {
  dismiss();
  connect();
}

async function connect() {
  try {
    [cards, offline] = [await chatModels(), undefined];
  } catch (error) {
    offline = error;
    if (chat.messages.length) notify(error.message, textButton("Try again", reconnect));
  }
  show();
}

/** Gets a reply to the message at `parent`, or to a new `question` after it. Tells whether it could. */
function ask(parent, question) {
  if (runs.has(chat.id)) return false;
  if (busyUntil.get(chat.id) > Date.now()) {
    notify("A reply in this chat is being written in another tab."); // which would store over ours
    return false;
  }
  if (!chosenCard()) {
    const why = cards?.length ? `The server does not have ${chat.model}. Choose another model.` : "There is no model to ask.";
    notify(offline?.message ?? why, textButton("Check again", reconnect));
    return false;
  }
  const sent = [...branch({ ...chat, leaf: parent }), question];
  if (sent.some((message) => message?.images?.length) && !isAble(chosenCard(), "vision")) {
    notify(`This chat has images, which ${chat.model} cannot read. Choose another model, or start a new chat.`);
    return false;
  }
  dismiss();
  if (question) add(chat, parent, { role: "user", ...question });
  else chat.leaf = parent;
  chats.set(chat.id, chat);
  history.replaceState(null, "", `#${chat.id}`);
  answer(new Run(chat, chosenCard()));
  return true;
}

async function answer(run) {
  const { chat: asked, message } = run;
  runs.set(asked.id, run);
  show();
  thread.toEnd();
  announce("Waiting for the reply");
  await run.finish(() => asked === chat && thread.grow(chat, run));
  if (message.ending !== "error" && !message.placement) {
    // It was stopped before the server told, and its model was not yet loaded when it began.
    await refreshModels();
    message.placement = cards.find(({ id }) => id === message.model)?.placement ?? undefined;
  } else if (message.ending !== "error") {
    refreshModels();
  }
  runs.delete(asked.id);
  if (chats.has(asked.id)) storeChat(asked);
  announce(message.error ? "The reply failed" : "The reply has ended");
  show();
}

/** Which models are loaded changes with every request. A failure here shows in the next reply. */
async function refreshModels() {
  cards = await chatModels().catch(() => cards);
}

function remove(removed) {
  runs.get(removed.id)?.stop();
  chats.delete(removed.id);
  deleteChat(removed.id);
  setDrawer(false);
  if (removed === chat) startChat();
  else show();
  const undo = textButton("Undo", () => {
    chats.set(removed.id, removed);
    storeChat(removed);
    dismiss();
    location.hash = removed.id;
  });
  notify(`Deleted “${title(removed).slice(0, 40)}”.`, undo);
  undo.focus();
}

$("#new-chat").onclick = startChat;
$("#model").onchange = ({ target }) => {
  remember("localStorage", "model", (chat.model = target.value));
  changed();
};
$("#open-settings").onclick = () =>
  editSettings(chat.settings, (settings) => {
    remember("localStorage", "settings", (chat.settings = settings));
    changed();
  });
addEventListener("hashchange", () => {
  open();
  if (!matchMedia("(pointer: coarse)").matches) $("#prompt").focus(); // a touch keyboard would cover the chat
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || event.isComposing || $("dialog[open]")) return;
  if (isDrawerOpen()) setDrawer(false);
  else stop();
});
addEventListener("pagehide", () => {
  for (const run of runs.values()) {
    run.stop();
    run.message.ending ??= "stopped";
    storeChat(run.chat);
  }
});
onChatChanged((id, stored) => {
  if (runs.has(id)) return;
  if (stored) chats.set(id, stored);
  else chats.delete(id);
  busyUntil.set(id, stored && !stored.messages.at(-1).ending ? Date.now() + 3 * STORE_MS : 0);
  if (id !== chat.id) return showChats(chats.values(), chat, remove);
  chat = stored ?? newChat(chat.model, chat.settings);
  show();
});

open();
connect();
