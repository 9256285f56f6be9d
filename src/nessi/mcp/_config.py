"""The `mcpServers` file that desktop apps share, and VS Code's `mcp.json`.

A setting that restricts a server is either obeyed or refused with an error. It is never ignored.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo

from ._files import read_env, read_json
from ._server import Server, ServerOptions
from ._transports import http, stdio
from ._variables import Variables

# Other programs' settings that are safe to ignore. Any other unknown setting is an error.
_IGNORED = {"alwaysAllow", "autoApprove", "trust", "timeout", "name", "description", "gallery", "version"}
_IGNORED |= {"dev", "sandbox"}  # the latter counts only with `sandboxEnabled`
_NO_RESTRICTION = [("sandboxEnabled", False), ("disabledTools", []), ("tools", ["*"])]


@dataclass
class _File:
    entries: dict[str, Any]
    variables: Variables
    is_vs_code: bool


def _expanded(value: object, info: ValidationInfo) -> object:
    file = info.context
    assert isinstance(file, _File)
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, bool) and info.field_name == "env" else value
    if file.is_vs_code and info.field_name == "env":
        # As in VS Code, a value that is just `${env:NAME}` is empty if that variable is unset.
        value = re.sub(r"\A\$\{(env:\w+)\}\Z", r"${\1:-}", value)
    text = file.variables.expand(value)
    is_path = file.is_vs_code and info.field_name in ("command", "args", "cwd", "env_file")
    return os.path.expanduser(text) if is_path and re.match(r"~($|[/\\])", text) else text


_Text = Annotated[str, BeforeValidator(_expanded)]


class _Entry(BaseModel, extra="forbid"):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "local"] | None = Field(
        None, validation_alias=AliasChoices("type", "transport", "transportType")
    )
    disabled: bool = False
    command: _Text = ""
    args: list[_Text] = []
    env: dict[str, _Text | None] = {}
    env_file: _Text = Field("", validation_alias="envFile")
    cwd: _Text = ""
    url: _Text = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, _Text] = {}


@asynccontextmanager
async def from_config(
    path: str | os.PathLike[str], **options: Unpack[ServerOptions]
) -> AsyncIterator[list[Server]]:
    """Open all servers of an `mcpServers` file or of VS Code's `mcp.json`, for the length of an `async with`.

    Each server's name in the file is its `prefix`, and the other `ServerOptions` apply to all of them.
    An invalid file raises `ValueError` before any server starts.
    """
    if "prefix" in options:
        raise TypeError("from_config() takes each server's prefix from its name in the file.")
    try:
        file = _read(Path(path))
        servers = [server for name in file.entries if (server := _server(name, file, options))]
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    async with AsyncExitStack() as stack:
        for outcome in await asyncio.gather(*map(stack.enter_async_context, servers), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        yield servers


def _read(path: Path) -> _File:
    document = read_json(path)
    match document:
        case {"mcp": {"servers": _} as section} if "mcpServers" not in document:  # VS Code's settings.json
            document = section
    keys = [key for key in ("mcpServers", "servers") if isinstance(document, dict) and key in document]
    if len(keys) != 1 or not isinstance(document[keys[0]], dict):
        raise ValueError(
            'expected one object "mcpServers" or "servers", as in {"mcpServers": {"name": {"command": "..."}}}.'
        )
    return _File(document[keys[0]], Variables(path, document.get("inputs")), is_vs_code=keys == ["servers"])


def _server(name: str, file: _File, options: ServerOptions) -> Server | None:
    fields = file.entries[name]
    if not name or not isinstance(fields, dict):
        raise ValueError(f'the server {name!r} must have a name, and be an object with "command" or "url".')
    if fields.get("disabled") is True:  # its variables need not be set
        return None
    settings = {
        key: value
        for key, value in fields.items()
        if key not in _IGNORED and value is not None and (key, value) not in _NO_RESTRICTION
    }
    try:
        entry = _Entry.model_validate(settings, context=file)
        return None if entry.disabled else _from_entry(entry, file, options | {"prefix": name})
    except ValidationError as error:
        # Without pydantic's own text, which quotes values that may be keys.
        first = error.errors()[0]
        problem = "nessi has no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"server {name!r}, {place!r}: {problem.removeprefix('Value error, ')}.") from None
    except ValueError as error:
        raise ValueError(f"server {name!r}: {error}") from None


def _from_entry(entry: _Entry, file: _File, options: ServerOptions) -> Server:
    if bool(entry.command) == bool(entry.url):
        raise ValueError('it needs either "command" or "url".')
    if entry.url:
        return http(entry.url, headers=entry.headers, **options)
    cwd = file.variables.workspace / entry.cwd if file.is_vs_code else entry.cwd or None
    return stdio(entry.command, *entry.args, env=_environment(entry, file), cwd=cwd, **options)


def _environment(entry: _Entry, file: _File) -> dict[str, str]:
    loaded = read_env(file.variables.workspace / entry.env_file) if entry.env_file else {}
    env = {name: value for name, value in (loaded | entry.env).items() if value is not None}
    if file.is_vs_code and entry.env.get("PATH"):  # the editor adds to it
        inherited = loaded.get("PATH") or os.environ.get("PATH")
        env["PATH"] = os.pathsep.join(filter(None, [inherited, env["PATH"]]))
    return env
