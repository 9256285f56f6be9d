// The messages of a loop, or of a sub-agent's run inside one of its calls.

import { Views, h, patch, place, setText, visible } from "./dom.js";
import { fileView } from "./files.js";
import { Markdown } from "./markdown.js";
import { CALL_FAILURES, MAY_HAVE_RUN, causeOf } from "./words.js";

const SHOWN_CHARS = 20_000;
const SUBMIT = "submit_result";
const TRANSFER = "transfer_to_";

export class Thread {
  #views = new Views();
  /** What the model said, as it wrote it. */
  texts = [];

  /** `scene` has the `history`, `isRunning`, `cardsOf(callId)`, and for a loop `drawInput(message)`. */
  draw(run, scene) {
    const [views, shown] = [this.#views, []];
    const results = new Map(run.messages.filter(({ role }) => role === "tool_result").map((result) => [result.callId, result]));
    const hasOutput = run.output !== undefined && run.output !== null;
    const note = (key, text) => shown.push(views.get(`${key} ${text}`, () => h("p", { className: "note" }, text)));
    const messages = run.messages.filter((message) => message.role !== "tool_result" && !message.correction);
    let speaker;
    views.begin();
    this.texts = [];
    messages.forEach((message, index) => {
      if (message.role === "user") {
        speaker = undefined;
        return shown.push(index === 0 && scene.drawInput ? scene.drawInput(message) : views.get("user", () => userView(message)));
      }
      const isCut = ["interrupted", "error"].includes(message.stopReason) && !message.content.some(({ type }) => type === "tool_call");
      if (isCut && messages[index + 1]?.role === "assistant") return; // the model has started that answer again
      // Keys do not count blocks: a stream may have empty ones that are not stored.
      const view = (kind, make) => views.get(`${index} ${kind}`, make);
      if (message.agentId && message.agentId !== speaker && scene.drawInput) {
        speaker = message.agentId;
        shown.push(view(`speaker ${speaker}`, () => h("p", { className: "speaker" }, speaker)));
      }
      for (const block of joined(message.content)) {
        const text = block.thinking ?? block.text;
        const isOpen = Boolean(block.isOpen) && scene.isRunning;
        if (block.type === "text") {
          if (!text.trim() || (hasOutput && /^\s*(\{|\[\s*[[{"\d\]]|```(json|\s*[[{]))/.test(text))) continue;
          const answer = view("text", () => new Markdown());
          shown.push(answer.element);
          answer.show(text, !isOpen);
          this.texts.push(text);
        } else if (block.type === "thinking") {
          if (text.trim()) shown.push(view("thinking", () => new Thinking()).draw(text, isOpen));
        } else if (block.type === "file") {
          if (!block.isOpen) shown.push(view("file", () => fileView(block)));
        } else if (block.type === "vendor") {
          const state = block.isOpen ? ["running", "running"] : ["done", "done"];
          shown.push(view("vendor", () => new Call()).draw({ name: block.name, args: block.data, text: "", label: "Data" }, state));
        } else if (block.name?.startsWith(TRANSFER) && results.get(block.id) && !results.get(block.id).isError) {
          note(index, `Handed over to ${block.name.slice(TRANSFER.length)}.`);
        } else if (!(hasOutput && block.name === SUBMIT)) {
          const result = results.get(block.id);
          const activity = run.activity?.get(block.id);
          const inner = Object.hasOwn(run.subAgents ?? {}, block.id) ? run.subAgents[block.id] : [];
          const state = stateOf(block, result, activity, scene);
          shown.push(view("call", () => new Call()).draw(block, state, result, activity?.progress, inner, scene), ...scene.cardsOf(block.id));
        }
      }
      const sources = sourcesOf(message);
      if (sources.length) {
        shown.push(view("sources", () => h("div", { className: "sources" })));
        patch(shown.at(-1), [["div", { className: "label" }, "Sources"], ["ol", {}, ...sources]]);
      }
      if (message.stopReason === "max_tokens" && message.content.some(({ text }) => text?.trim())) {
        note(index, "This answer was cut off at the model's token limit.");
      } else if (isCut && messages[index + 1]) note(index, "This answer is unfinished.");
    });
    if (hasOutput) {
      shown.push(views.get("output", () => h("div", { className: "output" })));
      patch(shown.at(-1), [dataView(run.output)]);
      this.texts.push(typeof run.output === "string" ? run.output : JSON.stringify(run.output, null, 2));
    }
    if (run.isCompacting) note("compacting", "Summarising earlier messages for the model.");
    if (run.note) note("retry", `${causeOf(run.note) ?? "The model's reply failed."} Trying again.`);
    return shown;
  }
}

/** A vendor cuts a text wherever a citation begins or ends, also in the middle of a list or a sentence. */
function joined(blocks) {
  const made = [];
  for (const block of blocks) {
    const last = made.at(-1);
    if (block.type === "text" && last?.type === "text" && last.extra?.phase === block.extra?.phase) {
      made[made.length - 1] = { ...block, text: last.text + block.text };
    } else made.push(block);
  }
  return made;
}

function sourcesOf({ content }) {
  const citations = content.flatMap((block) => block.citations ?? []);
  return [...Map.groupBy(citations, ({ url, title }) => url ?? title).values()].map((same) => {
    const { url, title } = same[0];
    const quotes = [...new Set(same.map(({ quote }) => quote))].filter(Boolean);
    const host = title && url && URL.parse(url)?.hostname;
    const name = ["a", { href: url }, title ?? url ?? "A document"];
    return ["li", {}, name, host && ["small", {}, ` ${host}`], ...quotes.map((quote) => ["q", {}, quote])];
  });
}

export function userView({ content }) {
  const element = h("div", { className: "user" });
  const texts = content.filter(({ type }) => type !== "file").flatMap((part) => (part.text ?? part).split(/\n\n/));
  patch(element, texts.map((text) => ["p", {}, text]));
  element.prepend(...content.filter(({ type }) => type === "file").map(fileView));
  return element;
}

/** The class and the words for how a call stands. Only one that was never started has certainly not run. */
function stateOf({ id, isOpen }, result, activity, { history, isRunning }) {
  if (result && !result.isError) return ["done", "done"];
  if (result) {
    const label = CALL_FAILURES.get(result.result?.reason) ?? "failed";
    return [label.endsWith("may have run") ? "unsure" : "failed", label];
  }
  const { state, answer } = history.calls.get(id) ?? {};
  if (history.pending.some(({ callId, via = [] }) => callId === id || callId.startsWith(`${id}_q`) || via.includes(id))) return ["waiting", "waiting"];
  if (answer?.approved === false) return ["failed", "denied"];
  if (state === "started" || activity?.isReached) return isRunning ? ["running", "running"] : ["unsure", MAY_HAVE_RUN];
  if (answer) return ["queued", answer.approved ? "approved" : "answered"];
  if (!isRunning) return ["queued", state ? "not started" : "no result"];
  return ["queued", isOpen ? "preparing" : "queued"];
}

class Thinking {
  #body = h("div");
  #element = h("details", { className: "thinking" }, h("summary", {}, "Thinking"), this.#body);

  draw(text, isOpen) {
    this.#element.classList.toggle("writing", isOpen);
    if (text !== this.text) patch(this.#body, [["p", {}, (this.text = text)]]);
    return this.#element;
  }
}

/** Its state, progress and files show on the closed card. Arguments, result and sub-agents are folded. */
class Call {
  #head = h("summary");
  #data = h("div", { className: "data" });
  #inner = h("div", { className: "inner" });
  #progress = h("div", { className: "progress" });
  #files = h("div", { className: "files" });
  #element = h("div", { className: "call" }, h("details", {}, this.#head, this.#inner, this.#data), this.#progress, this.#files);
  #runs = new Views();
  #drawn = [];

  draw(block, [tone, label], result, progress, runs = [], scene) {
    const inputs = [block.name, block.args, block.text, label, result, progress, scene?.history.edition];
    if (inputs.some((each, index) => each !== this.#drawn[index])) {
      const edited = result?.editedArgs ?? (scene?.history.calls.get(block.id) ?? scene?.history.approvals.get(block.id))?.answer?.args;
      const args = edited ?? block.args;
      const brief = args ? Object.entries(args).map(([key, value]) => `${key}: ${JSON.stringify(value)}`).join(", ") : block.text;
      patch(this.#head, [
        ["b", {}, visible(block.name ?? "")],
        ["span", { className: "preview" }, visible(brief.slice(0, 200))],
        ["span", { className: `state ${tone}` }, label],
      ]);
      const outcome = result && labelled(result.isError ? "Error" : "Result", (result.isError && result.result?.error) || result.result);
      patch(this.#data, [...labelled(block.label ?? (edited ? "Arguments, as edited" : "Arguments"), args ?? block.text), ...(outcome || [])]);
      patch(this.#progress, result || progress === undefined ? [] : progressView(progress));
      if (!this.#files.firstChild) this.#files.append(...(result?.files ?? []).map(fileView));
      this.#drawn = inputs;
    }
    this.#runs.begin();
    const inside = { ...scene, drawInput: null, cardsOf: () => [] }; // a request must not be folded away
    const drawRun = (run) => {
      const { thread, name } = this.#runs.get("run", () => ({ thread: new Thread(), name: h("p", { className: "speaker" }) }));
      setText(name, run.agentId ?? "Sub-agent");
      return [name, ...thread.draw({ ...run, messages: run.messages.filter(({ role }) => role !== "user") }, inside)];
    };
    place(this.#inner, runs.flatMap(drawRun));
    return this.#element;
  }
}

function labelled(label, value) {
  const whole = typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2);
  const rest = whole.length > SHOWN_CHARS ? `\n… and ${whole.length - SHOWN_CHARS} more characters` : "";
  return [["div", { className: "label" }, label], ["pre", { dir: "ltr" }, visible(whole.slice(0, SHOWN_CHARS)) + rest]];
}

/** An MCP server reports `progress`, `total` and `message`. Anything else is shown as it is. */
function progressView(data) {
  const isMeasured = Number.isFinite(data?.progress) && data.total > 0 && Number.isFinite(data.total);
  if (!isMeasured) return [visible(data?.message ?? data, 0).slice(-300)];
  return [["progress", { max: data.total, value: data.progress }], visible(data.message ?? `${data.progress} of ${data.total}`, 0)];
}

function dataView(value, depth = 0) {
  if (value === null || typeof value !== "object" || JSON.isRawJSON?.(value) || depth > 12) {
    return ["p", {}, typeof value === "string" ? value : JSON.stringify(value)];
  }
  if (Array.isArray(value)) return value.length ? ["ol", {}, ...value.map((each) => ["li", {}, dataView(each, depth + 1)])] : ["p", {}, "none"];
  return ["dl", {}, ...Object.entries(value).flatMap(([key, each]) => [["dt", {}, key], ["dd", {}, dataView(each, depth + 1)]])];
}
