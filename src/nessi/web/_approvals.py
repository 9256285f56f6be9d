"""An approver's routes. They show a request, and nothing else of its conversation."""

import asyncio
import base64
import hashlib
import logging
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nessi import ApprovalResponse, Event, IssueEvent, ToolActionRequest, ToolExecutionEnd, from_json, to_json

from . import _answers
from ._caller import Caller
from ._conversation import Conversation, Refused
from ._digest import innermost
from ._guard import ID, json_response, limit_of, read_body
from ._live import Live
from ._tools import described

_VERDICT_SECONDS = 5
_OWNER_CHARS = 1500  # so that the session's id is one that a database takes

logger = logging.getLogger("nessi.web")


class _Verdict(Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str | None = None
    args: dict[str, Any] | None = None


async def inbox(caller: Caller) -> Response:
    service, limit, listed = caller.service, limit_of(caller.request), list[object]()
    for waiting in await service.database.pending(service.prefix) if service.may_answer else ():
        name, _, id = waiting.session.removeprefix(service.prefix).partition("/")
        if (request := waiting.request).approver is None or not ID.fullmatch(id):
            continue
        conversation = Conversation(caller, id, owner := unquote(name))
        if not await conversation.may_answer(request):
            continue
        try:
            tool = (found := await conversation.tool_of(request)) and described(found)
        except Exception:
            logger.exception("The agent function failed, so a request is listed without its tool.")
            tool = None
        listed.append({"id": _id_of(owner, id, request), "owner": owner, "request": request, "tool": tool})
        if len(listed) == limit:
            break
    return json_response(listed)


async def approve(caller: Caller) -> Response:
    verdict, approval_id = await read_body(caller.request, _Verdict), caller.request.path_params["id"]
    owner, id = _place_of(approval_id)
    conversation = Conversation(caller, id, owner)
    async with conversation.lock:
        stored = (await conversation.latest()).stored
        request = next((each for each in stored.pending if _id_of(owner, id, each) == approval_id), None)
        if not request:
            raise HTTPException(409, "This request is no longer open.")
        response = ApprovalResponse(request.call_id, verdict.approved, verdict.reason, verdict.args)
        try:
            live, position = await _answers.answer(conversation, [response], stored)
        except (
            Refused
        ):  # it is stored, but only the owner's next run brings the front-end tool of an open call
            return Response(status_code=204)
    if verdict.approved and verdict.args is not None and not await conversation.tool_of(request):
        await _hear_whether_edit_is_valid(live, position or 0, request.call_id)
    return Response(status_code=204)


def _id_of(owner: str, conversation_id: str, request: ToolActionRequest) -> str:
    """It covers the arguments, so that an answer never fits a later request that has the same call id."""
    shown = to_json([request.loop_id, request.call_id, request.name, request.args, request.message])
    parts = to_json([owner, conversation_id, hashlib.sha256(shown.encode()).hexdigest()[:32]])
    return base64.urlsafe_b64encode(parts.encode()).decode().rstrip("=")


def _place_of(id: str) -> tuple[str, str]:
    """The owner, and the conversation's id."""
    with suppress(ValueError):
        owner, conversation_id, _ = from_json(base64.urlsafe_b64decode(f"{id}=="), tuple[str, str, str])
        if 0 < len(quote(owner, safe="")) <= _OWNER_CHARS:
            return owner, conversation_id
    raise HTTPException(404, "There is no request with this id.")


async def _hear_whether_edit_is_valid(live: Live, position: int, call_id: str) -> None:
    """Only the loop knows this tool's validators. If it refuses the edit later, the request still opens again."""

    def events() -> list[Event]:
        return [innermost(event) for event in live.feed.digest(position)]

    with suppress(TimeoutError):
        async with asyncio.timeout(_VERDICT_SECONDS):
            await live.feed.until(
                lambda: any(type(x) is ToolExecutionEnd and x.call_id == call_id for x in events())
            )
    for issue in (event.issue for event in events() if type(event) is IssueEvent):
        if issue.reason == "invalid_edit" and issue.call_id == call_id:
            raise HTTPException(400, issue.message)
