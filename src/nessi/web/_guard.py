"""The checks on what a request brings, and the headers that every response carries."""

import base64
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nessi import Answer, File, ToolResult, UserMessage, checked_answer, checked_input, from_json, to_json
from nessi.ai import Part

ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")
PAGE = 100
_LARGEST_PAGE = 1000
_MESSAGE_ID_CHARS = 256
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


@contextmanager
def bad_request(prefix: str = "", *also: type[Exception]) -> Iterator[None]:
    """Turn a `ValueError` into 400."""
    expected: tuple[type[Exception], ...] = (ValueError, *also)
    try:
        yield
    except expected as error:
        raise HTTPException(400, f"{prefix}{error}") from None


async def read_body[T](request: Request, type: type[T], *, optional: bool = False) -> T:
    """It must be declared as JSON. A form cannot do that, and another site's script only after asking."""
    if optional and not await request.body():
        return type()
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as application/json.")
    with bad_request():
        return from_json(await request.body(), type)


def limit_of(request: Request) -> int:
    limit = request.query_params.get("limit", str(PAGE))
    if not (re.fullmatch("[0-9]{1,4}", limit) and 0 < int(limit) <= _LARGEST_PAGE):
        raise HTTPException(400, f"limit is a whole number from 1 to {_LARGEST_PAGE}.")
    return int(limit)


def before_of(request: Request) -> int | None:
    if (before := request.query_params.get("before")) is not None and not re.fullmatch("[0-9]{1,15}", before):
        raise HTTPException(400, "before is the `earlier` of a page.")
    return None if before is None else int(before)


def check_id(id: str | None, whose: str) -> None:
    if id is not None and not ID.fullmatch(id):
        raise HTTPException(400, f"{whose} id is 1 to 128 letters, digits and _ . : -")


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def user_message(parts: Iterable[Part]) -> UserMessage:
    content = [_checked_file(part) if isinstance(part, File) else part for part in parts]
    with bad_request():
        return checked_input(content)


def checked_message_id(id: str) -> str:
    """It becomes the id of a loop, which every event repeats."""
    if not 0 < len(id) <= _MESSAGE_ID_CHARS:
        raise HTTPException(400, f"A message's id is 1 to {_MESSAGE_ID_CHARS} characters.")
    return id


def usable_answer(answer: Answer) -> Answer:
    if isinstance(answer, ToolResult):
        answer = replace(answer, files=[_checked_file(file) for file in answer.files])
    with bad_request("Cannot use this answer: "):
        return checked_answer(answer)


def _checked_file(file: File) -> File:
    """A broken file is refused here, before it is stored and sent with every later request."""
    if file.url:  # the vendor would fetch it, from its own network and perhaps with the server's credentials
        raise HTTPException(400, "A file comes as data. No URL is fetched.")
    with bad_request("Cannot use this file: "):
        return File.from_bytes(base64.b64decode(file.data, validate=True), file.media_type, file.filename)
