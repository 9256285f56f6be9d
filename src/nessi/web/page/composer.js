// The message box. A draft, with its files, stays with its conversation through switching and reloading.

import { $, button, fit, h, onEnter, place } from "./dom.js";
import { attached } from "./files.js";

const KEPT_FILE_CHARS = 2e6; // a browser keeps about five million for a site

const input = $("input");
const filesOf = new Map();
let current = null;

// A conversation that has no id yet is this tab's alone, and must not meet the next person who signs in.
const shelf = (id) => (id ? localStorage : sessionStorage);
const key = (id, part = "draft") => `nessi-${part} ${location.pathname} ${id ?? ""}`;

function read(id) {
  const files = filesOf.get(id) ?? JSON.parse(sessionStorage.getItem(key(id, "files")) ?? "[]");
  return { text: id === current ? input.value : (shelf(id).getItem(key(id)) ?? ""), files };
}

function keep(storage, name, value) {
  try {
    storage.removeItem(name);
    if (value) storage.setItem(name, value);
  } catch {} // it is full
}

function write(id, { text, files }) {
  const json = files.length ? JSON.stringify(files) : "";
  filesOf.set(id, files);
  keep(shelf(id), key(id), text);
  keep(sessionStorage, key(id, "files"), json.length < KEPT_FILE_CHARS && json);
  if (id === current) show({ text, files });
}

function show({ text, files }) {
  if (input.value !== text) input.value = text;
  fit(input);
  const chip = (file) => {
    const remove = button("×", () => write(current, { ...read(current), files: files.filter((each) => each !== file) }), "quiet");
    return h("li", {}, h("span", {}, file.filename), Object.assign(remove, { ariaLabel: `Remove ${file.filename}` }));
  };
  place($("attachments"), files.map(chip));
}

export function openDraft(id) {
  current = undefined;
  show(read(id));
  current = id;
}

/** A new conversation has got its id, and takes along what was typed in the meantime. */
export function nameDraft(id) {
  const draft = read(current);
  dropDraft(current);
  write((current = id), draft);
}

export function dropDraft(id) {
  write(id, { text: "", files: [] });
}

export function putBack(id, { text, files = [] }) {
  const draft = read(id);
  write(id, { text: [text, draft.text].filter(Boolean).join("\n\n"), files: [...files, ...draft.files] });
  if (id === current) input.focus();
}

/** `send(draft)` gets each message, and `attempt(promise)` shows a failure. */
export function startComposer(send, attempt) {
  let reading = Promise.resolve();
  const attach = (chosen) => {
    const id = current;
    for (const file of [...chosen]) {
      const add = (part) => write(id, { ...read(id), files: [...read(id).files, part] });
      reading = reading.then(() => attempt(attached(file).then(add), { keepsProblem: true }));
    }
  };
  const submit = async () => {
    await reading;
    const { text, files } = read(current);
    if (!text.trim() && !files.length) return;
    dropDraft(current);
    send({ text: text.replace(/^\s*\n|\s+$/g, ""), files });
  };
  const takeFiles = (event) => {
    const { files, types } = event.clipboardData ?? event.dataTransfer;
    if (!files.length || (event.clipboardData && types.includes("text/html") && types.includes("text/plain"))) return; // cells of a sheet come with a picture of them
    event.preventDefault();
    attach(files);
  };
  onEnter(input, submit);
  input.oninput = () => (keep(shelf(current), key(current), input.value), fit(input));
  input.onpaste = document.ondrop = takeFiles;
  document.ondragover = (event) => !event.dataTransfer.types.includes("Files");
  $("send").onclick = submit;
  $("attach").onclick = () => $("chooser").click();
  $("chooser").onchange = ({ target }) => (attach(target.files), (target.value = ""), input.focus());
}
