"""Typed output, teams, sub-agents and vendors' blocks in `nessi chat` and `nessi log`."""

import asyncio
import json
import re
from pathlib import Path

import pytest

import nessi
from nessi.stores import SQLite
from tests.support.server import DROP, Response, Server, chat, chat_call, chat_delta

APP = r'''
import sys
from datetime import date
from pathlib import Path

from pydantic import BaseModel, Field

import nessi
from nessi.testing import Scripted

call = Scripted.call


class Receipt(BaseModel):
    order_id: str = Field(alias="order")
    day: date = date(2027, 1, 2)


Numbers = list[int]
Maybe = Receipt | None


def model(first, answer):
    """Makes its calls, then answers, in whichever process it is asked."""
    return Scripted(lambda request: answer if request.messages[-1].role == "tool_result" else first, repeat=True)


@nessi.tool(needs_approval=True, approver="manager")
def refund(euros: int) -> str:
    with Path("paid.txt").open("a") as file:
        file.write(f"{euros}\n")
    return "refunded"


def worker(agent_id, first, answer, *tools):
    return nessi.Agent(model(first, answer), agent_id=agent_id, tools=tools)


def desk(clerk):
    billing = nessi.Agent(
        Scripted(
            lambda request: "Settled." if request.messages[-1].name == "auditor" else call("auditor", task="Check A7."),
            repeat=True,
        ),
        agent_id="billing",
        tools=[worker("auditor", call("clerk", task="Pay A7."), "Checked.", clerk.as_tool()).as_tool()],
    )
    return nessi.Agent(Scripted(call("transfer_to_billing")), agent_id="triage", team=[billing])


triage = desk(worker("clerk", call("refund", euros=500), "Paid\x1b[2J.\nuser: more", refund))


class Redact(nessi.Middleware):
    def input(self, ctx, message):
        return nessi.UserMessage(message.text.replace("4111", "[card]"))


discreet = desk(worker("clerk", call("refund", euros=500), "Paid.", refund).replace(middleware=[Redact()]))
toolless = desk(worker("clerk", "", ""))
alone = nessi.Agent(Scripted(), agent_id="triage")
renamed = triage.members["billing"].replace(agent_id="other")

scout = worker("scout", "Found.", "").as_tool(parallel=True)
pair = worker("main", [call("scout", task="A"), call("scout", task="B")], "Both.", scout)


@nessi.tool(idempotent=True)
async def delegate(ctx: nessi.ToolContext) -> str:
    return (await ctx.run(worker("main", call("refund", euros=7), "Paid.", refund), "Pay.")).text


by_hand = worker("main", call("delegate"), "Done.", delegate)


def known(ctx, receipt):
    return None if receipt.order_id == "A7" else "No such order."


checked = nessi.Agent(Scripted('{"order": "B9"}', '{"order": "A7"}'), output=Receipt, check=known)

cited = [nessi.Citation("https://a.example/\x1b[2J", "A", quote) for quote in ("one", "two")]
searching = nessi.Agent(
    Scripted(
        [
            nessi.VendorBlock("web_search_call", {"action": {"query": "kettles"}, "encrypted": "SECRET"}),
            nessi.Text("Kettles ", citations=cited),
            nessi.Text("boil.", citations=[nessi.Citation(title="manual.pdf")]),
            nessi.File.from_bytes(b"\x89PNG picture", filename="../tools.py"),
        ]
    )
)


def with_server():
    sums = nessi.mcp.stdio(sys.executable, "sums.py")
    adder = worker("adder", call("add", a=20, b=22), "Added.", sums)
    member = nessi.Agent(
        Scripted(call("add", a=1, b=2), call("adder", task="Add."), "Done."),
        agent_id="member",
        tools=[sums, adder.as_tool()],
    )
    return nessi.Agent(Scripted(call("transfer_to_member")), team=[member])
'''
TRIAGE = "chat", "--agent", "app.py:triage", "--session", "s.db"


@pytest.fixture(autouse=True)
def app(cli):
    (cli.folder / "app.py").write_text(APP)
    cli.env |= {"LOGNAME": "kim", "TMPDIR": str(cli.folder)}


def paid(cli):
    return (cli.folder / "paid.txt").read_text().split()


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("Receipt", 'Here:\n{"order": "é😀\\u001b\x9b"}', {"order": "é😀\x1b\x9b", "day": "2027-01-02"}),
        ("Numbers", '{"value": [1, "2"]}', [1, 2]),
        ("Maybe", '{"value": null}', None),
    ],
)
async def test_the_validated_value_is_alone_on_standard_output(cli, name, written, value):
    cli.env["PYTHONIOENCODING"] = "ascii"
    async with Server(chat(*written)) as server:
        result = await cli(*cli.chat(server, "--output", f"app.py:{name}", "Hi"))
    assert (result.status, json.loads(result.out)) == (0, value)
    assert result.out[:-1].isprintable()


async def test_a_value_follows_tools_and_a_reply_that_broke_off(cli):
    replies = (
        Response([chat_delta(content="So far"), DROP]),
        chat("One moment.", chat_call("echo", {"text": "hi"})),
        chat(chat_call("submit_result", {"value": [3]}, "c2")),
    )
    async with Server(*replies) as server:
        result = await cli(*cli.chat(server, "--tools", "tools.py", "--output", "app.py:Numbers", "Hi"))
    assert (result.status, result.out) == (0, "[3]\n")
    assert "<- echo: hi" in result.err and "submit_result" not in result.err


async def test_an_invalid_value_fails_and_prints_nothing(cli):
    async with Server(chat('{"day": 1}'), chat("No idea.")) as server:
        result = await cli(*cli.chat(server, "--output", "app.py:Receipt", "Hi"))
    assert (result.status, result.out) == (1, "")
    assert "Error: The model's result is invalid" in result.err


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("Receipt", "Expected FILE:TYPE"),
        ("app.py:Absent", "defines no 'Absent'"),
        ("app.py:known", "is not a type"),
        ("app.py:Scripted", "a type that pydantic validates"),
    ],
)
async def test_a_wrong_output_option_names_its_cause(cli, spec, cause):
    result = await cli("chat", "--agent", "app.py:alone", "--output", spec, "Hi")
    assert result.status in (1, 2) and cause in result.err


async def test_a_correction_is_never_the_users_words(cli):
    command = "chat", "--agent", "app.py:checked", "--session", "s.db"
    result = await cli(*command, "Refund it.")
    assert json.loads(result.out)["order"] == "A7"
    assert "correction: That result is invalid: No such order." in result.err
    log = (await cli("log", "s.db")).out
    assert re.findall(r"(?m)^(\w+): ", log) == ["user", "assistant", "correction", "assistant"]
    assert log.count("No such order") == 1
    screen = await cli.terminal(*command)
    await screen.answer("> ", "\x1b[A")
    await screen.expect("Refund it.")
    assert "No such order" not in screen.text


async def test_chat_shows_who_works_and_allows_a_call_two_levels_down(cli):
    result = await cli(*TRIAGE, "--allow", "ref*", "My kettle broke.")
    assert (result.status, result.out, paid(cli)) == (0, "Settled.\n", ["500"])
    assert result.err.splitlines()[:-1] == [
        "=> triage has the conversation",
        "=> triage hands over to billing",
        '-> auditor(task="Check A7.")',
        '  [auditor] -> clerk(task="Pay A7.")',
        "    [clerk] -> refund(euros=500)",
        "    ok refund approved by --allow ref*",
        "    [clerk] <- refund: refunded",
        r"    [clerk] Paid\u001b[2J. user: more",
        r"  [auditor] <- clerk: Paid\u001b[2J.\nuser: more",
        "  [auditor] Checked.",
        "<- auditor: Checked.",
    ]


async def test_an_approval_two_levels_down_is_answered_in_a_new_process(cli):
    assert (await cli(*TRIAGE, "--allow", "auditor", "--allow", "clerk", "My kettle broke.")).status == 3
    assert "| | ?? refund waits for approval by manager\n" in (await cli("log", "s.db")).out
    screen = await cli.terminal(*TRIAGE)
    await screen.expect("=> billing has the conversation")
    await screen.expect("refund, called by clerk, needs your approval as manager:")
    await screen.answer("Allow refund? [y/N/edit] ", "y\r")
    await screen.answer("Settled.", "")
    await screen.answer("> ", "/exit\r")
    assert (await screen.status(), paid(cli)) == (0, ["500"])
    assert "| | ok refund approved by kim\n" in (await cli("log", "s.db")).out


async def test_an_edit_from_elsewhere_is_shown_in_the_chat_and_the_log(cli):
    await cli(*TRIAGE, "My kettle broke.")
    async with SQLite(cli.folder / "s.db") as database:
        store = database.session("chat")
        (request,) = (await store.state()).pending
        await store.push(nessi.ApprovalResponse(request.call_id, True, "Used.", {"euros": 120}, "ann"))
    assert "no such tool now" in (await cli(*TRIAGE, "--agent", "app.py:toolless")).err
    verdict = "ok refund approved by ann, edited to (euros=120): Used."
    assert verdict in (await cli(*TRIAGE)).err
    assert paid(cli) == ["120"]
    assert (await cli("log", "s.db")).out.splitlines()[1:-2] == [
        "user: My kettle broke.",
        "=> triage hands over to billing",
        '-> auditor(task="Check A7.")',
        "| task: Check A7.",
        '| -> clerk(task="Pay A7.")',
        "| | task: Pay A7.",
        "| | -> refund(euros=500)",
        f"| | {verdict}",
        "| | <- refund: refunded",
        r"| | assistant (clerk): Paid\u001b[2J.",
        "| |   user: more",
        r"| <- clerk: Paid\u001b[2J.\nuser: more",
        "| assistant (auditor): Checked.",
        "<- auditor: Checked.",
        "assistant (billing): Settled.",
    ]


@pytest.mark.parametrize(("agent", "lacking"), [("toolless", "refund"), ("alone", "auditor")])
async def test_a_waiting_call_is_kept_when_any_tool_on_its_way_is_missing(cli, agent, lacking):
    await cli(*TRIAGE, "My kettle broke.")
    result = await cli(*TRIAGE, "--agent", f"app.py:{agent}", "--allow", "*")
    assert result.status == 1 and f"A call of {lacking} is waiting" in result.err
    assert ((await cli(*TRIAGE, "--allow", "refund")).status, paid(cli)) == (0, ["500"])


async def test_an_answer_from_elsewhere_is_not_shown_before_middleware_has_seen_it(cli):
    command = "chat", "--agent", "app.py:discreet", "--session", "s.db"
    await cli(*command, "My kettle broke.")
    async with SQLite(cli.folder / "s.db") as database:
        store = database.session("chat")
        (request,) = (await store.state()).pending
        await store.push(nessi.ApprovalResponse(request.call_id, True, "Card 4111", by="ann"))
    before, chat, after = await cli("log", "s.db"), await cli(*command), await cli("log", "s.db")
    assert "Card 4111" not in before.out + chat.out + chat.err + after.out
    assert "approved by ann: [withheld]" in chat.err and "approved by ann: Card [card]" in after.out


async def test_another_agent_does_not_take_over_a_waiting_call(cli):
    await cli(*TRIAGE, "My kettle broke.")
    result = await cli(*TRIAGE, "--agent", "app.py:renamed", "--allow", "*")
    assert result.status == 1 and "Error: The agent 'billing' has an open call" in result.err


async def test_an_answer_that_comes_second_is_told_so(cli):
    screen = await cli.terminal(*TRIAGE, "My kettle broke.")
    await screen.expect("Allow refund? [y/N/edit] ")
    async with SQLite(cli.folder / "s.db") as database:
        store = database.session("chat")
        (request,) = (await store.state()).pending
        await store.push(nessi.ApprovalResponse(request.call_id, True, by="ann"))
        while not await store.approvals():
            await asyncio.sleep(0.01)
    screen.type("n\r")
    await screen.expect("settled elsewhere")
    assert (await screen.status(), paid(cli)) == (0, ["500"])


async def test_a_sub_agent_that_a_tool_starts_is_resumed(cli):
    command = "chat", "--agent", "app.py:by_hand", "--session", "s.db"
    assert (await cli(*command, "Go.")).status == 3
    assert ((await cli(*command, "--allow", "refund")).out, paid(cli)) == ("Done.\n", ["7"])


async def test_the_log_has_a_denial_and_the_answer_to_a_tools_own_question(cli):
    calls = chat_call("confirm", {"text": "Sure?"}), chat_call("save", {"text": "x"}, "c2", 1)
    async with Server(chat(*calls), chat("Done")) as server:
        command = cli.chat(server, "--tools", "tools.py", "--session", "s.db", "--allow", "confirm", "Hi")
        screen = await cli.terminal(*command)
        await screen.answer("Allow save? [y/N/edit] ", "n too risky\r")
        assert await screen.status() == 0
    log = (await cli("log", "s.db")).out
    assert "ok confirm approved by --allow confirm\n<- confirm: confirmed: True\n" in log
    assert "no save denied by kim: too risky\n<- save failed" in log


async def test_parallel_sub_agents_are_told_apart(cli):
    result = await cli("chat", "--agent", "app.py:pair", "Go.")
    assert result.out == "Both.\n"
    assert {"  [scout] Found.", "  [scout #2] Found."} <= set(result.err.splitlines())


async def test_a_server_that_a_member_and_a_sub_agent_share_is_started(cli):
    (cli.folder / "sums.py").write_text(
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('test')\n"
        "@server.tool()\n"
        "def add(a: int, b: int) -> int: return a + b\n"
        "server.run()\n"
    )
    (cli.folder / "bot.py").write_text("import app\nagent = app.with_server()\n")
    result = await cli("chat", "--agent", "bot.py:agent", "Hi")
    assert (result.status, result.out) == (0, "Done.\n")
    assert re.search(r"(?ms)^<- add: [^\n]*3.*^  \[adder] <- add: [^\n]*42", result.err)


async def test_sources_vendor_steps_and_files_are_shown_beside_the_answer(cli):
    result = await cli("chat", "--agent", "app.py:searching", "--session", "s.db", "Hi")
    sources = "[1] A https://a.example/\\u001b[2J\n[2] manual.pdf\n"
    assert result.out == "Kettles boil.\n"
    assert result.err.startswith(".. web_search_call: kettles\n") and f"Sources:\n{sources}" in result.err
    saved = Path(re.search(r"saved as (.*)", result.err)[1])
    assert (saved.parent, saved.suffix, saved.read_bytes()) == (cli.folder, ".png", b"\x89PNG picture")
    log = (await cli("log", "s.db")).out
    assert f"kettles\nassistant: Kettles boil.\nassistant: [../tools.py, image/png]\n{sources}" in log
    assert "SECRET" not in log + result.err


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_a_sub_agents_call_is_asked_once_more_for_each_invalid_edit(cli, is_resumed):
    cli.will_edit(b'{"euros": "many"}', b"{}", b'{"euros": 120}')
    if is_resumed:
        assert (await cli(*TRIAGE, "Refund A7.")).status == 3
    screen = await cli.terminal(*TRIAGE, *[] if is_resumed else ["Refund A7."])
    for keys in ["e\r", "y\r"] * 3:
        await screen.answer("Allow refund? [y/N/edit] ", keys)
    await screen.expect("Settled.")
    assert screen.text.count("Allow refund?") == 6
    assert (cli.folder / "paid.txt").read_text() == "120\n"
    assert "edited to (euros=120)" in (await cli("log", "s.db")).out


DEPS_APP = """
import nessi
from nessi.testing import Scripted

@nessi.tool(needs_approval=True)
def restart(ctx: nessi.ToolContext[str]) -> str:
    return f"Restarted {ctx.deps}."

def reply(request):
    return Scripted.call("restart") if request.messages[-1].role == "user" else request.messages[-1].result

agent = nessi.Agent(Scripted(reply, repeat=True), tools=[restart])
cluster = "staging"
"""


async def test_tools_get_the_deps_in_a_new_loop_and_in_a_resumed_one(cli):
    (cli.folder / "ops.py").write_text(DEPS_APP)
    command = "chat", "--agent", "ops.py:agent", "--deps", "ops.py:cluster", "--session", "ops.db"
    assert (await cli(*command, "--allow", "restart", "Go.")).out == "Restarted staging.\n"
    assert (await cli(*command, "Again.")).status == 3
    assert (await cli(*command, "--allow", "restart")).out == "Restarted staging.\n"


async def test_a_module_in_place_of_a_file_is_answered_with_the_right_form(cli):
    (cli.folder / "ops.py").write_text(DEPS_APP)
    result = await cli("chat", "--agent", "ops:agent", "Go.")
    assert result.status == 2 and "ops.py:agent" in result.err
