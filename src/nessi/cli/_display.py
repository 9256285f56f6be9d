"""Shows a loop's events as they come. Nothing is drawn twice."""

import nessi

from . import _words
from ._plain import lines, plain
from ._terminal import Terminal

_ENDINGS = {
    "aborted": "Stopped.",
    "max_turns": "Error: The model was still calling tools at the agent's max_turns.",
    "no_credits": "Error: No credits are left.",
}


class Display:
    """Text for people. Use one for each loop."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._held = ""  # a carriage return whose line feed may be in the next delta
        self._turn_has_text = False

    @property
    def can_start_over(self) -> bool:
        """False once a program has read part of this turn's text: it would take both attempts for one."""
        return self._terminal.shows_output or not self._turn_has_text

    def show(self, event: nessi.Event) -> None:
        terminal = self._terminal
        match event:
            case nessi.BlockDelta(kind="text"):
                text = self._held + event.delta
                self._held = "\r" if text.endswith("\r") else ""
                self._turn_has_text = True
                terminal.write(lines(text.removesuffix("\r")))
            case nessi.BlockDelta(kind="thinking") if terminal.shows_notes:
                terminal.aside(event.delta)
            case nessi.TurnStart():
                self._turn_has_text = False
            case nessi.TurnEnd():
                self._end_text()
                if event.message and event.message.stop_reason == "max_tokens":
                    terminal.note("The reply was cut off at the token limit.", "yellow")
            case nessi.ToolExecutionStart():
                self._end_text()
                terminal.brief(_words.call(event.name, event.args), "cyan")
            case nessi.ToolProgress():
                terminal.brief(f".. {event.name}: {nessi.ai.result_text(event.data)}")
            case nessi.ToolExecutionEnd(paused=False):
                result = _words.result(event.name, event.result, event.is_error)
                terminal.brief(result, "red" if event.is_error else "dim")
            case nessi.CompactionStart():
                terminal.note("Summarising the earlier conversation.")
            case nessi.Retry() if self.can_start_over:
                self._end_text()
                terminal.note(f"{event.issue.message} Trying again in {event.delay:.1f} s.", "yellow")
            case nessi.IssueEvent():
                self._note_issue(event.issue)
            case nessi.LoopEnd():
                self._end(event)

    def _end_text(self) -> None:
        self._terminal.write(plain(self._held))
        self._held = ""
        self._terminal.end_line()

    def _note_issue(self, issue: nessi.Issue) -> None:
        """The one that ends the loop is shown at its end, and a call's own is in its result."""
        if issue.kind in ("malformed_tool_call", "tool_historical_result_error"):
            self._terminal.brief(issue.message, "yellow")
        elif issue.reason == "left_out":  # the loop has recovered
            self._terminal.note(issue.message, "yellow")

    def _end(self, end: nessi.LoopEnd) -> None:
        if end.error:
            self._terminal.note(f"Error: {end.error.message}", "red")
        elif ending := _ENDINGS.get(end.reason):
            self._terminal.note(ending, "yellow")
        if end.aggregate.turns or end.aggregate.usage.total:
            self._terminal.note(_words.totals(end.aggregate))


class JsonDisplay(Display):
    """One event a line. A failure is also told on standard error."""

    def show(self, event: nessi.Event) -> None:
        self._terminal.write(plain(nessi.to_json(event)) + "\n")
        if isinstance(event, nessi.IssueEvent):
            self._note_issue(event.issue)
        elif isinstance(event, nessi.LoopEnd) and event.reason != "stop":
            self._end(event)
