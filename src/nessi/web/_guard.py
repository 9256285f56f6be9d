"""What every request passes, and every response carries."""

import base64
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nessi import Answer, File, ToolResult, UserMessage, checked_answer, checked_input, from_json, to_json
from nessi.ai import Part

_ID_CHARS = 256
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)


def refuse_cross_site(request: Request, origins: Collection[str]) -> None:
    """A browser sends the user's cookies along with another site's request, and says so in these headers."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if origin in origins:
        return
    if site is not None:
        is_foreign = site not in ("same-origin", "none")
    else:
        is_foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    if is_foreign:
        raise HTTPException(
            403, "Requests from another origin are refused. The app lists its own in origins=."
        )


async def json_body(request: Request) -> bytes:
    """A form cannot send this type, and another site's script only after asking."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as application/json.")
    return await request.body()


async def read_body(request: Request, type: Any) -> Any:
    try:
        return from_json(await json_body(request), type)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def user_message(parts: Iterable[Part]) -> UserMessage:
    content = [_checked_file(part) if isinstance(part, File) else part for part in parts]
    try:
        return checked_input(content)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def checked_message_id(id: str) -> str:
    """It becomes the loop's, which every event repeats."""
    if not 0 < len(id) <= _ID_CHARS:
        raise HTTPException(400, f"A message's id is 1 to {_ID_CHARS} characters.")
    return id


def usable_answer(answer: Answer) -> Answer:
    if isinstance(answer, ToolResult):
        answer = replace(answer, files=[_checked_file(file) for file in answer.files])
    try:
        return checked_answer(answer)
    except ValueError as error:
        raise HTTPException(400, f"Cannot use this answer: {error}") from None


def _checked_file(file: File) -> File:
    """A broken file is refused here, before it is stored and sent with every later request."""
    if file.url:  # the vendor would fetch it, from its own network and perhaps with the server's credentials
        raise HTTPException(400, "A file comes as data. No URL is fetched.")
    try:
        return File.from_bytes(base64.b64decode(file.data, validate=True), file.media_type, file.filename)
    except ValueError as error:
        raise HTTPException(400, f"Cannot use this file: {error}") from None
