"""The conversation as one loop's model sees it: summarised, with results shortened. The store keeps it all."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..ai import AssistantMessage, Message, Options, ToolResultMessage, UserMessage, estimate_tokens
from ..ai._for_loops import Omission, shortened
from ..records import Compacted, LeftOut
from .conversation import Conversation

SUMMARY_HEADING = "Summary of the conversation so far:\n\n"


class View:
    def __init__(
        self, conversation: Conversation, loop_id: str, model: str, max_result_chars: int | None
    ) -> None:
        self._conversation = conversation
        self._loop_id = loop_id
        self._model = model
        self._max_result_chars = max_result_chars
        self._summary: Compacted | None = None
        self._left_out = 0
        self._history: list[Message] = []
        self.offset = 0
        """Add it to an index in `messages()` to get the index in the conversation."""

    def messages(self) -> list[Message]:
        conversation = self._conversation
        summary = conversation.summaries[-1] if conversation.summaries else None
        has_changed = summary is not self._summary or len(conversation.left_out) != self._left_out
        if has_changed:
            self._summary, self._left_out = summary, len(conversation.left_out)
            self._history = [UserMessage(f"{SUMMARY_HEADING}{summary.summary}")] if summary else []
            self.offset = summary.end - 1 if summary else 0
        new = conversation.messages[self.offset + len(self._history) :]
        if self._max_result_chars or conversation.has_reworded_results:
            new = [self._shorten(each) if type(each) is ToolResultMessage else each for each in new]
        if self._history:
            self._history += new
        else:
            self._history = new
        if has_changed and self._left_out:
            self._leave_out()
        return self._history.copy()

    def for_the_log(self, omissions: Sequence[Omission]) -> LeftOut:
        """With the indexes of `messages()` turned into the conversation's."""
        stored = [replace(each, messages=list(map(self._stored_index, each.messages))) for each in omissions]
        return LeftOut(self._model, stored)

    def _stored_index(self, position: int) -> int:
        return (
            -len(self._conversation.summaries) if self._summary and not position else position + self.offset
        )

    def _leave_out(self) -> None:
        history = self._history
        positions = {self._stored_index(position): position for position in range(len(history))}
        for left_out in self._conversation.left_out:
            for omission in left_out.omissions if left_out.model == self._model else ():
                for index in positions.keys() & omission.messages:
                    history[positions[index]] = omission.applied_to(history[positions[index]])

    @property
    def new_from(self) -> int:
        """Where the input starts that the model has not seen, in the last `messages()`.

        Input that an earlier loop left unanswered is not new, or it could fail every later loop too.
        """
        loop, index = self._conversation.latest, len(self._history)
        first = max(loop.messages_before - self.offset if loop else 0, 1 if self._summary else 0)
        while index > first and isinstance(self._history[index - 1], UserMessage):
            index -= 1
        return index

    def tokens(self, options: Options) -> int:
        """The size of the next request: the last one that the provider counted, plus an estimate for the rest."""
        messages = self.messages()
        for index in range(len(messages) - 1, max(self._conversation.measured_from - self.offset, 0) - 1, -1):
            message = messages[index]
            if isinstance(message, AssistantMessage) and message.usage and message.usage.input:
                return (message.usage.context or message.usage.input) + estimate_tokens(messages[index:])
        return estimate_tokens(messages, options)

    def _shorten(self, message: ToolResultMessage) -> Message:
        historical, limit = message.historical_result, self._max_result_chars
        if historical and historical.origin_loop_id != self._loop_id:
            message = replace(message, result=historical.value, historical_result=None, files=())
        short = message if limit is None else shortened(message, limit)
        return _with_approvers_note(short) if isinstance(short, ToolResultMessage) else short


def _with_approvers_note(message: ToolResultMessage) -> ToolResultMessage:
    told: dict[str, object] = {}
    if message.edited_args is not None:
        told["note"] = "The approver changed the arguments, and the call was made with these."
        told["args"] = message.edited_args
    if message.approval_reason:
        told.setdefault("note", "The approver allowed this call, and left a comment.")
        told["comment"] = message.approval_reason
    return replace(message, result={**told, "result": message.result}) if told else message
