// The only ways that the page makes elements. Strings become text nodes; nothing is parsed as HTML.
// Redrawing changes as little as it can, so that focus, selection and what is under the pointer stay.

export const $ = (id) => document.getElementById(id);

export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

/** The second half of a double click does nothing: by then another button may be in this place. */
export function button(label, action, className = "") {
  return h("button", { type: "button", className, onclick: (event) => event.detail < 2 && action(event) }, label);
}

export function copyButton(text, label = "Copy") {
  const made = button(label, async () => {
    made.textContent = (await copy(text())) ? "Copied" : "Could not copy";
    setTimeout(() => (made.textContent = label), 2000);
  });
  return Object.assign(made, { className: "quiet", ariaLive: "polite" });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP has no `navigator.clipboard`.
    document.oncopy = (event) => (event.clipboardData.setData("text/plain", text), false);
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    return isCopied;
  }
}

/** Make `children` the children of `parent`, and leave alone those that are in place. */
export function place(parent, children) {
  const wanted = new Set(children.filter(Boolean));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Views by key. Each drawing gets those of the drawing before, and drops the ones that it does not ask for. */
export class Views {
  #before = new Map();
  #now = new Map();

  begin() {
    [this.#before, this.#now] = [this.#now, new Map()];
  }

  get(key, make) {
    while (this.#now.has(key)) key += "'";
    return this.#now.set(key, this.#before.get(key) ?? make()).get(key);
  }
}

export function setText(parent, text) {
  patch(parent, [text]);
}

const drawn = new WeakMap();

/** Bring the children of `parent`, from `start` on, in line with `nodes`: texts, and [tag, properties, ...nodes]. */
export function patch(parent, nodes, start = 0) {
  let child = parent.childNodes[start] ?? null;
  for (const node of nodes.filter(Boolean)) {
    const isText = typeof node === "string";
    const kind = isText ? "" : node[0] + JSON.stringify(node[1]);
    if (!child || drawn.get(child) !== kind) {
      const made = isText ? new Text() : node[0] === "figure" ? codeBlock(node[1]) : element(node);
      drawn.set(made, kind);
      child ? child.replaceWith(made) : parent.append(made);
      child = made;
    }
    if (isText) write(child, node);
    else if (node[0] === "figure") setText(child.lastChild, node[2]);
    else patch(child, node.slice(2));
    if (!isText && DIRECTED.test(node[0])) direct(child, prose(node));
    child = child.nextSibling;
  }
  for (let next; child; child = next) {
    next = child.nextSibling;
    child.remove();
  }
}

function write(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  node.replaceData(same, old.length - same, text.slice(same));
}

function element([tag, properties]) {
  if (tag !== "a") return h(tag, properties);
  if (!/^(https?:\/\/|mailto:)/i.test(properties.href ?? "")) return h("span");
  return h("a", { ...properties, title: properties.href, target: "_blank", rel: "noopener noreferrer" });
}

function codeBlock({ language }) {
  const code = h("pre", { tabIndex: 0 });
  const copy = copyButton(() => code.textContent.replace(/\n$/, ""));
  return h("figure", { dir: "ltr" }, h("figcaption", {}, h("span", {}, language), copy), code);
}

const DIRECTED = /^(p|h\d|[uod]l|li|dd|blockquote|table|t[dh])$/;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const SAMPLE_CHARS = 400;

function prose(node) {
  if (typeof node === "string") return node.slice(0, SAMPLE_CHARS);
  let text = "";
  if (!node || ["code", "figure", "span"].includes(node[0])) return text;
  for (let at = 2; at < node.length && text.length < SAMPLE_CHARS; at++) text += ` ${prose(node[at])}`;
  return text;
}

/** By most of its words. The browser's `auto` goes by the first, which in Hebrew is often an English name. */
export function direct(element, text) {
  const words = text.slice(0, SAMPLE_CHARS).match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const fromRight = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  const needed = words.length * (RIGHT_TO_LEFT.test(words[0] ?? "") ? 0.25 : 0.5);
  const direction = fromRight && fromRight >= needed ? "rtl" : "";
  const wanted = direction || (words.length && element.parentElement?.closest("[dir=rtl]") ? "ltr" : "");
  if (element.dir !== wanted) element.dir = wanted;
}

/** Data as text, with the characters spelt out that would hide or reorder what a person approves. */
export function visible(value, indent = 2) {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);
  return text.replace(/(?![\u200d\ufe0f])[\p{Cf}\p{Default_Ignorable_Code_Point}]/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);
}

/** Enter calls `submit`, and Shift+Enter breaks the line. */
export function onEnter(field, submit) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    if (!event.repeat) submit(event);
  });
  return field;
}

export function fit(field) {
  direct(field, field.value);
  if (CSS.supports("field-sizing", "content")) return;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

export function textBox(properties, submit) {
  return onEnter(h("textarea", { rows: 1, oninput: ({ target }) => fit(target), ...properties }), submit);
}
