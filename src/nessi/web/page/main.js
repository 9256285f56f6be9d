// The frame around the transcript: which conversation is open, the header, and the keys.

import { Refusal, explain, request, takeToken } from "./api.js";
import { Chat } from "./chat.js";
import { dropDraft, nameDraft, openDraft, putBack, startComposer } from "./composer.js";
import { $, setText } from "./dom.js";
import { Conversations, Inbox } from "./lists.js";
import { around, follow } from "./scroll.js";
import { Transcript } from "./transcript.js";

const LISTS_MS = 10_000;
const INBOX_MS = 2000;

const conversations = new Conversations();
const inbox = new Inbox(() => loadLists());
const otherTabs = new BroadcastChannel(`nessi ${location.pathname}`);

let chat, transcript;
let isInbox = false;
let problem = null; // of the user's last action
let listTrouble = null;
let listedAt = 0;
let frame = 0;

function open() {
  takeToken();
  const place = new URLSearchParams(location.hash.slice(1));
  const id = place.get("c");
  chat?.close();
  chat = new Chat(id, draw);
  transcript = new Transcript($("transcript"), chat, { attempt, reuse: (text) => putBack(chat.id, { text }) });
  [isInbox, problem] = [place.has("approvals"), null];
  $("transcript").replaceChildren();
  openDraft(id);
  showMenu(false);
  follow(!isInbox);
  draw();
  loadLists();
}

async function loadLists() {
  listedAt = Date.now();
  const before = listTrouble;
  listTrouble = await Promise.all([conversations.load(), inbox.load()]).then(() => null, (error) => error);
  if (before && !listTrouble) chat.refresh();
  if (!listTrouble && problem && isPassing(problem) && problem.at < listedAt) problem = null;
  draw();
}

/** Whether it is over once the server answers again. */
function isPassing(error) {
  return !(error instanceof Refusal) || [401, 502, 504].includes(error.status);
}

/** Show why an action failed, if it does. */
async function attempt(action, { keepsProblem = false } = {}) {
  const current = chat;
  if (!keepsProblem) problem = null;
  draw();
  try {
    await action;
    return true;
  } catch (error) {
    if (current === chat) problem = Object.assign(error, { at: Date.now() });
    return false;
  } finally {
    otherTabs.postMessage(current.id);
    loadLists();
  }
}

async function send(draft) {
  const [current, { text, files }] = [chat, draft];
  const isRefused = files.length && current.history.running;
  follow();
  const sending = isRefused
    ? Promise.reject(new Refusal(409, "Files can be sent once the agent has finished."))
    : current.send(files.length ? [...files, ...(text ? [text] : [])] : text);
  if (!(await attempt(sending))) return putBack(current.exists ? current.id : null, draft);
  if (current !== chat || location.hash === `#c=${chat.id}`) return;
  history.replaceState(null, "", `#c=${chat.id}`);
  nameDraft(chat.id);
}

async function remove() {
  const current = chat;
  if (!confirm("Delete this conversation for good?") || !(await attempt(request("DELETE", current.path)))) return;
  dropDraft(current.id);
  if (current === chat) startNew();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  open();
  $("input").focus();
}

function draw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    around(() => {
      transcript.draw();
      inbox.draw(isInbox);
      conversations.draw(chat.id);
      drawFrame();
    });
  });
}

function drawFrame() {
  const { running, pending, answerable } = chat.history;
  const trouble = chat.exists ? chat.trouble : listTrouble;
  const title = isInbox ? "Approvals" : conversations.titleOf(chat.id) || (chat.exists ? "Conversation" : "New conversation");
  const waiting = answerable.length ? "Waiting for you" : pending.length ? "Waiting for approval" : "";
  const status = trouble ? (trouble.status === 401 ? "Signed out" : "Reconnecting") : waiting || (running ? "Working" : "");
  const shown = problem ?? (trouble?.status < 429 ? trouble : null);
  setText($("title"), title);
  setText($("status"), status);
  setText($("send"), running ? "Steer" : "Send");
  setText($("problem"), shown ? explain(shown) : "");
  document.title = `${title} · nessi`;
  $("input").placeholder = running ? "Steer the agent" : "Write a message";
  $("status").className = status === "Working" ? "busy" : "";
  $("problem").hidden = !shown;
  $("stop").hidden = !(running || pending.length);
  $("delete").hidden = !chat.exists || chat.isGone;
  $("welcome").hidden = chat.exists || isInbox;
  $("writing").hidden = $("transcript").hidden = isInbox;
  $("inbox").hidden = !isInbox;
}

function showMenu(isOpen) {
  document.body.classList.toggle("menu-open", isOpen);
  $("menu").ariaExpanded = isOpen;
  if (isOpen) $("new").focus();
}

$("stop").onclick = ({ detail }) => detail < 2 && attempt(chat.stop());
$("delete").onclick = remove;
$("new").onclick = startNew;
$("older").onclick = () => conversations.load({ more: true }).then(draw, (error) => attempt(Promise.reject(error)));
$("menu").onclick = () => showMenu(true);
$("shade").onclick = $("conversations").onclick = $("approvals").onclick = () => showMenu(false);
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) {
    if (document.body.classList.contains("menu-open")) showMenu(false);
    else if (chat.history.running && !event.target.closest(".request")) attempt(chat.stop());
  } else if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    startNew();
  }
};
document.onvisibilitychange = () => {
  chat.refresh(); // a hidden tab gives up its stream
  if (!document.hidden) loadLists();
};
otherTabs.onmessage = ({ data: id }) => {
  if (id === chat.id) chat.refresh();
  if (!document.hidden) loadLists();
};
setInterval(() => {
  const isUrgent = isInbox || listTrouble || (problem && isPassing(problem));
  if (!document.hidden && Date.now() - listedAt >= (isUrgent ? INBOX_MS : LISTS_MS)) loadLists();
}, 500);
window.onhashchange = open;
startComposer(send, attempt);
open();
