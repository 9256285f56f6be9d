"""One request's view of a conversation: it reads it, and starts, finds and stops its loop in whichever worker."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import asdict
from starlette.exceptions import HTTPException

from nessi import (
    Agent,
    Loop,
    MemoryStore,
    Message,
    SessionBusy,
    Snapshot,
    Steer,
    Tool,
    ToolActionRequest,
    UserMessage,
    settled,
)

from . import _history
from ._caller import Action, Caller
from ._guard import bad_request, check_id
from ._history import History
from ._hub import SHUTTING_DOWN
from ._live import Followed, Live, Running
from ._tools import described, find_tool

_QUEUED_STEERING = 32
_WITHHELD = "[withheld]"

logger = logging.getLogger("nessi.web")


class Refused(HTTPException):
    """The loop did not take its input or options."""


class Conversation:
    """The caller's own, unless an approver's request names its `owner`. Without an `id`, the path has it.

    Hold `lock` around whatever changes it, so that two requests take turns.
    """

    def __init__(self, caller: Caller, id: str | None = None, owner: str | None = None) -> None:
        id = caller.request.path_params["id"] if id is None else id
        check_id(id, "A conversation's")
        self.caller, self.owner, self.hub = caller, owner or caller.user, caller.service.hub
        self.key = caller.service.key(self.owner, id)
        self.store = caller.service.database.session(self.key)
        self.front_end_tools: Sequence[Tool[..., Any]] = ()
        self._agent: Agent | None = None
        self._run_options: dict[str, Any] | None = None

    @property
    def lock(self) -> asyncio.Lock:
        return self.hub.lock(self.key)

    # What the application says

    async def agent(self) -> Agent:
        if not self._agent:
            agent = self.caller.service.agent
            if not isinstance(agent, Agent):
                agent = await settled(agent(self.caller.request_for(self.owner), self.owner))
            if not isinstance(agent, Agent):
                raise TypeError(f"The agent function must return an Agent, not {type(agent).__name__}.")
            with bad_request("The front-end tools cannot be used. ", TypeError, RecursionError):
                self._agent = agent.with_tools(self.front_end_tools) if self.front_end_tools else agent
        return self._agent

    async def _options(self) -> dict[str, Any]:
        if self._run_options is None:
            request, getters = self.caller.request_for(self.owner), self.caller.service.run_options
            self._run_options = {
                name: await settled(get(request, self.owner)) for name, get in getters.items() if get
            }
        return self._run_options

    async def as_stored(self, input: UserMessage) -> Message:
        """What middleware makes of a message, as a loop on another store shows before it would ask the model."""
        if not await self.has_input_middleware():
            return input
        agent, store, options = await self.agent(), MemoryStore(), await self._options()
        loop: Loop = agent.run(input, store=store, steering=lambda _: loop.pause(), **options)
        async for _ in loop:
            pass
        return next(iter(await store.messages()), input)

    async def has_input_middleware(self) -> bool:
        agent = await self.agent()
        return any(each.hooks.input for each in (agent, *agent.members.values()))

    async def tool_of(self, request: ToolActionRequest) -> Tool[..., Any] | None:
        return find_tool(await self.agent(), request.agent_id, request.name)

    async def may_answer(self, request: ToolActionRequest) -> bool:
        """If the application's function fails, this one request is refused and the others are still served."""
        caller, rule = self.caller, self.caller.service.may_answer
        if request.approver is None:
            return caller.user == self.owner
        action = Action(**asdict(request), owner=self.owner)
        try:
            return bool(rule and await settled(rule(caller.request, caller.user, action)))
        except HTTPException:
            return False
        except Exception:
            logger.exception("may_answer failed, which counts as a refusal.")
            return False

    # Reading

    async def latest(self) -> History:
        return await _history.read(self.store, 1)

    async def existing(self) -> History:
        """Like `latest`, but 404 if there is no such conversation."""
        if (latest := await self.latest()).stored.length:
            return latest
        if not await self.local():
            raise HTTPException(404, "You have no conversation with this id.")
        return await self.latest()

    async def shown(self, history: History, *, running: bool) -> dict[str, object]:
        pending, steering = history.stored.pending, [each.text for each in history.stored.steering]
        if steering and await self.has_input_middleware():
            steering = [_WITHHELD] * len(steering)  # the middleware has not seen it yet
        return _history.as_json(history, steering) | {
            "running": running,
            "answerable": [each.call_id for each in pending if await self.may_answer(each)],
            "tools": {
                each.call_id: described(tool) for each in pending if (tool := await self.tool_of(each))
            },
        }

    async def local(self) -> Running | None:
        """The running loop, if this worker has it."""
        if (live := self.hub.running.get(self.key)) and not live.started.done():
            await asyncio.wait([live.started])
        return live if live and not live.task.done() else None

    async def live(self) -> Live | None:
        """The running loop, here or in another worker."""
        if live := await self.local():
            return live
        if self.hub.closing or not await self.store.is_claimed():
            return None
        followed = Followed(self.store, self.hub.pacer)
        self.caller.followed.append(followed)
        self.hub.followed.add(followed)
        await asyncio.shield(followed.started)
        return followed if followed.loop_id else None

    # Controlling its loop

    async def prepare(self) -> Agent:
        """Do all that could refuse a loop, short of starting it."""
        if (previous := self.hub.running.get(self.key)) and await previous.goes_on():
            raise SessionBusy
        agent = await self.agent()
        await self._options()
        self.hub.require_room(self.owner)
        return agent

    async def start(
        self,
        input: UserMessage | None,
        loop_id: str | None,
        check: Callable[[], Awaitable[None]] | None = None,
        **options: Any,
    ) -> Running:
        agent = await self.prepare()
        run = partial(agent.run, store=self.store, on_request="wait", **await self._options(), **options)
        try:
            loop = run(input, loop_id=loop_id)
            live = Running(self.store, self.hub.pacer, agent, loop, lambda id: run(loop_id=id), check)
            self.hub.add(self.owner, self.key, live)
            await asyncio.shield(live.started)
        except ValueError as error:
            raise Refused(400, str(error)) from None
        if not live.loop_id:
            raise HTTPException(503, SHUTTING_DOWN)
        return live

    async def run_without_model(self, input: UserMessage | None, loop_id: str | None) -> Running:
        """Run a loop until it would ask the model. That is when it looks for steering."""
        live = await self.start(input, loop_id, steering=lambda _: self.hub.running[self.key].pause())
        await live.ended()
        return live

    async def resume(self, loop_id: str | None) -> Running:
        """Steering that an error has left over is sent again, under ids that make it count once."""
        loop = (await self.latest()).unfinished
        texts = [x for x in loop.undelivered if x != _WITHHELD] if loop and loop.loop_id == loop_id else []
        left = [
            Steer(text, hashlib.sha256(f"{loop_id} {texts[:n].count(text)} {text}".encode()).hexdigest())
            for n, text in enumerate(texts)
        ]
        return await self.start(None, loop_id, steering=(lambda _: left) if left else None)

    async def go_on(self, loop_id: str | None) -> Live:
        """The running loop, wherever it is, or else this one resumed."""
        if (local := await self.local()) and await local.goes_on():
            return local
        try:
            return await self.resume(loop_id)
        except SessionBusy:
            return await self.live() or await self.resume(loop_id)

    async def steer(self, text: str, id: str | None, stored: Snapshot, loop_id: str | None = None) -> None:
        if len(stored.steering) >= _QUEUED_STEERING:
            raise HTTPException(429, f"{_QUEUED_STEERING} steering messages are waiting already.")
        try:
            await self.store.steer(text, id, loop_id=loop_id)
        except RuntimeError:
            raise HTTPException(409, "This loop has ended. Send the text as a message.") from None

    async def abort(self, loop_id: str | None = None) -> None:
        if (live := self.hub.running.get(self.key)) and loop_id in (None, live.loop_id):
            live.abort()
            await live.ended()
        if not (live and live.end and live.end.reason == "aborted"):  # it runs elsewhere, or has paused
            await self.store.abort(loop_id=loop_id)
