"""Shows a loop's events as they come. Standard output gets the outer loop's text or its value, and nothing else."""

import base64
import itertools
import json
import mimetypes
import tempfile
from collections.abc import Iterable
from operator import attrgetter

import nessi

from . import _words
from ._plain import lines, plain, visible
from ._terminal import Terminal

_ENDINGS = {
    "aborted": "Stopped.",
    "max_turns": "Error: The model was still calling tools at the agent's max_turns.",
    "no_credits": "Error: No credits are left.",
}


class Display:
    """Text for people. Use one for each loop."""

    def __init__(self, terminal: Terminal, agent: nessi.Agent) -> None:
        self._terminal = terminal
        self._agent = agent
        self._hand_overs = {_words.TRANSFER + id for id in (agent.agent_id, *agent.members) if agent.members}
        self._held = ""  # a carriage return whose line feed may be in the next delta
        self._turn_has_text = False
        self._is_typed = agent.output is not None
        self._speaker: str | None = None
        self._citations: list[nessi.Citation] = []
        self._sub_agents: dict[str, tuple[str, int]] = {}
        """By call id: the tool's name, and a number that tells apart its runs at the same time."""

    @property
    def can_start_over(self) -> bool:
        """False once part of this turn's text is in a pipe or file, where a retry's text would be added to it."""
        return self._terminal.shows_output or not self._turn_has_text

    def show_deltas(self, deltas: Iterable[nessi.BlockDelta]) -> None:
        for kind, group in itertools.groupby(deltas, attrgetter("kind")):
            if kind == "text" and not self._is_typed:
                text = self._held + "".join([each.delta for each in group])
                self._held = "\r" if text.endswith("\r") else ""
                self._turn_has_text = True
                self._terminal.write(lines(text.removesuffix("\r")))
            elif kind != "tool_call" and self._terminal.shows_notes:
                self._terminal.aside("".join([each.delta for each in group]))

    def show(self, event: nessi.Event) -> None:
        """Any event but a delta."""
        match event.type:  # faster than matching on classes
            case "block_start" | "output_delta":
                pass
            case "sub_agent_event":
                self._show_inner(event)
            case "turn_start":
                self._begin_turn(event.agent_id)
            case "turn_end":
                self._end_text()
                if event.message:
                    self._end_reply(event.message)
            case "handed_over":
                self._speaker = event.to
                self._show_step(event)
            case "tool_execution_start":
                self._end_text()
                self._show_step(event)
            case "block_end":
                if isinstance(event.block, nessi.VendorBlock):
                    self._end_text()
                    self._show_step(event)
            case "retry":
                if self.can_start_over:
                    self._end_text()
                    self._show_step(event)
            case "loop_end":
                self._show_answer(event)
                self._end(event)
            case _:
                self._show_step(event)

    def _begin_turn(self, agent_id: str | None) -> None:
        self._turn_has_text = False
        if members := self._agent.members:
            member = members.get(agent_id or "", self._agent)
            self._is_typed = self._agent.output is not None or member.output is not None
            if agent_id != self._speaker:
                self._speaker = agent_id
                self._terminal.brief(f"=> {agent_id} has the conversation", "magenta")

    def _end_reply(self, message: nessi.AssistantMessage) -> None:
        self._citations += message.citations
        for file in message.files:
            self._terminal.note(visible(f"The model made {_words.file(file)}{_saved(file)}"), "green")
        if message.stop_reason == "max_tokens":
            self._terminal.note("The reply was cut off at the token limit.", "yellow")

    def _show_inner(self, outer: nessi.SubAgentEvent) -> None:
        """A sub-agent's text is not streamed, since several may write at once."""
        event, depth = outer.event, 1
        while isinstance(event, nessi.SubAgentEvent):
            outer, event, depth = event, event.event, depth + 1
        if isinstance(event, nessi.BlockDelta):
            return
        running = self._sub_agents
        if outer.call_id not in running:
            taken, labels = set(running.values()), ((outer.name, each) for each in itertools.count(1))
            running[outer.call_id] = next(each for each in labels if each not in taken)
        _, number = running[outer.call_id]
        prefix = f"{'  ' * depth}[{event.agent_id}{f' #{number}' * (number > 1)}] "
        if isinstance(event, nessi.BlockEnd) and isinstance(event.block, nessi.Text):
            if text := " ".join(event.block.text.split()):
                self._terminal.brief(prefix + text)
        else:
            self._show_step(event, prefix)

    def _show_step(self, event: nessi.Event, prefix: str = "") -> None:
        """Events that look the same for the outer loop and for sub-agents, whose lines start with `prefix`."""
        terminal = self._terminal
        match event.type:
            case "tool_execution_start" if not self._is_plumbing(event.name):
                terminal.brief(prefix + _words.call(event.name, event.args), "cyan")
            case "tool_progress":
                terminal.brief(f"{prefix}.. {event.name}: {nessi.ai.result_text(event.data)}")
            case "tool_execution_end" if not event.paused:
                self._sub_agents.pop(event.call_id, None)
                if event.is_error or not self._is_plumbing(event.name):
                    result = _words.result(event.name, event.result, event.is_error)
                    terminal.brief(prefix + result, "red" if event.is_error else "dim")
            case "block_end" if isinstance(event.block, nessi.VendorBlock):
                terminal.brief(prefix + _words.vendor_step(event.block))
            case "handed_over":
                terminal.brief(prefix + _words.hand_over(event.agent_id, event.to), "magenta")
            case "steer_applied":  # from another process
                terminal.brief(f"user: {event.message}", "green")
            case "compaction_start":
                terminal.brief(f"{prefix}Summarising the earlier conversation.")
            case "retry":
                text = f"{event.issue.message} Trying again in {event.delay:.1f} s."
                terminal.note(visible(prefix) + text, "yellow")
            case "issue":
                self._note_issue(event.issue, prefix)

    def _is_plumbing(self, name: str) -> bool:
        return name in self._hand_overs or (self._is_typed and name == "submit_result")

    def _end_text(self) -> None:
        if self._held:
            self._terminal.write(plain(self._held))
            self._held = ""
        self._terminal.end_line()

    def _note_issue(self, issue: nessi.Issue, prefix: str = "") -> None:
        """Only issues that show nowhere else: not the one that ends the loop, nor one in a call's result."""
        if issue.kind in ("malformed_tool_call", "tool_historical_result_error"):
            self._terminal.brief(prefix + issue.message, "yellow")
        elif issue.reason == "corrected":
            self._terminal.note(visible(f"{prefix}correction: {issue.message}"), "yellow")
        elif issue.reason == "unmatched_answer":
            self._terminal.note("That question was settled elsewhere, so this answer was not used.", "yellow")
        elif issue.reason in ("left_out", "invalid_edit"):  # the loop has recovered
            self._terminal.note(visible(prefix) + issue.message, "yellow")

    def _show_answer(self, end: nessi.LoopEnd) -> None:
        terminal = self._terminal
        if end.reason == "stop" and (self._is_typed or end.output is not None):
            text = nessi.to_json(end.output)
            terminal.print_json(_indented(text) if terminal.shows_output else text)
        if sources := _words.sources(self._citations):
            terminal.note("\n".join(["Sources:", *map(visible, sources)]), "")

    def _end(self, end: nessi.LoopEnd) -> None:
        if end.error:
            self._terminal.note(f"Error: {end.error.message}", "red")
        elif ending := _ENDINGS.get(end.reason):
            self._terminal.note(ending, "yellow")
        if end.aggregate.turns or end.aggregate.usage.total:
            self._terminal.note(_words.totals(end.aggregate))


class JsonDisplay(Display):
    """One event a line. A failure is also told on standard error."""

    def show_deltas(self, deltas: Iterable[nessi.BlockDelta]) -> None:
        self._terminal.write(plain("\n".join(map(nessi.to_json, deltas))) + "\n")

    def show(self, event: nessi.Event) -> None:
        self._terminal.write(plain(nessi.to_json(event)) + "\n")
        if isinstance(event, nessi.IssueEvent):
            self._note_issue(event.issue)
        elif isinstance(event, nessi.LoopEnd) and event.reason != "stop":
            self._end(event)


def _indented(text: str) -> str:
    return json.dumps(json.loads(text), ensure_ascii=False, indent=2)


def _saved(file: nessi.File) -> str:
    """Save it, and say where. The name is random, so that a model cannot choose a path or replace a file."""
    if file.url:
        return ""
    suffix = mimetypes.guess_extension(file.media_type) or ""
    try:
        content = base64.b64decode(file.data)
        with tempfile.NamedTemporaryFile(prefix="nessi-", suffix=suffix, delete=False) as saved:
            saved.write(content)
    except (OSError, ValueError) as error:
        return f", which could not be saved: {error}"
    return f", saved as {saved.name}"
