// A conversation on the page: its loops, each with its requests, its end and what can be done with it.

import { Views, button, copyButton, fit, h, patch, place, setText, textBox } from "./dom.js";
import { fileView } from "./files.js";
import { RequestCard } from "./request.js";
import { Thread, userView } from "./thread.js";
import { NO_ANSWER, duration, endingOf } from "./words.js";

const QUIET_MS = 15_000;
const WITHHELD = "[withheld]"; // steering that the agent's middleware has not seen yet
const NEVER_RAN = ["denied", "not_run", "unknown_tool", "invalid_arguments", "malformed_call"];

export class Transcript {
  #views = new Views();

  /** `attempt(promise)` shows a failure and tells whether there was none. `reuse(text)` fills the message box. */
  constructor(element, chat, { attempt, reuse }) {
    Object.assign(this, { element, chat, attempt, reuse });
  }

  draw() {
    const { history, isGone } = this.chat;
    const views = this.#views;
    views.begin();
    const loops = [...(history.imported.length ? [{ messages: history.imported, final: true }] : []), ...history.loops];
    place(this.element, [
      isGone && views.get("gone", () => h("p", { className: "note" }, "This conversation does not exist any more.")),
      history.earlier !== null && views.get("earlier", () => button("Earlier messages", () => this.#earlier(), "earlier")),
      ...loops.map((loop) => views.get(`loop ${loop.loopId}`, () => new LoopView(this)).draw(loop)),
    ]);
  }

  async #earlier() {
    const first = this.element.querySelector(".loop");
    if (!(await this.attempt(this.chat.earlier()))) return;
    this.draw();
    first.scrollIntoView();
  }
}

class LoopView {
  #element = h("section", { className: "loop" });
  #thread = new Thread();
  #views = new Views();
  #cards = new Map();
  #editor = null;
  #drawn = "";

  constructor(transcript) {
    Object.assign(this, { transcript, chat: transcript.chat });
  }

  draw(loop = this.loop) {
    const { history, trouble } = this.chat;
    const isLatest = loop === history.latest;
    const inputs = `${history.edition} ${history.running} ${Boolean(this.#editor)}`;
    if (inputs === this.#drawn && !isLatest) return this.#element;
    Object.assign(this, { loop, isLatest });
    this.#drawn = inputs;
    this.#views.begin();
    const cards = this.#drawCards();
    const cardsOf = (id) => cards.filter(({ callId }) => callId === id || callId.startsWith(`${id}_q`)).map(({ element }) => element);
    const isRunning = isLatest && history.running;
    const drawInput = loop.loopId && ((message) => this.#drawInput(message));
    const shown = this.#thread.draw(loop, { history, isRunning: isRunning && !trouble, cardsOf, drawInput });
    const end = !loop.loopId ? [] : isRunning ? this.#drawRunning() : this.#drawEnd();
    const unsent = [
      ...(isLatest ? history.steering : []).map((text) => this.#view(`queued ${text}`, () => unsentView(text === WITHHELD ? "Your message" : text, "Queued for the next step"))),
      ...(loop.undelivered ?? [])
        .filter((text) => !(isLatest && history.steering.includes(text)))
        .map((text) => this.#view(`undelivered ${text}`, () => unsentView(text, "Not delivered", button("Use again", () => this.transcript.reuse(text), "quiet")))),
    ];
    place(this.#element, [...shown, ...cards.map(({ element }) => element), ...end, this.#drawFoot(isRunning), ...unsent]);
    return this.#element;
  }

  #view(key, make) {
    return this.#views.get(key, make);
  }

  /** Each with the id of this loop's call that it belongs under. */
  #drawCards() {
    const { history } = this.chat;
    const calls = new Set(this.loop.messages.flatMap(({ content = [] }) => content.map(({ id }) => id)));
    const under = ({ via, callId }) => via?.[0] ?? callId;
    const pending = new Map(this.isLatest ? history.pending.map((request) => [request.callId, request]) : []);
    const answered = [...history.approvals.values()].map(({ request }) => request).filter((request) => calls.has(under(request).replace(/_q\d+_\w+$/, "")));
    const send = (answer) => this.chat.answer(answer).then(() => this.chat.history.edition);
    for (const request of [...answered, ...pending.values()]) {
      if (!this.#cards.has(request.callId)) this.#cards.set(request.callId, new RequestCard(request, send));
    }
    return [...this.#cards].map(([id, card]) => {
      const isOpen = pending.has(id);
      const result = this.loop.messages.find(({ callId }) => callId === id);
      const given = card.isResult && result && !NEVER_RAN.includes(result.result?.reason) ? { ...result, type: "tool_result" } : null;
      const answer = isOpen ? null : (history.approvals.get(id)?.answer ?? history.calls.get(id)?.answer ?? given);
      const complaint = this.loop.issues?.findLast(({ reason, callId }) => reason === "invalid_edit" && callId === id)?.message;
      const state = { answer, complaint, edition: history.edition, tool: history.tools[id], mayAnswer: history.answerable.includes(id), closed: isOpen ? null : "No longer open" };
      return { callId: under(card.request), element: card.show(state) };
    });
  }

  #drawInput(message) {
    if (this.#editor) return this.#editor;
    const made = this.#view(`input ${message.content.map((part) => part.text ?? part.filename)}`, () => {
      const edit = button("Edit", () => this.#edit(message), "quiet");
      return h("div", { className: "input" }, userView(message), h("div", { className: "actions" }, copyButton(() => textOf(message), "Copy message"), edit));
    });
    made.lastChild.lastChild.disabled = this.chat.history.running;
    return made;
  }

  #edit(message) {
    const files = message.content.filter(({ type }) => type === "file");
    const close = () => ((this.#editor = null), this.draw());
    const save = async () => {
      const text = box.value.trim();
      if ((text || files.length) && (await this.#replace(files.length ? [...files, ...(text ? [text] : [])] : text))) close();
    };
    const box = textBox({ value: textOf(message), ariaLabel: "Edited text" }, save);
    const onkeydown = (event) => event.key === "Escape" ? (event.stopPropagation(), close()) : undefined;
    const foot = h("div", {}, h("small", {}, "This replaces the message and all that follows it."), button("Cancel", close), button("Save", save, "primary"));
    this.#editor = h("div", { className: "editor", onkeydown }, files.map(fileView), box, foot);
    this.draw();
    fit(box);
    box.focus();
  }

  async #replace(input) {
    const { loops, calls } = this.chat.history;
    const results = loops.slice(loops.indexOf(this.loop)).flatMap(({ messages }) => messages.filter(({ role }) => role === "tool_result"));
    const ran = [...results.filter(({ result, isError }) => !(isError && NEVER_RAN.includes(result?.reason))), ...[...calls.values()].filter(({ state }) => state === "started")];
    const names = [...new Set(ran.map(({ name }) => name))].filter((name) => !/^(submit_result$|transfer_to_)/.test(name));
    if (this.isReplacing || (names.length && !confirm(`What ${names.join(", ")} did is not undone, and may be done again. Go on?`))) return false;
    this.isReplacing = true;
    const isDone = await this.transcript.attempt(this.chat.replace(this.loop.loopId, input));
    this.isReplacing = false;
    return isDone;
  }

  #drawRunning() {
    const quiet = Date.now() - this.chat.history.heardAt;
    if (!this.loop.isAsking || quiet < QUIET_MS || this.chat.trouble) return [];
    const note = this.#view("quiet", () => h("p", { className: "note unsure" }));
    setText(note, `The model has sent nothing for ${quiet < 120_000 ? `${Math.floor(quiet / 1000)} s` : duration(quiet)}. You can wait, or stop it.`);
    return [note];
  }

  #drawEnd() {
    const { loop, isLatest, chat } = this;
    const note = (text, tone = "", ...more) => this.#view(`note ${text} ${more.length}`, () => h("p", { className: `note ${tone}` }, h("span", {}, text), more.map((make) => make())));
    const goOn = () => button("Continue", async ({ target }) => {
      target.disabled = true;
      await this.transcript.attempt(chat.resume());
      target.disabled = false;
    });
    const canGoOn = isLatest && !loop.final && !chat.history.pending.length;
    const [failure, details] = endingOf(loop);
    const last = loop.messages.at(-1);
    if (failure) {
      const more = details && this.#view(`details ${details}`, () => h("details", { className: "thinking" }, h("summary", {}, "Details"), h("p", {}, details)));
      return [note(failure, "bad", ...(canGoOn ? [goOn] : [])), more];
    }
    if (canGoOn) return [note("This answer is unfinished.", "", goOn)];
    if (loop.reason === "aborted" && loop.final) return [note("Stopped.")];
    if (!isLatest && ["interrupted", "error"].includes(last?.stopReason)) return [note("This answer is unfinished.")];
    const isSilent = loop.reason === "stop" && loop.output == null && !last?.content?.some(({ type, text }) => last.role === "assistant" && (type === "file" || text?.trim()));
    return isSilent ? [note(NO_ANSWER)] : [];
  }

  #drawFoot(isRunning) {
    const { loopId, usage, timing, reason } = this.loop;
    const foot = this.#view("foot", () => h("div", { className: "foot" }));
    const copy = this.#view("copy", () => copyButton(() => this.#thread.texts.join("\n\n"), "Copy answer"));
    const again = this.#view("again", () => button("Regenerate", () => this.#replace(), "quiet"));
    const isIdle = !isRunning && !(this.isLatest && this.chat.history.pending.length);
    const figures = isIdle && usage?.total && reason !== "paused" && this.#view(`summary ${usage.total} ${timing.wallMs}`, () => summary(timing, usage));
    place(foot, [this.#thread.texts.length && copy, loopId && this.isLatest && isIdle && again, figures]);
    return foot.firstChild && foot;
  }
}

function textOf({ content }) {
  return content.filter(({ type }) => type !== "file").map((part) => part.text ?? part).join("\n\n");
}

function unsentView(text, ...state) {
  const element = h("div", { className: "user unsent" });
  patch(element, [["p", {}, text]]);
  element.append(h("small", {}, state));
  return element;
}

function summary(timing, usage) {
  const parts = [
    ["generation", timing.generationMs],
    ["tools", timing.toolExecutionMs],
    ["waiting", timing.actionWaitMs],
  ].filter(([, ms]) => ms > 0);
  const total = parts.reduce((sum, [, ms]) => sum + ms, 0);
  const bar = h("span", { className: "bar", ariaHidden: "true" });
  for (const [className, ms] of parts) bar.appendChild(h("i", { className })).style.flexGrow = (100 * ms) / total;
  const legend = parts.map(([name, ms]) => h("span", { className: `key ${name}` }, `${name} ${duration(ms)}`));
  const tokens = `${usage.estimated ? "about " : ""}${usage.input.toLocaleString()} tokens in, ${usage.output.toLocaleString()} out`;
  return h("div", { className: "summary" }, bar, legend, h("span", {}, tokens));
}
