"""Who sends a request, and to which app."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request

from nessi import Agent, ToolActionRequest
from nessi.stores import Database

from ._hub import Hub
from ._live import Followed

type PerRequest[T] = Callable[[Request, str], T | Awaitable[T]]


class Action(ToolActionRequest, frozen=True, kw_only=True):
    """What `may_answer` is asked about: a `ToolActionRequest`, and whose conversation it is in."""

    owner: str
    """The user who owns the conversation, as the app's `user` function names them."""


@dataclass
class Service:
    """What all requests to one app share."""

    agent: Agent | PerRequest[Agent]
    database: Database
    prefix: str
    run_options: Mapping[str, PerRequest[object] | None]
    may_answer: Callable[[Request, str, Action], bool | Awaitable[bool]] | None
    hub: Hub

    def key(self, user: str, conversation_id: str) -> str:
        """The user is part of the session's id, so no conversation id leads to another user's."""
        return f"{self.prefix}{quote(user, safe='')}/{conversation_id}"


@dataclass
class Caller:
    """One request of a signed-in user."""

    service: Service
    request: Request
    user: str
    followed: list[Followed] = field(default_factory=list)
    """Loops of other workers, which are followed until the request ends."""

    def request_for(self, owner: str) -> Request:
        """What the owner's agent and `deps` get. It lacks an approver's credentials, so the loop cannot use them."""
        if owner == self.user:
            return self.request
        scope = {key: value for key, value in self.request.scope.items() if key not in ("user", "auth")}
        headers = [each for each in scope["headers"] if each[0] == b"host"]

        async def receive() -> dict[str, object]:
            return {"type": "http.request", "body": b"{}"}

        return Request(
            {**scope, "headers": headers, "query_string": b"", "session": {}, "state": {}}, receive
        )
