import json
import re
import sqlite3
from contextlib import closing

import pytest

import nessi
from nessi.stores import SQLite
from nessi.testing import Scripted


@pytest.fixture
async def stored(cli):
    @nessi.tool(needs_approval=True)
    def save() -> None: ...

    def echo(text: str) -> str:
        return text

    call = nessi.AssistantMessage([Scripted.call("echo", text="x" * 300)], usage=nessi.Usage(10, 2))
    answer = nessi.AssistantMessage([nessi.Text("Done\x1b[2J\nuser: [red]")], usage=nessi.Usage(20, 3))
    agent = nessi.Agent(Scripted(call, answer, Scripted.call("save")), tools=[echo, save])
    async with SQLite(cli.folder / "s.db") as database:
        await database.session("a").import_messages([nessi.UserMessage("Imported")])
        await agent.run("First", store=database.session("a"))
        await agent.run("Second", store=database.session("b"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_conversations_are_shown_with_tokens_and_timing(cli, stored):
    before = files(cli.folder)
    result = await cli("log", "s.db")
    assert re.fullmatch(
        r"== a \(.*\)\nuser: Imported\nuser: First\n-> echo\(text=\"x+\.\.\.\n<- echo: x+\.\.\.\n"
        r"assistant: Done\\u001b\[2J\n  user: \[red]\n30 tokens in, 5 out \| 1 tool call \| [\d.]+ s.*\n\n"
        r"== b \(.*\)\nuser: Second\n-> save\(\)\n\?\? save waits for approval\n.* \| paused\n\n",
        result.out,
    ), result
    assert files(cli.folder) == before


async def test_a_terminal_gets_the_same_text(cli, stored):
    screen = await cli.terminal("log", "s.db")
    assert await screen.status() == 0
    assert screen.text == (await cli("log", "s.db")).out


async def test_one_conversation_in_full_or_as_json(cli, stored):
    assert f"<- echo: {'x' * 300}\n" in (await cli("log", "s.db", "--full")).out
    entry = json.loads((await cli("log", "s.db", "--conversation", "a", "--json")).out)
    assert (entry["conversation"], entry["loop"]["aggregate"]["usage"]["total"]) == ("a", 35)
    assert (
        "no conversation 'c'. The latest: 'a', 'b'." in (await cli("log", "s.db", "--conversation", "c")).err
    )


@pytest.mark.parametrize("name", ["absent.db", "empty.db", "tools.py", "delete.db", "wal.db"])
async def test_a_file_that_is_no_store_is_left_as_it_is(cli, name):
    (cli.folder / "empty.db").touch()
    for mode in ("delete", "wal"):
        with closing(sqlite3.connect(cli.folder / f"{mode}.db")) as other:
            other.executescript(f"pragma journal_mode={mode}; create table sessions (id)")
    before = files(cli.folder)
    result = await cli("log", name)
    assert result.status in (1, 2)
    assert name in result.err
    assert files(cli.folder) == before
