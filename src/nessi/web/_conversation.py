"""What a request can do to one user's conversation, whichever protocol it speaks and wherever the loop runs."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from nessi import (
    Agent,
    Answer,
    ApprovalResponse,
    File,
    Message,
    SessionBusy,
    Snapshot,
    Steer,
    Store,
    StoredLoop,
    Tool,
    ToolActionRequest,
    ToolResult,
    UserMessage,
)
from nessi.records import LoopStarted

from . import _history
from ._guard import usable_answer
from ._history import History
from ._hub import Hub
from ._live import Followed, Live, Running, call_of
from ._tools import described, find_tool, problems_with

_QUEUED_STEERING = 32
_WITHHELD = "[withheld]"
_NOT_OPEN = "No open call waits for this {}. It may have been answered already."


class _CallsAreOpen(Exception):
    pass


@dataclass
class Conversation:
    """Hold `lock` around whatever changes it, so that two requests take turns."""

    hub: Hub
    owner: str
    caller: str
    key: str
    store: Store
    get_agent: Callable[[], Awaitable[Agent]]
    get_options: Callable[[], Awaitable[dict[str, Any]]]
    is_approver: Callable[[ToolActionRequest], Awaitable[bool]]
    followed: list[Followed]
    """They end with the request."""
    more_tools: Sequence[Tool[..., Any]] = ()
    _agent: Agent | None = field(default=None, init=False)
    _options: dict[str, Any] | None = field(default=None, init=False)

    @property
    def lock(self) -> asyncio.Lock:
        return self.hub.lock(self.key)

    # Reading

    async def agent(self) -> Agent:
        if not self._agent:
            agent = await self.get_agent()
            try:
                self._agent = agent.with_tools(self.more_tools) if self.more_tools else agent
            except (TypeError, ValueError, RecursionError) as error:
                raise HTTPException(400, f"The front-end tools cannot be used. {error}") from None
        return self._agent

    async def latest(self) -> History:
        return await _history.read(self.store, 1)

    async def existing(self) -> History:
        latest = await self.latest()
        if not latest.stored.length:
            if not await self.local():
                raise HTTPException(404, "You have no conversation with this id.")
            return await self.latest()
        return latest

    async def local(self) -> Running | None:
        if (live := self.hub.running.get(self.key)) and not live.started.done():
            await asyncio.wait([live.started])
        return live if live and not live.task.done() else None

    def follow(self) -> Followed:
        live = Followed(self.store, self.hub.pacer)
        self.followed.append(live)
        self.hub.followed.add(live)
        return live

    async def live(self) -> Live | None:
        """The running loop, here or in another worker."""
        if live := await self.local():
            return live
        if self.hub.closing or not await self.store.is_claimed():
            return None
        followed = self.follow()
        await asyncio.shield(followed.started)
        return followed if followed.loop_id else None

    async def may_answer(self, request: ToolActionRequest) -> bool:
        return self.caller == self.owner if request.approver is None else await self.is_approver(request)

    async def tool_of(self, request: ToolActionRequest) -> dict[str, object] | None:
        tool = find_tool(await self.agent(), request.agent_id, request.name)
        return described(tool) if tool else None

    async def shown(self, history: History, *, running: bool) -> dict[str, object]:
        pending, steering = history.stored.pending, [each.text for each in history.stored.steering]
        if steering and await self._has_input_middleware():
            steering = [_WITHHELD] * len(steering)  # the middleware has not seen it yet
        return _history.as_json(history, steering) | {
            "running": running,
            "answerable": [each.call_id for each in pending if await self.may_answer(each)],
            "tools": {each.call_id: tool for each in pending if (tool := await self.tool_of(each))},
        }

    # Changing

    async def say(self, input: UserMessage, loop_id: str | None, *, interrupts: bool = False) -> Live:
        """Begin a loop. While an approver is awaited, the text waits as steering, so that it cancels nothing."""

        def belongs_to_latest(stored: Snapshot) -> bool:
            return loop_id in stored.steering_ids or (
                loop_id != stored.loop_id and any(request.approver is not None for request in stored.pending)
            )

        async def check() -> None:
            if belongs_to_latest((await self.latest()).stored):
                raise SessionBusy

        try:
            if loop_id is None:  # the loop can tell that no call is open, which saves a read
                with suppress(_CallsAreOpen):
                    return await self.start(input, None, if_pending="raise")
            return await self.start(input, loop_id, check)
        except SessionBusy:
            stored = (await self.latest()).stored
            is_new = loop_id != stored.loop_id
            if belongs_to_latest(stored) or (interrupts and is_new and _runs_for_approver(stored)):
                if any(isinstance(part, File) for part in input.content):
                    raise HTTPException(
                        409, "Files cannot be sent while a request waits for approval."
                    ) from None
                if loop_id not in stored.steering_ids:
                    await self.steer(input.text, loop_id, stored)
            elif loop_id is None or is_new:  # else it was sent twice
                if not interrupts:
                    raise
                await self.abort()
                return await self.start(input, loop_id, check)
            return await self.go_on(stored.loop_id)

    async def redo(
        self, replaces: str, input: UserMessage | None, loop_id: str | None, *, vets: bool = False
    ) -> Live:
        """Rewind to before a loop, and begin another: with new input, or with that loop's."""
        if (
            loop_id is not None and loop_id == (await self.latest()).stored.loop_id != replaces
        ):  # it was sent twice
            return await self.go_on(loop_id)
        history = await _history.read_until(self.store, lambda each: each.loop(replaces))
        if loop_id and any(type(x) is LoopStarted and x.loop_id == loop_id for x in await self.store.load(0)):
            raise HTTPException(409, "This loop's id has been used. Give the new loop another.")
        if not (loop := history.loop(replaces)):
            raise HTTPException(409, _history.GONE)
        first = input or next(iter(loop.messages), None)
        if not isinstance(first, UserMessage):
            raise HTTPException(409, "This loop has no message to send again.")
        await self._prepare()  # whatever would refuse the new loop does so before anything is lost
        if vets:
            await self.is_edit(loop, first)
        try:
            await self.store.rewind(replaces)
        except ValueError:
            raise HTTPException(409, _history.GONE) from None
        return await self.start(first, loop_id)

    async def is_edit(self, loop: StoredLoop, input: UserMessage) -> bool:
        """Whether a client's copy of a loop's message says something else than the stored one.

        Raises if middleware refuses it.
        """
        if _contents(input) == _contents(loop.messages[0]):
            return False
        if not await self._has_input_middleware():
            return True
        try:  # only a loop can tell what the middleware makes of it
            live = await self.start(
                input, loop.loop_id, steering=lambda _: self.hub.running[self.key].pause()
            )
        except SessionBusy:
            return False
        except HTTPException as refusal:
            if "other input" not in refusal.detail:
                raise
            return True
        await live.ended()
        if (end := live.end) and end.error and end.error != loop.error and not live.first_turn:
            raise HTTPException(400, end.error.message)  # the middleware has refused it
        return False

    async def _has_input_middleware(self) -> bool:
        agent = await self.agent()
        return any(each.hooks.input for each in (agent, *agent.members.values()))

    async def settle(self, answers: Sequence[Answer], stored: Snapshot) -> None:
        """Carry out answers that come with a new message, and do not ask the model."""
        await self.store_answers(answers, stored)
        live = await self.start(None, stored.loop_id, steering=lambda _: self.hub.running[self.key].pause())
        await live.ended()

    async def steer(self, text: str, id: str | None, stored: Snapshot, loop_id: str | None = None) -> None:
        if len(stored.steering) >= _QUEUED_STEERING:
            raise HTTPException(429, f"{_QUEUED_STEERING} steering messages are waiting already.")
        try:
            await self.store.steer(text, id, loop_id=loop_id)
        except RuntimeError:
            raise HTTPException(409, "This loop has ended. Send the text as a message.") from None

    async def answer(self, answers: Sequence[Answer], stored: Snapshot) -> tuple[Live, int | None]:
        """The loop that goes on with the answers, and the position in its feed at which it got them, if known."""
        before = self.hub.running.get(self.key)
        position = before.feed.length if before else 0
        await self.store_answers(answers, stored)
        live = await self.go_on(stored.loop_id)
        return live, position if live is before else None if isinstance(live, Followed) else 0

    async def store_answers(self, answers: Sequence[Answer], stored: Snapshot) -> None:
        """Every check comes first, so that a refusal stores nothing."""
        if len({answer.call_id for answer in answers}) < len(answers):
            raise HTTPException(400, "A call has more than one answer.")
        answers = [usable_answer(answer) for answer in answers]
        pending = {request.call_id: request for request in stored.pending}
        for answer in answers:
            await self._check(answer, pending.get(answer.call_id))
        if not await self.local():
            await self._prepare()
        signed = [replace(x, by=self.caller) if isinstance(x, ApprovalResponse) else x for x in answers]
        taken = [await self.store.push(answer) for answer in signed]
        if not all(taken):  # another worker was quicker
            if any(taken):
                await self.go_on(stored.loop_id)
            raise HTTPException(409, _NOT_OPEN.format(answers[taken.index(False)].type))

    async def _check(self, answer: Answer, request: ToolActionRequest | None) -> None:
        if not request or isinstance(answer, ToolResult) != (request.kind == "client_tool"):
            raise HTTPException(409, _NOT_OPEN.format(answer.type))
        if not await self.may_answer(request):
            raise HTTPException(403, "This request is not yours to answer.")
        if isinstance(answer, ApprovalResponse) and answer.approved and answer.args is not None:
            if request.kind != "approval":
                raise HTTPException(400, "A running tool's question has no arguments to edit.")
            tool = find_tool(await self.agent(), request.agent_id, request.name)
            problems = tool and problems_with(tool, answer.args)
            if problems := problems or await self.store.problems_with(answer):
                raise HTTPException(
                    400, f"The edited arguments are invalid, so the request stays open. {problems}"
                )

    async def go_on(self, loop_id: str | None) -> Live:
        """The running loop, wherever it is, or else this one resumed."""
        if (local := await self.local()) and await local.goes_on():
            return local
        try:
            return await self.resume(loop_id)
        except SessionBusy:
            return await self.live() or await self.resume(loop_id)

    async def resume(self, loop_id: str | None) -> Running:
        """Steering that an error has left over is sent again, under ids that make it count once."""
        loop = (await self.latest()).unfinished
        texts = [x for x in loop.undelivered if x != _WITHHELD] if loop and loop.loop_id == loop_id else []
        left = [
            Steer(text, hashlib.sha256(f"{loop_id} {texts[:n].count(text)} {text}".encode()).hexdigest())
            for n, text in enumerate(texts)
        ]
        return await self.start(None, loop_id, steering=(lambda _: left) if left else None)

    async def start(
        self,
        input: UserMessage | None,
        loop_id: str | None,
        check: Callable[[], Awaitable[None]] | None = None,
        **options: Any,
    ) -> Running:
        agent = await self._prepare()
        run = partial(agent.run, store=self.store, on_request="wait", **(self._options or {}), **options)
        try:
            live = Running(
                self.store,
                self.hub.pacer,
                agent,
                run(input, loop_id=loop_id),
                lambda id: run(loop_id=id),
                check,
            )
            self.hub.add(self.owner, self.key, live)
            await asyncio.shield(live.started)
        except ValueError as error:
            raise (_CallsAreOpen() if "if_pending" in options else HTTPException(400, str(error))) from None
        if not live.loop_id:
            raise HTTPException(503, "The server is shutting down.")
        return live

    async def _prepare(self) -> Agent:
        if (previous := self.hub.running.get(self.key)) and await previous.goes_on():
            raise SessionBusy
        agent = await self.agent()
        if self._options is None:
            self._options = await self.get_options()
        self.hub.require_room(self.owner)
        return agent

    async def abort(self, loop_id: str | None = None) -> None:
        if (live := self.hub.running.get(self.key)) and loop_id in (None, live.loop_id):
            live.abort()
            await live.ended()
        if not (live and live.end and live.end.reason == "aborted"):  # it runs elsewhere, or has paused
            await self.store.abort(loop_id=loop_id)


def _runs_for_approver(stored: Snapshot) -> bool:
    """Whether a call that an approver has answered has no result yet."""
    calls = {call.call_id for call in stored.calls}
    answered = (each.request.call_id for each in stored.approvals if each.request.approver is not None)
    return any(id in calls or call_of(id) in calls for id in answered)


def _contents(message: Message) -> object:
    if not isinstance(message, UserMessage):
        return None
    return message.text, [part.data for part in message.content if isinstance(part, File)]
