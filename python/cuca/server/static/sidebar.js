// The list of chats. On a narrow screen it is a drawer over the page.

import { title } from "./chat.js";
import { $, element, iconButton } from "./dom.js";

export const isDrawerOpen = () => document.body.classList.contains("drawer");

export function setDrawer(open) {
  if (open === isDrawerOpen()) return;
  document.body.classList.toggle("drawer", open);
  $("#menu").setAttribute("aria-expanded", open);
  $("main").inert = open;
  $(open ? "#new-chat" : "#menu").focus();
}

$("#menu").onclick = () => setDrawer(true);
$("#scrim").onclick = () => setDrawer(false);
// The width at which page.css makes it a drawer
matchMedia("(max-width: 48rem)").onchange = () => setDrawer(false);

export function showChats(chats, current, remove) {
  const focused = $("#chats a:focus")?.hash;
  const rows = [...chats].sort((a, b) => b.updated - a.updated).map((chat) => {
    const link = element("a", { href: `#${chat.id}`, dir: "auto", onclick: () => setDrawer(false) }, title(chat));
    if (chat === current) link.setAttribute("aria-current", "page");
    const button = iconButton("delete", `Delete “${title(chat).slice(0, 40)}”`, () => remove(chat));
    return element("li", {}, link, button);
  });
  $("#chats").replaceChildren(...rows);
  rows.find((row) => row.firstChild.hash === focused)?.firstChild.focus();
}
