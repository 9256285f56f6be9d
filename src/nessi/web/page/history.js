// What is known of a conversation. A `history` frame replaces it, and events are folded into messages of the
// stored shape. So there is one way to draw a loop, and nothing is drawn anew when the loop ends.

export class History {
  loops = [];
  imported = [];
  /** Where the page in front of these loops ends, or null. */
  earlier = null;
  running = false;
  pending = [];
  answerable = [];
  tools = {};
  steering = [];
  calls = new Map();
  approvals = new Map();
  live = null;
  /** Counts the frames, since only a frame changes the loops that are not live. */
  edition = 0;
  /** When the running loop last showed a sign of life. */
  heardAt = Date.now();
  #liveSize = 0;

  get latest() {
    return this.loops.at(-1);
  }

  apply(event) {
    if (event.type === "history") return this.#replace(event);
    this.heardAt = Date.now();
    if (event.type === "steer_applied" && this.steering.includes(event.message)) this.steering.splice(this.steering.indexOf(event.message), 1);
    if (this.live) fold(this.live, event, this.agentId);
  }

  addEarlier({ loops, earlier = null, imported = [], approvals = [] }) {
    Object.assign(this, { loops: [...loops, ...this.loops], earlier, imported, edition: this.edition + 1 });
    for (const each of approvals) this.approvals.set(each.request.callId, each);
  }

  #replace({ loops, earlier = null, imported = [], live, calls = [], approvals = [], steering, ...frame }) {
    const known = earlier !== null ? this.loops.findIndex(({ loopId }) => loopId === loops[0]?.loopId) : -1;
    if (known > 0) this.loops = [...this.loops.slice(0, known), ...loops];
    else Object.assign(this, { loops, earlier, imported, approvals: new Map() });
    const { version, running, agentId, pending = [], answerable = [], tools = {} } = frame;
    const size = JSON.stringify([version, running, live?.events]).length;
    if (size !== this.#liveSize || version !== this.version) this.heardAt = Date.now();
    Object.assign(this, { version, running, agentId, pending, answerable, tools, edition: this.edition + 1, live: null });
    this.#liveSize = size;
    this.calls = new Map(calls.map((call) => [call.callId, call]));
    this.steering = [...(steering ?? live?.steering ?? [])];
    for (const each of approvals) this.approvals.set(each.request.callId, each);
    if (!live) return;
    if (this.latest?.loopId !== live.loopId) this.loops.push({ loopId: live.loopId, messages: live.input ? [live.input] : [] });
    this.live = Object.assign(this.latest, { reason: null, error: null, final: false });
    for (const event of live.events) fold(this.live, event, agentId);
  }
}

/** `run` is a loop, or a sub-agent's run inside one. */
function fold(run, event, isTeam) {
  const { reply } = run;
  const block = reply?.blocks.get(event.blockId);
  const activity = () => ((run.activity ??= new Map()).has(event.callId) ? run.activity : run.activity.set(event.callId, {})).get(event.callId);
  switch (event.type) {
    case "turn_start":
      run.note = null;
      run.reply = event.resumed ? null : { role: "assistant", content: [], blocks: new Map(), agentId: isTeam || run.isTeam ? event.agentId : undefined };
      run.isAsking = !event.resumed;
      return run.reply && run.messages.push(run.reply);
    case "block_start": {
      const made = { type: event.kind, id: event.callId, name: event.name, text: "", isOpen: true };
      run.note = null;
      reply?.blocks.set(event.blockId, made);
      return reply?.content.push(made);
    }
    case "block_delta":
      return block && (block.text += event.delta);
    case "block_end":
      return block && reply.content.splice(reply.content.indexOf(block), 1, ...(event.block ? [event.block] : []));
    case "retry":
      if (reply) reply.content = [];
      return Object.assign(run, { note: event.issue, output: undefined });
    case "usage":
      return (run.isAsking = false);
    case "turn_end":
      if (reply) run.messages.splice(run.messages.lastIndexOf(reply), 1, ...(event.message ? [event.message] : []));
      return Object.assign(run, { reply: null, isAsking: false });
    case "tool_execution_start":
      return (activity().isReached = true);
    case "tool_progress":
      return (activity().progress = event.data);
    case "tool_execution_end":
      activity().isReached = false;
      return event.paused || run.messages.push({ ...event, role: "tool_result" });
    case "output_delta":
      return (run.output = event.partial);
    case "handed_over":
      return (run.isTeam = true);
    case "steer_applied":
      return run.messages.push({ role: "user", content: [event.message] });
    case "compaction_start":
    case "compaction_end":
      return (run.isCompacting = event.type === "compaction_start");
    case "sub_agent_event":
      return foldInner(((run.subAgents ??= {})[event.callId] ??= []), event.event);
    case "loop_end":
      return (run.output = event.output ?? run.output);
  }
}

function foldInner(runs, event) {
  let run = runs.find(({ loopId }) => loopId === event.loopId);
  if (!run && event.type === "turn_start") {
    const goesOn = event.resumed || event.turnIndex > 0;
    run = goesOn && runs.findLast(({ loopId, agentId }) => !loopId && (agentId ?? event.agentId) === event.agentId);
    run ||= runs.find(({ loopId, messages }) => !loopId && messages.every(({ role }) => role === "user"));
    if (!run) runs.push((run = { messages: [] }));
    Object.assign(run, { loopId: event.loopId, agentId: event.agentId });
  }
  if (run) fold(run, event);
}
