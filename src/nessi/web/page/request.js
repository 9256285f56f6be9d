// The card of a request for an approval or a result. A click answers only a card that the user could have
// read: its buttons wait when it is new, when another was just answered, and when it slides under the pointer.
// An answered card stays where it is, with its answer.

import { explain, parse } from "./api.js";
import { button, h, patch, place, setText, textBox, visible } from "./dom.js";

const HOLD_MS = 800;

const open = new Set();
let pointer = null;

function notePointer({ clientX, clientY }) {
  pointer = [clientX, clientY];
  for (const card of open) card.underPointer = card.buttonAt(pointer);
}
addEventListener("pointermove", notePointer, true);
addEventListener("pointerdown", (event) => (event.pointerType === "mouse" ? holdMoved() : notePointer(event)), true);

/** To be called whenever the layout may have changed. */
export function holdMoved() {
  for (const card of open) {
    if (!card.element.isConnected) open.delete(card);
    else if (pointer) {
      const now = card.buttonAt(pointer);
      if (now && now !== card.underPointer) card.hold();
      card.underPointer = now;
    }
  }
}

export class RequestCard {
  element = h("div", { className: "request", tabIndex: -1, role: "group" });
  underPointer = null;
  #sent = null; // this page's answer, until the server tells it too
  #title = h("h2");
  #about = h("div", { className: "about" });
  #args = h("pre", { dir: "ltr" });
  #editor = h("div", { className: "fields", hidden: true });
  #problem = h("p", { className: "note bad", role: "alert", hidden: true });
  #controls = h("fieldset");
  #outcome = h("p", { className: "outcome" });
  #buttons = [];
  #fields = new Map();
  #isReopened = false;
  #heldUntil = 0;
  #timer = 0;
  #state = {};

  /** `send(answer)` stores the answer, and gives the last `edition` of the server's state that cannot know of it. */
  constructor(request, send) {
    Object.assign(this, { request, send, isResult: request.kind === "client_tool" });
    this.element.ariaLabel = request.name;
    const label = this.isResult ? "Result" : "Reason (optional)";
    const placeholder = this.isResult ? label : "Reason (optional; Enter denies)";
    // Enter never approves: a reason is most often an objection.
    const field = textBox({ placeholder, ariaLabel: label }, (event) => field.value.trim() && (this.isResult ? yes : no)(event));
    const reply = (answer) => (event) => event.timeStamp >= this.#heldUntil && this.#reply(answer);
    const decide = (approved) => ({ type: "approval_response", approved, reason: field.value.trim() || undefined });
    const no = reply(() => (this.isResult ? { type: "tool_result", result: "The user declined to answer.", isError: true } : decide(false)));
    const yes = reply(() => (this.isResult ? { type: "tool_result", result: valueOf(field.value, this.#state.tool?.returns) } : { ...decide(true), args: this.#edited() }));
    this.#buttons = [button(this.isResult ? "Decline" : "Deny", no), button(this.isResult ? "Answer" : "Approve", yes, "primary")];
    const edit = button("Edit arguments", () => this.#toggleEditor(edit));
    this.#controls.append(field, ...(request.kind === "approval" ? [edit] : []), ...this.#buttons);
  }

  /** `closed` is why it can no longer be answered, where that is not its `answer`. */
  show(state) {
    const { tool, mayAnswer, closed, owner } = (this.#state = { ...state, tool: state.tool ?? this.#state.tool });
    const { name, args, message, approver, agentId, via } = this.request;
    if (!closed && state.edition > this.#sent?.edition) [this.#sent, this.#isReopened] = [null, true];
    if (this.#isReopened) this.#complain(state.complaint ?? "The edited arguments were not accepted, so the request is open again.");
    const answer = state.answer ?? this.#sent?.answer;
    const isOpen = !answer && !closed;
    const need = this.isResult ? " waits for its result" : mayAnswer ? " needs your approval" : ` needs approval${approver ? ` by ${approver}` : ""}`;
    const asker = [via?.length && agentId && `Asked by ${agentId}`, owner && `For ${owner}`].filter(Boolean).join(" · ");
    patch(this.#title, [["code", {}, visible(name)], isOpen ? need : this.isResult ? " asked for its result" : " asked for approval"]);
    patch(this.#about, [asker, tool?.description, message].map((text, index) => text && ["p", { className: index < 2 ? "muted" : "" }, visible(text)]));
    setText(this.#args, visible(args));
    setText(this.#outcome, answer ? outcomeOf(answer, args) : (closed ?? "Waiting for their answer."));
    this.element.className = isOpen ? "request" : `request answered ${answer?.approved || (this.isResult && answer && !answer.isError) ? "yes" : "no"}`;
    const isMine = isOpen && mayAnswer;
    const foot = isMine ? [this.#editor, this.#problem, this.#controls] : [this.#outcome];
    place(this.element, [this.#title, this.#about, Object.keys(args).length && this.#args, ...foot]);
    if (!isMine) open.delete(this);
    else if (!open.has(this)) {
      open.add(this);
      this.hold();
    }
    return this.element;
  }

  buttonAt([x, y]) {
    return this.#buttons.find((each) => {
      const { left, right, top, bottom } = each.getBoundingClientRect();
      return left <= x && x <= right && top <= y && y <= bottom;
    });
  }

  hold() {
    const mark = (isHeld) => this.#buttons.forEach((each) => (each.ariaDisabled = isHeld));
    this.#heldUntil = performance.now() + HOLD_MS;
    mark(true);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => ((this.#heldUntil = Math.min(this.#heldUntil, performance.now())), mark(null)), HOLD_MS);
  }

  async #reply(made) {
    if (this.#controls.disabled) return;
    for (const card of open) card.hold();
    this.element.focus({ preventScroll: true });
    this.#controls.disabled = this.#problem.hidden = true;
    this.#isReopened = false;
    try {
      const answer = { callId: this.request.callId, ...made() };
      this.#sent = { answer, edition: await this.send(answer) };
      this.show(this.#state);
    } catch (error) {
      this.#complain(error instanceof RangeError ? error.message : explain(error));
    }
    this.#controls.disabled = false;
  }

  #complain(text) {
    this.#problem.hidden = false;
    setText(this.#problem, text);
  }

  #toggleEditor(toggle) {
    const { args } = this.request;
    const schemas = this.#state.tool?.parameters?.properties ?? {};
    const isOpening = !(this.#editor.hidden = !this.#editor.hidden);
    toggle.textContent = isOpening ? "Discard edits" : "Edit arguments";
    this.#fields.clear();
    for (const name of isOpening ? new Set([...Object.keys(args), ...Object.keys(schemas)]) : []) {
      const value = Object.hasOwn(args, name) ? args[name] : undefined;
      const box = textBox({ value: typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? "") }, () => this.#buttons[1].focus());
      const schema = typesOf(schemas[name]).length ? schemas[name] : typeof value === "string" ? { type: "string" } : null;
      this.#fields.set(name, { box, schema, value, first: box.value });
    }
    this.#editor.replaceChildren(...[...this.#fields].map(([name, { box }]) => h("label", {}, h("code", {}, visible(name)), box)));
    this.#editor.querySelector("textarea")?.focus();
  }

  /** A field that was left alone keeps its exact value, and an emptied one is left out unless it is a text. */
  #edited() {
    const fields = [...this.#fields];
    if (fields.every(([, { box, first }]) => box.value === first)) return undefined;
    const valueIn = (name, { box, schema, value, first }) => {
      if (box.value === first) return value;
      return box.value.trim() || typeof value === "string" ? valueOf(box.value, schema, name) : undefined;
    };
    return Object.fromEntries(fields.map(([name, field]) => [name, valueIn(name, field)]));
  }
}

function outcomeOf({ type, approved, by, reason, args, result, isError }, asked) {
  if (type === "tool_result") return isError ? "Declined" : `Answered: ${visible(result, 0)}`;
  const isEdited = approved && args && JSON.stringify(args) !== JSON.stringify(asked);
  return `${approved ? "Approved" : "Denied"}${by ? ` by ${by}` : ""}${isEdited ? `, changed to ${visible(args, 0)}` : ""}${reason ? `: ${reason}` : ""}`;
}

function typesOf(schema, root = schema) {
  if (schema?.$ref) schema = root.$defs?.[schema.$ref.split("/").at(-1)];
  return [schema?.type ?? (schema?.anyOf ?? schema?.oneOf ?? []).flatMap((each) => typesOf(each, root))].flat();
}

/** What was typed, as the type that is asked for: 10115 is a text for a postcode, and a number for a count. */
function valueOf(text, schema, name = "The result") {
  const types = typesOf(schema).filter((type) => type !== "null");
  if (types.length && types.every((type) => type === "string")) return text;
  if (types.includes("boolean") && /^(yes|no|true|false)$/i.test(text.trim())) return /^[yt]/i.test(text.trim());
  try {
    return parse(text);
  } catch {
    if (!types.length || types.includes("string")) return text;
    const wanted = { boolean: "yes or no", integer: "a whole number", number: "a number" }[types[0]] ?? "written as JSON";
    throw new RangeError(`${name} must be ${wanted}.`);
  }
}
