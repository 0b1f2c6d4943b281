// What the browser keeps: small preferences in Web Storage, and chats in IndexedDB, which has room for images.

import { notify } from "./dom.js";

/** `area` is "localStorage" or "sessionStorage". A browser that blocks site data throws at the very name. */
export function recall(area, name) {
  try {
    return JSON.parse(window[area].getItem(`cuca.${name}`)) ?? undefined;
  } catch {
    return undefined;
  }
}

export function remember(area, name, value) {
  try {
    if (value === undefined) window[area].removeItem(`cuca.${name}`);
    else window[area].setItem(`cuca.${name}`, JSON.stringify(value));
  } catch {
    // It holds until the page closes. The user hears of blocked storage when a chat cannot be kept.
  }
}

const tabs = new BroadcastChannel("cuca.chats"); // carries the id of each chat that changes
let database;

/** Runs one request on the store of chats. On a failure it tells the user, and gives undefined. */
async function transact(mode, makeRequest) {
  try {
    // Once it is open nothing is awaited, so that a page that is closing can still write.
    database ??= await new Promise((resolve, reject) => {
      const opening = indexedDB.open("cuca", 1);
      opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
      opening.onsuccess = () => resolve(opening.result);
      opening.onerror = () => reject(opening.error);
    });
    const transaction = database.transaction("chats", mode);
    const request = makeRequest(transaction.objectStore("chats"));
    transaction.commit();
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    notify(`The browser cannot keep chats (${error?.name}), so what is new will be lost when the page closes.`);
  }
}

export async function storedChats() {
  return (await transact("readonly", (store) => store.getAll())) ?? [];
}

export async function storeChat(chat) {
  await transact("readwrite", (store) => store.put(chat));
  tabs.postMessage(chat.id);
}

export async function deleteChat(id) {
  await transact("readwrite", (store) => store.delete(id));
  tabs.postMessage(id);
}

/** Calls `listener(id, chat)` when another tab changes a chat. A deleted one is undefined. */
export function onChatChanged(listener) {
  tabs.onmessage = async ({ data: id }) => listener(id, await transact("readonly", (store) => store.get(id)));
}
