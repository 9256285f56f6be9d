"""What the chat client sends. Keys that are not named here are ignored."""

from typing import Any, Literal

from msgspec import Struct


class Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UIPart(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    provider_executed: bool | None = None
    preliminary: bool | None = None
    output: Any = None
    error_text: str | None = None
    approval: Approval | None = None


class UIMessage(Struct):
    id: str
    role: str
    parts: list[UIPart]


class Chat(Struct, rename="camel"):
    """Further keys are the application's own, from the transport's `body`."""

    id: str
    messages: list[UIMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
