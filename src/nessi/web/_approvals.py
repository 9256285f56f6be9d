"""Requests that wait for an approver, who is shown the request and nothing else of the conversation."""

import asyncio
import base64
import hashlib
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request

from nessi import ApprovalResponse, IssueEvent, ToolActionRequest, from_json, to_json

from ._conversation import Conversation
from ._digest import innermost
from ._live import Live
from ._tools import find_tool

_VERDICT_SECONDS = 5
_OWNER_CHARS = 1500  # so that the session's id is one that a database takes


class Action(ToolActionRequest, frozen=True, kw_only=True):
    """What `may_answer` is asked about: a request, and the user whose conversation it is in."""

    owner: str


class Verdict(Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str | None = None
    args: dict[str, Any] | None = None


def action_of(request: ToolActionRequest, owner: str) -> Action:
    return Action(**asdict(request), owner=owner)


def without_credentials(request: Request) -> Request:
    """For the owner's `deps` and agent, so that the owner's loop cannot act as the approver."""
    headers = [each for each in request.scope["headers"] if each[0] == b"host"]
    scope = {key: value for key, value in request.scope.items() if key not in ("user", "auth")}

    async def receive() -> dict[str, object]:
        return {"type": "http.request", "body": b"{}"}

    return Request({**scope, "headers": headers, "query_string": b"", "session": {}, "state": {}}, receive)


def id_of(owner: str, conversation_id: str, request: ToolActionRequest) -> str:
    """It covers the arguments, so that an answer never fits a later request that has the same call id."""
    shown = to_json([request.loop_id, request.call_id, request.name, request.args, request.message])
    parts = to_json([owner, conversation_id, hashlib.sha256(shown.encode()).hexdigest()[:32]])
    return base64.urlsafe_b64encode(parts.encode()).decode().rstrip("=")


def place_of(id: str) -> tuple[str, str]:
    """The owner, and the conversation's id."""
    with suppress(ValueError):
        owner, conversation_id, _ = from_json(base64.urlsafe_b64decode(f"{id}=="), tuple[str, str, str])
        if 0 < len(quote(owner, safe="")) <= _OWNER_CHARS:
            return owner, conversation_id
    raise HTTPException(404, "There is no request with this id.")


async def answer(conversation: Conversation, id: str, verdict: Verdict) -> None:
    async with conversation.lock:
        stored = (await conversation.latest()).stored
        request = next((each for each in stored.pending if id_of(*place_of(id), each) == id), None)
        if not request:
            raise HTTPException(409, "This request is no longer open.")
        response = ApprovalResponse(request.call_id, verdict.approved, verdict.reason, verdict.args)
        try:
            live, position = await conversation.answer([response], stored)
        except HTTPException as refusal:
            if refusal.status_code != 400 or request in (await conversation.latest()).stored.pending:
                raise
            return  # it is stored, but only the owner's next run brings the front-end tool of an open call
    is_edit = verdict.approved and verdict.args is not None
    if is_edit and not find_tool(await conversation.agent(), request.agent_id, request.name):
        await _hear_whether_edit_is_valid(live, position or 0, request.call_id)


async def _hear_whether_edit_is_valid(live: Live, position: int, call_id: str) -> None:
    """Only the loop knows this tool. An edit that it refuses later still opens the request again."""
    try:
        async with asyncio.timeout(_VERDICT_SECONDS):
            while not live.feed.closed and not _has_ended_call(live, position, call_id):
                await live.feed.news(live.feed.length)
    except TimeoutError:
        pass
    for event in map(innermost, live.feed.digest(position)):
        if type(event) is IssueEvent and (event.issue.reason, event.issue.call_id) == (
            "invalid_edit",
            call_id,
        ):
            raise HTTPException(400, event.issue.message)


def _has_ended_call(live: Live, position: int, call_id: str) -> bool:
    events = map(innermost, live.feed.digest(position))
    return any(event.type == "tool_execution_end" and event.call_id == call_id for event in events)
