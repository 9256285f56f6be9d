// One loop of the transcript, drawn from stored messages, from events, or from first one and then the other.

import { h, place, visible } from "./dom.js";
import { markdown } from "./markdown.js";

const SHOWN_CHARS = 20_000;
const ENDINGS = {
  aborted: "Stopped.",
  max_turns: "The agent reached its limit of turns.",
  no_credits: "There are no credits left.",
  context_overflow: "This conversation is too long for the model.",
  error: "The agent could not finish.",
};
const FAILURES = { denied: "denied", not_run: "not run", not_returned: "stopped", timeout: "timed out" };

const unfolded = new Set(); // survives redrawing

export class LoopView {
  element = h("section", { className: "loop" });
  #calls = new Map();
  #blocks = new Map();
  #changed = new Set();
  #thoughts = 0;

  constructor(id) {
    this.id = id;
  }

  addMessage(message) {
    if (message.role === "user") this.#addUser(message.content);
    else if (message.role === "tool_result") this.#finishCall(message);
    else for (const block of message.content) this.#addBlock(block);
  }

  apply(event) {
    const block = this.#blocks.get(event.blockId);
    switch (event.type) {
      case "turn_start":
        return this.#blocks.clear();
      case "block_start":
        return this.#blocks.set(event.blockId, this.#open(event.kind, event.callId, event.name, true));
      case "block_delta":
        block.text += event.delta;
        return this.#changed.add(block);
      case "block_end":
        block.element.classList.remove("writing");
        if (!event.block) block.element.remove();
        else if (event.block.type === "tool_call") this.#setCall(block, event.block);
        return;
      case "retry":
        for (const failed of this.#blocks.values()) failed.element.remove();
        return this.#note(`${event.issue.message} Trying again.`);
      case "tool_execution_start":
        return this.#mark(event.callId, "running");
      case "tool_action_request":
        return this.#mark(event.callId, "waiting");
      case "tool_progress":
        return this.#calls.get(event.callId)?.outcome.replaceChildren(...labelled("Progress", event.data));
      case "tool_execution_end":
        return event.paused ? this.#mark(event.callId, "waiting") : this.#finishCall(event);
      case "steer_applied":
        return this.#addUser([event.message]);
      case "compaction_end":
        return event.summary && this.#note("Earlier messages were summarised for the model.");
    }
  }

  /** Deltas are drawn once a frame, however many came. */
  draw() {
    for (const block of this.#changed) block.draw();
    this.#changed.clear();
  }

  addEnd({ reason, error, timing, usage }) {
    const cause = reason === "error" && error?.message;
    if (ENDINGS[reason]) this.#note(cause || ENDINGS[reason], reason === "aborted" ? "" : "bad");
    if (usage.total && reason !== "paused") this.element.append(summary(timing, usage));
  }

  #note(text, tone = "") {
    this.element.append(h("p", { className: `note ${tone}` }, text));
  }

  #addUser(parts) {
    const shown = parts.map((part) => (part.type === "file" ? file(part) : h("p", {}, part.text ?? part)));
    this.element.append(h("div", { className: "user" }, shown));
  }

  #addBlock(stored) {
    const block = this.#open(stored.type, stored.id, stored.name, false);
    if (stored.type === "tool_call") return this.#setCall(block, stored);
    block.text = stored.text ?? stored.thinking;
    block.draw();
    block.element.hidden = !block.text.trim();
  }

  #open(kind, callId, name, writing) {
    const block = kind === "tool_call" ? call(callId, name) : kind === "thinking" ? thinking(`${this.id}/${this.#thoughts++}`) : text();
    block.element.classList.toggle("writing", writing);
    this.element.append(block.element);
    return block;
  }

  #setCall(block, { id, name, args }) {
    block.name.textContent = name;
    block.args = args;
    block.draw();
    this.#calls.set(id, block);
    this.#mark(id, "waiting");
  }

  #mark(callId, state, label = state) {
    const block = this.#calls.get(callId);
    if (block) Object.assign(block.state, { className: `state ${state}`, textContent: label });
  }

  #finishCall({ callId, result, isError, files = [] }) {
    const label = isError ? (Object.hasOwn(FAILURES, result?.reason) ? FAILURES[result.reason] : "failed") : "done";
    this.#mark(callId, isError ? "failed" : "done", label);
    const shown = labelled(isError ? "Error" : "Result", (isError && result?.error) || result);
    this.#calls.get(callId)?.outcome.replaceChildren(...shown, ...files.map(file));
  }
}

function text() {
  const element = h("div", { className: "answer" });
  const draw = function () {
    const drawn = [...element.children];
    place(element, markdown(this.text).map((fresh, index) => (fresh.isEqualNode(drawn[index] ?? null) ? drawn[index] : fresh)));
  };
  return { element, text: "", draw };
}

function thinking(key) {
  const body = h("p");
  const draw = function () {
    body.textContent = this.text;
  };
  return { element: folded(key, "thinking", ["Thinking"], [body]), text: "", draw };
}

function call(id, toolName) {
  const [name, preview, state] = [h("b", {}, toolName), h("span", { className: "preview" }), h("span")];
  const [input, outcome] = [h("div"), h("div")];
  const draw = function () {
    const brief = this.args && Object.entries(this.args).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
    preview.textContent = visible((brief?.join(", ") ?? this.text).slice(0, 200));
    input.replaceChildren(...labelled("Arguments", this.args ?? this.text));
  };
  return { element: folded(id, "call", [name, preview, state], [input, outcome]), text: "", name, state, outcome, draw };
}

function folded(key, className, head, body) {
  const ontoggle = ({ target }) => (target.open ? unfolded.add(key) : unfolded.delete(key));
  return h("details", { className, open: unfolded.has(key), ontoggle }, h("summary", {}, head), body);
}

function labelled(label, value) {
  const whole = visible(value);
  const rest = whole.length > SHOWN_CHARS ? `\n… and ${whole.length - SHOWN_CHARS} more characters` : "";
  return [h("div", { className: "label" }, label), h("pre", {}, whole.slice(0, SHOWN_CHARS) + rest)];
}

function file({ mediaType, data, filename }) {
  if (!/^image\/(png|jpeg|gif|webp)$/.test(mediaType)) return h("p", { className: "file" }, filename ?? mediaType);
  return h("img", { src: `data:${mediaType};base64,${data}`, alt: filename ?? "An attached image" });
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

function duration(ms) {
  if (ms < 1000) return `${Math.ceil(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${Math.round(ms / 3_600_000)} h`;
}
