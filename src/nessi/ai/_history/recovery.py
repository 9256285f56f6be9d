"""What to send next when a vendor refuses a history that repair found no fault with.

Only the vendor knows that a file is corrupt, a text is filtered or the whole is too long. Such a refusal
would come again with every later request, so the request is made again with less in it.

- New input is never touched, and nothing is left out for good unless that made a request pass.
- The refusal's words are only a hint. Where they do not help, parts of the history are sent alone, to see
  which the vendor refuses. Those that pass do not overlap, so together they cost one reading of it.
- If each part passes alone, the trouble is their sum, and only a summary helps: `needs_room`.
- What looks like an outage counts as a size limit only if, again and again, it spares the new input alone.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ..._base.json import to_json
from .._errors import ProviderError, is_refusal, may_hide_size_limit
from .._events import BlockStart, Issue, StreamEvent
from .._messages import AssistantMessage, Message, ToolResultMessage, Usage, UserMessage
from .._outlet import Outlet, Send
from .._request import Completion, Request, ToolSpec, VendorTool, estimate_tokens
from .._tools import asked_in_prompt
from .omissions import Omission, Omitted, blanked, files_of, length_of

_MOST_TRIES = 24
_MOST_PROBES = 40
_MOST_EMPTY_REPLIES = 3
_SHORTEST_TEXT = 2000
_SMALLEST_WINDOW = 500
_SMALLEST_BODY_LIMIT = 64_000
_MOST_DOUBTS = 2

EMPTY_REPLY = Issue("provider_error", "The model's reply was empty.", retryable=True, reason="empty_reply")
_GO_ON = UserMessage("Continue.")
_NO_TOOL = ToolSpec("nothing", "Does nothing.", {"type": "object", "properties": {}})

# These are loose on purpose: a wrong guess costs a few refused requests. They are compiled on first use.
# Anthropic: "Could not process image", "The PDF specified was not valid"; Groq: "Too many images provided"
# Gemini, with the status 403: "You do not have permission to access the File ... or it may not exist"
# Gemini: "Request payload size exceeds the limit: 20971520 bytes"
_ABOUT_FILES = r"(?i)\b(image|pdf|file|document|media|audio|video|url)s?\b|image_url|payload size"
_ABOUT_AMOUNT = "(?i)too m(any|uch)|at most|payload size|more than|number of"
# Anthropic: "Invalid `signature` in `thinking` block"; Gemini: "Corrupted thought signature"
# OpenAI: "The encrypted content for item rs_... could not be verified"
# OpenAI, with the status 404: "Item with id 'ws_...' not found", "Container with id 'cntr_...' not found"
_ABOUT_ITEMS = "(?i)(item|container) with id|container (is|has) expired"
_ABOUT_SIGNATURES = (
    "(?i)signature|encrypted.(content|index)|(server|mcp)_tool_use|srvtoolu_|_tool_result|compaction"
    "|required 'reasoning'"
)
# Anthropic: 'tool_choice: type "tool" and "any" are not supported for this model'
_ABOUT_CHOICE = "(?i)tool.?choice|function.?calling.?(config|mode)"
# OpenAI: "Invalid 'tools': array too long"; vLLM: "... you requested 99000 tokens (99 in the messages, ...
# in the completion)"; Anthropic: "input length and `max_tokens` exceed context limit"
_ABOUT_PARAMETERS = r"(?i)(string|array).(too.long|above)|max_\w*tokens|completion|output"


class Recovery:
    """For a request without a loop: it leaves out only the files or signatures that a refusal names."""

    def __init__(self, send: Send) -> None:
        self.omissions: list[Omission] = []
        self._send = send
        self._tries = 0

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        """Send the request, and smaller ones while it is refused. Each further try is a `retry` event."""
        self._request, self._outlet, self.omissions = request, outlet, []
        while True:
            outcome: Completion | ProviderError
            try:
                outcome = await self._send(request, outlet)
            except ProviderError as error:
                outcome = error
            issue = outcome.issue if isinstance(outcome, ProviderError) else self._fault_of(outcome)
            if not (issue and (lighter := await self._next_request(issue))):
                break
            self._tries, request = self._tries + 1, lighter
            await outlet.retry(issue)
        if isinstance(outcome, ProviderError):
            raise outcome
        if issue is EMPTY_REPLY:
            raise ProviderError(EMPTY_REPLY)
        return outcome

    def _fault_of(self, completion: Completion) -> Issue | None:
        """What is wrong with a reply that did not fail."""
        return None

    async def _next_request(self, issue: Issue) -> Request | None:
        """What to send after this failure, or None to give up."""
        if self._tries >= _MOST_TRIES or not (is_refusal(issue) or self._omission_of_expired(issue)):
            return None
        if self._request.tool_choice and re.search(_ABOUT_CHOICE, issue.message):
            self._request = asked_in_prompt(self._request)
            return self._request
        omission = await self._next_omission(issue)
        if omission is None:
            return None
        if omission.messages:
            lighter = list(self._request.messages)
            for index in omission.messages:
                lighter[index] = omission.applied_to(lighter[index])
            self._request = replace(self._request, messages=lighter)
            self.omissions = [each for each in self.omissions if not _covers(omission, each)] + [omission]
        return self._request

    async def _next_omission(self, issue: Issue) -> Omission | None:
        return self._omission_named_by(issue, may_guess=True)

    def _omission_named_by(self, issue: Issue, *, may_guess: bool) -> Omission | None:
        """What the refusal's wording points to. With `may_guess`, also the older half of the files."""
        words = (
            issue.message.removeprefix(f"{self._outlet.origin}: ") if issue.reason == "bad_request" else ""
        )
        if lost := self._omission_of_expired(issue):
            return lost
        messages, old = self._request.messages, self._old_indexes()
        if re.search(_ABOUT_SIGNATURES, words) and (signed := self._omission_of("thinking", old)):
            return signed
        if issue.reason == "unsupported_file":  # some models read images but no documents
            return self._omission_of("documents", old) or self._omission_of("files", old)
        holders = [index for index in old if files_of(messages[index])]
        if issue.status == 413:
            weight = _weight_of_files([messages[index] for index in holders])
            if weight < max(map(length_of, messages)) // 4 > _SHORTEST_TEXT:
                return None
        elif not (
            re.search(_ABOUT_FILES, words)
            and (may_guess or len(holders) == 1 or re.search(_ABOUT_AMOUNT, words))
        ):
            return None
        return self._omission_of("files", holders[: (len(holders) + 1) // 2])

    def _omission_of_expired(self, issue: Issue) -> Omission | None:
        """For a history that names an item or a URL which the vendor no longer has."""
        if issue.status not in (400, 403, 404):
            return None
        if re.search(_ABOUT_ITEMS, issue.message):
            return self._omission_of("thinking", self._old_indexes())
        if issue.status != 400 and re.search(_ABOUT_FILES, issue.message):
            messages = self._request.messages
            linked = [
                index for index in self._old_indexes() if any(file.url for file in files_of(messages[index]))
            ]
            return self._omission_of("files", linked[: (len(linked) + 1) // 2])
        return None

    def _old_indexes(self) -> list[int]:
        """The messages that may be changed: all but the new input."""
        messages = self._request.messages
        new_from = self._request.new_from
        return [index for index, each in enumerate(messages) if index < new_from or each.role != "user"]

    def _omission_of(self, what: Omitted, indexes: Sequence[int], chars: int = 0) -> Omission | None:
        """An omission for those of these messages that it would change, or None if it changes none."""
        omission, messages = Omission(what, (), chars), self._request.messages
        changed = [index for index in indexes if omission.applied_to(messages[index]) != messages[index]]
        return replace(omission, messages=changed) if changed else None


class Search(Recovery):
    """For a loop: it tries whatever it takes to get one answer, also over several turns."""

    def __init__(self, send: Send, *, may_shorten: bool) -> None:
        super().__init__(send)
        self.rounds = 0
        """The turns that it has been used for."""
        self.needs_room = False
        """The last refusal can be mended only by a shorter history."""
        self._may_shorten = may_shorten
        self._probes = self._empty_replies = self._doubts = 0
        self._input_passes = False

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        self.rounds, self.needs_room = self.rounds + 1, False
        self._culprits: list[int] = []
        self._unsearched: list[list[int]] | None = None
        self._before_guess: tuple[Request, list[Omission]] | None = None
        try:
            return await super().send(request, outlet)
        except ProviderError as error:
            if error.reason != "tool_use_failed":
                raise
            failure = error.issue
        # The vendor checks calls itself, and has failed the request for one. The model can try again.
        await outlet.retry(failure)
        named = re.search(r"(?:for tool |call tool ')([\w.-]+)", failure.message)
        issue = Issue(
            "malformed_tool_call", failure.message, reason="invalid_arguments", name=named and named[1]
        )
        outlet.report(issue)
        return Completion(AssistantMessage([], stop_reason="stop"), outlet.usage or Usage(), "stop", [issue])

    def lasting_omissions(self, *, passed: bool) -> list[Omission]:
        """The omissions to store. What was refused alone must not reach the summariser either."""
        if self.needs_room:
            return [Omission("content", self._culprits)] if self._culprits else []
        return self.omissions if passed else []

    def _fault_of(self, completion: Completion) -> Issue | None:
        return declined(completion) or (EMPTY_REPLY if is_empty(completion) else None)

    async def _next_request(self, issue: Issue) -> Request | None:
        if issue is EMPTY_REPLY:
            self._empty_replies += 1
            if self._empty_replies >= _MOST_EMPTY_REPLIES:
                return None
            nudge = [UserMessage("Your reply was empty. Please answer.")] * (self._empty_replies > 1)
            return replace(self._request, messages=[*self._request.messages, *nudge])
        with suppress(ProviderError):  # an outage says nothing about the history
            if self._may_be_too_large(issue):
                if not await self._is_history_at_fault(afresh=True):
                    return None
                self._doubts += 1
                if self._doubts <= _MOST_DOUBTS:
                    return self._request
                issue = replace(issue, status=413, reason="too_large", context_overflow=True)
            return await super()._next_request(issue)
        return None

    def _may_be_too_large(self, issue: Issue) -> bool:
        if (
            not (self._may_shorten and may_hide_size_limit(issue))
            or is_refusal(issue)
            or self._outlet.has_output
        ):
            return False
        if self._omission_of_expired(issue):
            return False
        old = [self._request.messages[index] for index in self._old_indexes()]
        size = sum(map(length_of, old)) + _weight_of_files(old)
        return self._doubts > _MOST_DOUBTS or size >= _SMALLEST_BODY_LIMIT

    async def _next_omission(self, issue: Issue) -> Omission | None:
        if not (old := self._old_indexes()):
            return None
        if named := self._omission_named_by(issue, may_guess=False):
            return named
        if issue.context_overflow:
            return await self._make_room(old, issue) if self._may_shorten else None
        return await self._remove_culprits(old, issue)

    async def _make_room(self, old: list[int], issue: Issue) -> Omission | None:
        """For a history that is too long: cut what is largest, or else set `needs_room`."""
        messages, unanswered = self._request.messages, self._never_accepted(old)
        texts = [index for index in old if messages[index].role == "tool_result" or index in unanswered]
        total = sum(map(length_of, messages))
        if shorter := self._shorter(texts, total):
            return shorter
        for index in unanswered:  # only the vendor knows how many tokens a file has
            if _weight_of_files([messages[index]]) > total // 4 and not await self._passes([index]):
                return self._omission_of("files", [index]) if await self._is_history_at_fault() else None
        # A summary is for good, so it is not made where the input, the prompt or a parameter does not fit.
        fixed = estimate_tokens(self._new_input(), self._request)
        in_doubt = fixed >= max(estimate_tokens(messages, self._request) // 2, _SMALLEST_WINDOW)
        in_doubt = in_doubt or self.rounds > 1 or bool(re.search(_ABOUT_PARAMETERS, issue.message))
        self.needs_room = not in_doubt or await self._is_history_at_fault()
        return None

    def _shorter(self, indexes: list[int], total: int) -> Omission | None:
        """Cuts the longest texts, if that frees a quarter of `total`: less would be used up again soon."""
        messages = self._request.messages
        lengths = {each: length_of(messages[each]) for each in indexes if messages[each].role != "assistant"}
        limit = max(lengths.values(), default=0)
        while limit > _SHORTEST_TEXT:
            limit = max(limit // 4, _SHORTEST_TEXT)
            if sum(max(length - limit, 0) for length in lengths.values()) >= total // 4:
                return self._omission_of("middle", list(lengths), limit)
        return None

    async def _remove_culprits(self, old: list[int], issue: Issue) -> Omission | None:
        """For a refusal that names no cause: find the messages that are refused alone, and cut those."""
        messages, is_filtered = self._request.messages, issue.reason in ("content_filter", "refusal")
        if self._unsearched is None:
            newest = self._never_accepted(old)
            self._unsearched = [part for part in (newest, old[: len(old) - len(newest)]) if part]
            unanswered = [index for index in newest if messages[index].role != "tool_result"]
            inputs = [index for index in unanswered if messages[index].role == "user"]
            if len(inputs) == 1 and (is_filtered or files_of(messages[inputs[0]])):
                self._culprits = unanswered  # what an earlier loop failed on needs no search
                self._before_guess = self._request, self.omissions
        while not (omission := self._next_cut_of_culprits(is_filtered)):
            # A refusal that comes after some output cannot be told from the start of a reply.
            if self._outlet.has_output or not await self._is_history_at_fault():
                return None
            if self._before_guess:  # it has not helped, so those messages may be harmless
                self._request, self.omissions = self._before_guess
                self._before_guess, self._culprits = None, []
            if not self._unsearched:
                break
            found = await self._refused_alone(self._unsearched.pop(0))
            if found and not await self._is_history_at_fault(afresh=True):
                return None
            self._culprits += found
            if not (self._unsearched or self._culprits):
                return Omission("content", ())  # once more as it is, since the refusal may have been chance
        else:
            return omission
        # What a filter lets through without the new input is not to blame.
        if self._may_shorten and not (is_filtered and await self._passes(old)):
            self.needs_room = await self._is_history_at_fault(afresh=True)
        return None

    def _next_cut_of_culprits(self, is_filtered: bool) -> Omission | None:
        """The mildest cut that is left: files, thinking, the middle of texts, and then everything."""
        culprits, messages = self._culprits, self._request.messages
        omission = self._omission_of("files", culprits) or self._omission_of("thinking", culprits)
        if not omission and self._may_shorten and not is_filtered:
            omission = self._shorter(culprits, sum(length_of(messages[index]) for index in culprits))
        return omission or self._omission_of("content", culprits)

    async def _refused_alone(self, part: list[int]) -> list[int]:
        """The messages that the vendor refuses by themselves, found by halving."""
        if self._probes >= _MOST_PROBES or await self._passes(part):
            return []
        if len(part) == 1:
            return part
        newer = await self._refused_alone(part[len(part) // 2 :])
        return await self._refused_alone(part[: len(part) // 2]) + newer

    async def _is_history_at_fault(self, *, afresh: bool = False) -> bool:
        """Whether the new input passes alone. Ask afresh before a verdict: the vendor may now refuse everything."""
        if afresh or not self._input_passes:
            self._input_passes = await self._probe(self._new_input() or [_GO_ON])
        return self._input_passes

    async def _passes(self, part: list[int]) -> bool:
        """Sends these messages alone, but for blanks that keep calls and results together."""
        messages, start, end = self._request.messages, part[0], part[-1] + 1
        while start and isinstance(messages[start], ToolResultMessage):
            start -= 1
        while end < len(messages) and isinstance(messages[end], ToolResultMessage):
            end += 1
        before, after = map(blanked, messages[start : part[0]]), map(blanked, messages[part[-1] + 1 : end])
        return await self._probe([_GO_ON, *before, *messages[part[0] : part[-1] + 1], *after, _GO_ON])

    async def _probe(self, messages: list[Message]) -> bool:
        """Whether the vendor starts to answer. Nothing of that answer is used, and the request pays for it."""
        self._probes += 1
        trial = Outlet(_hang_up, memo={}, purse=self._outlet.purse)
        request = self._request.replace(messages=messages, new_messages=1)
        if _has_remote_tools(request):
            request = request.replace(tools=request.tools or [_NO_TOOL], tool_choice="none")
        try:
            return not declined(await self._send(request, trial))
        except _Answering:
            return True
        except ProviderError as error:
            if is_refusal(error.issue):
                return False
            raise
        finally:
            trial.close(None)
            self._outlet.add_usage(trial.usage)

    def _new_input(self) -> list[Message]:
        return list(self._request.messages[self._request.new_from :])

    def _never_accepted(self, old: list[int]) -> list[int]:
        """The messages after the last reply that went well."""
        for index in reversed(old):
            message = self._request.messages[index]
            if isinstance(message, AssistantMessage) and message.stop_reason != "error":
                return [each for each in old if each > index]
        return old


class _Answering(BaseException):
    """Ends a probe. No wrapper takes it for a failure."""


def _hang_up(events: list[StreamEvent]) -> None:
    if any(isinstance(event, BlockStart) for event in events):
        raise _Answering


def _has_remote_tools(request: Request) -> bool:
    """The vendor calls an MCP server by itself, and hanging up would not undo that."""
    definitions = [tool.definition for tool in request.tools if isinstance(tool, VendorTool)]
    return '"mcp' in to_json([definitions, dict(request.extra_body or {})])


def _weight_of_files(messages: Sequence[Message]) -> int:
    return sum(len(file.data) for message in messages for file in files_of(message))


def declined(completion: Completion) -> Issue | None:
    """The issue for a reply in which the model refused to answer."""
    if completion.finish_reason != "error":
        return None
    text = f"The model declined to answer: {completion.refusal or 'no reason given'}"
    return Issue("provider_error", text, reason="refusal")


def is_empty(completion: Completion) -> bool:
    """Whether the reply ended in the ordinary way, with nothing but thinking or blank space."""
    message = completion.message
    return completion.finish_reason == "stop" and not (
        message.paused or completion.issues or message.text.strip() or message.files
    )


def _covers(later: Omission, earlier: Omission) -> bool:
    return later.what in ("content", earlier.what) and set(earlier.messages) <= set(later.messages)
