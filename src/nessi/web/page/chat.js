// The open conversation: how it is kept true to the store, and what the user can do to it.
//
// A visible tab asks once a second whether anything has changed, and streams only while a loop runs. Every
// action names the loop that was shown, so the server refuses it if the conversation has moved on.

import { Refusal, frames, get, newId, post, request, sleep } from "./api.js";
import { History } from "./history.js";

const POLL_MS = 1000;
const PAGE = "limit=50";
const STREAMS = 3; // of a browser's six connections to one server, which all its tabs share
const CHANGED = "The conversation has changed in the meantime. This is how it stands now.";

export class Chat {
  history = new History();
  /** Why the page cannot tell how things stand, if it cannot. */
  trouble = null;
  isGone = false;
  #isClosed = false;
  #isStale = true;
  #stream = null;
  #wake = () => {};
  #turn = Promise.resolve();
  #unconfirmed = null;

  constructor(id, onChange) {
    this.exists = Boolean(id);
    this.id = id ?? newId();
    this.path = `conversations/${encodeURIComponent(this.id)}`;
    this.onChange = onChange;
    this.#watch();
  }

  close() {
    this.#isClosed = true;
    this.refresh();
  }

  refresh() {
    this.#isStale = true;
    this.#stream?.abort();
    this.#wake();
  }

  async #watch() {
    while (!this.#isClosed) {
      const woken = new Promise((resolve) => (this.#wake = resolve));
      if (this.exists && !document.hidden) await this.#check();
      await Promise.race([woken, sleep(POLL_MS)]);
    }
  }

  async #check() {
    const { history } = this;
    try {
      if (this.#isStale) await this.#read();
      else {
        const { version, running } = await get(`${this.path}/state`);
        // An answer from elsewhere changes the store and makes no event.
        const isOutdated = version !== history.version && (!this.#stream || history.pending.length);
        if (isOutdated || running !== history.running) this.refresh();
      }
      this.trouble = null;
    } catch (error) {
      if (error.status === 404) Object.assign(this, { isGone: true, history: new History(), trouble: null });
      else if (error.name !== "AbortError") this.trouble = error;
      this.#isStale = true;
      this.#stream?.abort();
    }
    this.onChange();
  }

  /** Read the history, and leave the stream open if a loop runs and this tab may hold one. */
  async #read() {
    const stream = (this.#stream = new AbortController());
    const end = () => {
      stream.abort();
      if (this.#stream === stream) this.#stream = null;
    };
    this.#isStale = false;
    try {
      const events = frames(await request("GET", `${this.path}/events?${PAGE}`, { signal: stream.signal }));
      this.history.apply((await events.next()).value);
      this.isGone = false;
      const release = this.history.running && (await streamSlot());
      if (release) return void this.#follow(events, stream.signal).finally(() => (end(), release()));
      this.#isStale ||= this.history.running;
      end();
    } catch (error) {
      end();
      throw error;
    }
  }

  async #follow(events, signal) {
    try {
      for await (const event of events) {
        if (signal.aborted) return;
        this.history.apply(event);
        this.onChange();
        // Only the history tells who may answer a request, and what was stored in the end.
        if (event.type === "tool_action_request" || event.type === "loop_end") return this.refresh();
      }
    } catch {} // the next check tells whether the server is away
    this.#isStale ||= !signal.aborted;
  }

  async earlier() {
    const { history } = this;
    const { earlier } = history;
    const page = await get(`${this.path}?${PAGE}&before=${earlier}`);
    if (history.earlier === earlier) history.addEarlier(page);
    this.onChange();
  }

  /** In order: a second message must find the loop of the first, and steer it. */
  #act(action) {
    const done = this.#turn.then(action).finally(() => this.refresh());
    this.#turn = done.catch(() => {});
    return done;
  }

  send(input) {
    return this.#act(async () => {
      if (this.history.running && typeof input === "string" && (await this.#steer(input))) this.#unconfirmed = null;
      else await this.#start("messages", { input });
    });
  }

  async #steer(text) {
    try {
      await post(`${this.path}/steer`, { text, id: this.#idFor(text) });
    } catch (error) {
      if (error.status === 409) return false; // the loop has just ended
      throw error;
    }
    return true;
  }

  async #start(route, body) {
    await post(`${this.path}/${route}`, { ...body, loopId: this.#idFor(body) });
    this.#unconfirmed = null;
    this.exists = this.history.running = true;
  }

  /** The same thing after a lost reply gets the same id, and so is not stored twice. */
  #idFor(value) {
    const json = JSON.stringify(value);
    if (this.#unconfirmed?.json !== json) this.#unconfirmed = { json, id: newId() };
    return this.#unconfirmed.id;
  }

  /** Edit a loop's input, or else regenerate it. No loop that the page has not shown is dropped. */
  replace(replaces, input) {
    const shown = this.history.latest.loopId;
    return this.#act(async () => {
      if ((await get(`${this.path}?limit=1`)).loops.at(-1)?.loopId !== shown) throw new Refusal(409, CHANGED);
      await this.#start(input ? "messages" : "regenerate", { input, replaces });
    });
  }

  answer(answer) {
    return this.#act(() => post(`${this.path}/answers`, [answer]));
  }

  resume() {
    return this.#control("resume");
  }

  stop() {
    return this.#control("abort");
  }

  /** A refusal needs no words: the page then shows what has happened instead. */
  async #control(route) {
    try {
      await post(`${this.path}/${route}`, { loopId: this.history.latest?.loopId });
    } catch (error) {
      if (error.status !== 409 && error.status !== 404) throw error;
    } finally {
      this.refresh();
    }
  }
}

/** The function that gives the slot back, or null if other tabs have them all. A tab without one polls. */
async function streamSlot() {
  if (!navigator.locks) return document.hasFocus() ? () => {} : null; // plain HTTP has no locks
  for (let slot = 0; slot < STREAMS; slot++) {
    const release = await new Promise((resolve) =>
      navigator.locks.request(`nessi-stream-${slot}`, { ifAvailable: true }, (lock) => (lock ? new Promise(resolve) : resolve(null))),
    );
    if (release) return release;
  }
  return null;
}
