// An answer's text as elements. The server parses it; without the server it is shown as it was written.
//
// While an answer streams, only its unsettled end is sent, and the longer that is, the less often. So the
// work is linear in the answer's length. One last pass over the whole finds links that were defined late.

import { request } from "./api.js";
import { h, patch } from "./dom.js";

const REQUEST_CHARS = 250_000;
const REQUEST_TEXTS = 1000;
const CHARS_PER_MS = 20;
const LEAST_MS = 100;
const PATIENCE_MS = 500;
const RETRY_MS = 3000;

export class Markdown {
  element = h("div", { className: "answer" });
  #text = "";
  #isWhole = false;
  #settled = { chars: 0, blocks: 0 };
  #parsed = { chars: 0, blocks: [], inCode: false }; // the unsettled blocks, and where their text ends
  #isBusy = false;
  #isBehind = false;
  #timer = 0;

  show(text, isWhole) {
    if (text === this.#text && isWhole === this.#isWhole) return;
    if (!text.startsWith(this.#text)) [this.#settled, this.#parsed] = [{ chars: 0, blocks: 0 }, { chars: 0, blocks: [] }];
    [this.#text, this.#isWhole] = [text, isWhole];
    this.element.classList.toggle("writing", !isWhole);
    if (this.#isBehind || this.#parsed.inCode) this.#draw();
    if (isWhole) this.#timer = clearTimeout(this.#timer);
    this.#parse();
  }

  async #parse() {
    if (this.#isBusy || this.#timer) return;
    const [text, isWhole] = [this.#text, this.#isWhole];
    const from = isWhole && text.length <= REQUEST_CHARS ? { chars: 0, blocks: 0 } : this.#settled;
    const tail = text.slice(from.chars, from.chars + REQUEST_CHARS);
    const end = from.chars + tail.length;
    const late = setTimeout(() => ((this.#isBehind = true), this.#draw()), 2 * PATIENCE_MS);
    this.#isBusy = true;
    const tree = await parsed(tail); // null if it has none, and undefined if the server is away
    this.#isBusy = false;
    clearTimeout(late);
    if (tree && this.#text.startsWith(text)) {
      patch(this.element, tree.blocks, from.blocks);
      this.#settled = { chars: from.chars + startOfLine(tail, tree.settledLines), blocks: from.blocks + tree.settledBlocks };
      this.#parsed = { chars: end, blocks: tree.blocks.slice(tree.settledBlocks), inCode: tree.inCode };
    }
    const isDone = () => text === this.#text && isWhole === this.#isWhole && tree !== undefined && (end === text.length || !tree?.settledBlocks);
    const pause = tree === undefined ? RETRY_MS : this.#isWhole ? 0 : Math.max(LEAST_MS, (end - this.#settled.chars) / CHARS_PER_MS);
    this.#isBehind = !tree || pause > PATIENCE_MS || end < text.length;
    this.#draw();
    if (isWhole && isDone()) return;
    this.#timer = setTimeout(() => {
      this.#timer = 0;
      if (this.element.isConnected && !isDone()) this.#parse();
    }, pause);
  }

  /** What is not parsed yet goes into an open code block, or is shown plainly if it has long to wait. */
  #draw() {
    const { chars, blocks, inCode } = this.#parsed;
    let [shown, rest] = [blocks, this.#text.slice(chars)];
    if (inCode) {
      const [tag, properties, code] = blocks.at(-1);
      const more = rest.split(/^ {0,3}[`~]/m, 1)[0];
      [shown, rest] = [[...blocks.slice(0, -1), [tag, properties, code + more]], rest.slice(more.length)];
    }
    patch(this.element, [...shown, this.#isBehind && rest.trim() && ["p", {}, rest]], this.#settled.blocks);
  }
}

function startOfLine(text, line) {
  const breaks = /\r\n?|\n/g;
  while (line-- > 0) breaks.exec(text);
  return breaks.lastIndex;
}

const waiting = [];
let isSending = false;

/** Texts go together, in one request at a time. */
function parsed(text) {
  return new Promise((resolve) => {
    waiting.push({ text: text.toWellFormed(), resolve });
    if (!isSending) queueMicrotask(send);
    isSending = true;
  });
}

async function send() {
  while (waiting.length) {
    const batch = [];
    for (let room = REQUEST_CHARS; waiting.at(-1)?.text.length <= room && batch.length < REQUEST_TEXTS; ) {
      batch.push(waiting.pop()); // the newest are on screen
      room -= batch.at(-1).text.length;
    }
    const options = { body: batch.map(({ text }) => text), signal: AbortSignal.timeout(30_000) };
    const trees = await request("POST", "markdown", options).then((response) => response.json()).catch(() => []);
    batch.forEach(({ resolve }, index) => resolve(trees[index]));
  }
  isSending = false;
}
