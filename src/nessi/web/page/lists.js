// The user's conversations, and the requests of others that wait for this user's approval.

import { get, post } from "./api.js";
import { $, Views, h, place, setText } from "./dom.js";
import { RequestCard } from "./request.js";

const PAGE = 100;

export class Conversations {
  #all = [];
  #wanted = PAGE;
  #views = new Views();
  #reads = 0;

  titleOf(id) {
    return this.#all.find((each) => each.id === id)?.title;
  }

  async load({ more = false } = {}) {
    if (more) this.#wanted += PAGE;
    const [all, read] = [[], ++this.#reads];
    let page;
    do {
      page = await get(`conversations?limit=${PAGE}${page ? `&before=${encodeURIComponent(page.at(-1).cursor)}` : ""}`);
      all.push(...page);
    } while (page.length === PAGE && all.length < this.#wanted);
    if (read !== this.#reads) return;
    this.#all = all;
    $("older").hidden = page.length < PAGE;
  }

  draw(openId) {
    if (this.drawn?.[0] === this.#all && this.drawn[1] === openId) return;
    this.drawn = [this.#all, openId];
    this.#views.begin();
    const item = ({ id, title }) => {
      const made = this.#views.get(id, () => h("li", {}, h("a", { href: `#c=${id}`, dir: "auto" })));
      made.firstChild.ariaCurrent = id === openId ? "page" : null;
      setText(made.firstChild, title || "Untitled");
      return made;
    };
    place($("conversations"), this.#all.map(item));
  }
}

export class Inbox {
  #open = new Map();
  #cards = new Map();
  #reads = 0;
  #edition = 0;
  #empty = h("p", { className: "note" }, "Nothing waits for your approval.");

  constructor(onAnswer) {
    this.onAnswer = onAnswer;
  }

  async load() {
    const read = ++this.#reads;
    const open = await get(`approvals?limit=${PAGE}`);
    if (read > this.#edition) [this.#open, this.#edition] = [new Map(open.map((each) => [each.id, each])), read];
  }

  /** Cards stay, in the order in which they came, until the user leaves the inbox. */
  draw(isShown) {
    const { size } = this.#open;
    $("approvals").hidden &&= !size && !isShown;
    $("approvals").ariaCurrent = isShown ? "page" : null;
    setText($("count"), size ? `${size}${size === PAGE ? "+" : ""}` : "");
    if (!isShown) this.#cards.clear();
    for (const [id, { request, owner, tool }] of isShown ? this.#open : []) {
      const path = `approvals/${encodeURIComponent(id)}`;
      const send = ({ approved, reason, args }) => post(path, { approved, reason, args }).then(() => this.#reads).finally(this.onAnswer);
      if (!this.#cards.has(id)) this.#cards.set(id, { card: new RequestCard(request, send), owner, tool });
    }
    const drawCard = ([id, { card, owner, tool }]) => card.show({ owner, tool, edition: this.#edition, mayAnswer: true, closed: this.#open.has(id) ? null : "No longer open" });
    place($("inbox"), [...[...this.#cards].map(drawCard), isShown && !size && this.#empty]);
  }
}
