"""`nessi chat` between pipes."""

import base64
import json
import re
import signal
import sys

import pytest

import nessi
from tests.support.server import DROP, HANG, Response, Server, chat, chat_call, chat_delta, document

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u202e\u2066[bold red]x[/] :smile:"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\u2066]")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
AGENT = """
import nessi
from nessi.testing import Scripted

def own() -> str: ...

agent = nessi.Agent(Scripted("From the file"), system_prompt="Own prompt", tools=[own])
resolving = agent.replace(tools=lambda ctx: [own])
endless = nessi.Agent(Scripted(Scripted.call("own"), repeat=True), max_turns=2)
number = 1
"""


def calling(name, **args):
    return chat(chat_call(name, args), finish="tool_calls")


async def test_only_the_answer_goes_to_standard_output(cli):
    async with Server(
        chat("One moment.", chat_call("echo", {"text": "hi"})), chat("It ", "said hi.")
    ) as server:
        result = await cli(*cli.chat(server, "--tools", "tools.py", "Say", "hi"))
    assert (result.status, result.out) == (0, "One moment.\nIt said hi.\n")
    *notes, totals = result.err.splitlines()
    assert sorted(notes) == ['-> echo(text="hi")', "<- echo: hi", "printed hi"]
    assert re.fullmatch(r"20 tokens in, 10 out \| 1 tool call \| [\d.]+ s \| [\d,.]+ tokens/s", totals)
    assert server.requests[0].json["messages"] == [{"role": "user", "content": "Say hi"}]


async def test_options_reach_the_model(cli):
    cli.env["MY_KEY"] = "secret"
    options = "--system", "Be brief", "--temperature", "0", "--max-tokens", "7", "--api-key-env", "MY_KEY"
    async with Server(chat("Cut", finish="length")) as server:
        result = await cli(*cli.chat(server, *options, "Hi"))
    body = server.requests[0].json
    assert body["messages"][0] == {"role": "system", "content": "Be brief"}
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("m", 0, 7)
    assert server.requests[0].headers["authorization"] == "Bearer secret"
    assert "cut off at the token limit" in result.err


async def test_json_is_one_event_a_line_and_keeps_the_exact_text(cli):
    async with Server(calling("echo", text=HOSTILE), chat(*HOSTILE)) as server:
        result = await cli(*cli.chat(server, "--tools", "tools.py", "--json", "Hi"))
    events = [nessi.from_json(line, nessi.Event) for line in result.out.splitlines()]
    assert (events[0].type, events[-1].type, events[-1].text) == ("loop_start", "loop_end", HOSTILE)
    assert not CONTROL.search(result.out + result.err)


async def test_a_program_that_a_tool_starts_writes_nothing_among_the_events(cli):
    (cli.folder / "shell.py").write_text(
        "import nessi, os, sys\n"
        "sys.stdout.reconfigure(encoding='utf-8')\n"
        "@nessi.tool\n"
        "def noisy() -> int: return os.system('echo noise')\n"
    )
    async with Server(calling("noisy"), chat("Fine")) as server:
        result = await cli(*cli.chat(server, "--tools", "shell.py", "--json", "Hi"))
    assert [json.loads(line) for line in result.out.splitlines()][-1]["text"] == "Fine"
    assert result.err == "noise\n"


async def test_control_characters_stay_text_wherever_they_come_from(cli):
    calls = chat_call("echo", {"text": HOSTILE}), chat_call("crash", {"text": HOSTILE}, "c2", 1)
    replies = chat(*HOSTILE, *calls, chat_call(HOSTILE, {}, "c3", 2)), document({"error": HOSTILE}, 400)
    async with Server(*replies) as server:
        result = await cli(*cli.chat(server, "--tools", "tools.py", "Hi"))
    assert result.out.startswith(r"\u001b]0;title\u0007\u001b[2J\u009b31m\r\b\u202e\u2066[bold red]x[/]")
    assert not CONTROL.search(result.out + result.err)
    assert re.search(r"The tool crash failed. RuntimeError: .* \(tools.py, line \d+\)", result.err)


async def test_windows_line_ends_are_line_ends_also_across_deltas(cli):
    async with Server(chat("a\r\nb\r", "\nc\r")) as server:
        assert (await cli(*cli.chat(server, "Hi"))).out == "a\nb\nc\\r\n"


async def test_output_survives_a_narrow_encoding(cli):
    cli.env["PYTHONIOENCODING"] = "ascii"
    async with Server(chat("é😀")) as server:
        text, events = await cli(*cli.chat(server, "Hi")), await cli(*cli.chat(server, "--json", "Hi"))
    assert text.out == "\\xe9\\U0001f600\n"
    assert json.loads(events.out.splitlines()[-1])["text"] == "é😀"


@pytest.mark.parametrize("piped", [b"caf\xc3\xa9\ntwo\n", b"\xef\xbb\xbfcaf\xc3\xa9\r\ntwo\r\n"])
async def test_piped_text_and_attachments_come_before_the_prompt(cli, piped):
    (cli.folder / "notes.txt").write_bytes(piped)
    (cli.folder / "PHOTO.JPG").write_bytes(PNG)
    async with Server(chat("Fine")) as server:
        await cli(*cli.chat(server, "-f", "notes.txt", "-f", "PHOTO.JPG", "Sum up"), input=piped)
    notes, photo, *texts = server.requests[0].json["messages"][0]["content"]
    assert notes["text"] == '<file name="notes.txt">\ncafé\ntwo\n</file>'
    assert photo["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert "\n\n".join(part["text"] for part in texts) == "café\ntwo\n\nSum up"


async def test_a_tools_file_may_be_saved_as_on_windows_and_import_its_neighbours(cli):
    source = "import nessi\nfrom tools import echo\n\n@nessi.tool\ndef more() -> str:\n    'Café'\n"
    (cli.folder / "json.tools.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    async with Server(chat("Fine")) as server:
        await cli(*cli.chat(server, "--tools", "json.tools.py", "--tools", "tools.py", "Hi"))
    tools = [
        (each["function"]["name"], each["function"].get("description"))
        for each in server.requests[0].json["tools"]
    ]
    assert tools[:2] == [("echo", "Say it again."), ("more", "Café")]
    assert len(tools) == 7


@pytest.mark.parametrize("name", ["agent", "resolving"])
async def test_options_change_an_agent_from_a_file(cli, name):
    (cli.folder / "app.py").write_text(AGENT)
    assert (await cli("chat", "--agent", f"app.py:{name}", "Hi")).out == "From the file\n"
    async with Server(chat("Fine")) as server:
        await cli(*cli.chat(server, "--agent", f"app.py:{name}", "--tools", "tools.py", "Hi"))
    body = server.requests[0].json
    assert body["messages"][0]["content"] == "Own prompt"
    assert [each["function"]["name"] for each in body["tools"]][:2] == ["own", "echo"]


@pytest.mark.parametrize(
    ("args", "content", "cause"),
    [
        ("", b"", "There is no prompt"),
        ("--model nobody:m Hi", b"", "Unknown provider 'nobody'"),
        ("--model local Hi", b"", "need the --model that is served there"),
        ("--base-url localhost Hi", b"", "base_url"),
        ("--api-key-env sk-secret Hi", b"", "Give its name, not its value"),
        ("--temperature nan Hi", b"", "temperature"),
        ("--conversation a Hi", b"", "needs --session"),
        ("--tools absent.py Hi", b"", "does not exist"),
        ("--tools given Hi", b"def f(): ...", "Mark its functions with @nessi.tool"),
        ("--tools given Hi", b"\ndef f(:", "given, line 2"),
        ("--tools given Hi", b"\n\nimport absent", "No module named 'absent' (given, line 3)"),
        ("--tools given Hi", "x = 1".encode("utf-16"), "save it as UTF-8"),
        ("--agent given Hi", b"", "Expected FILE:NAME"),
        ("--agent given:other Hi", AGENT.encode(), "Its agents: agent, resolving"),
        ("--agent given:number Hi", AGENT.encode(), "not a nessi.Agent"),
        ("--file given Hi", b"", "given is empty"),
        ("--file given Hi", "café".encode("cp1252"), "nor text in UTF-8"),
        ("--file given Hi", "text".encode("utf-16-le"), "nor text in UTF-8"),
        ("--mcp given Hi", b"{", "given"),
        ("--session given Hi", b"These are my notes.", "given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_mistake_is_named_and_nothing_is_sent_or_changed(cli, args, content, cause):
    (cli.folder / "given").write_bytes(content)
    async with Server(chat("Fine")) as server:
        result = await cli(*cli.chat(server, *args.split()))
    assert result.status in (1, 2)
    assert cause in result.err
    assert "sk-secret" not in result.err
    assert (result.out, server.requests, (cli.folder / "given").read_bytes()) == ("", [], content)


async def test_piped_bytes_that_are_no_text_are_refused(cli):
    async with Server(chat("Fine")) as server:
        result = await cli(*cli.chat(server, "Hi"), input=PNG)
    assert (result.status, server.requests) == (1, [])
    assert "--file" in result.err


@pytest.mark.parametrize("mode", [(), ("--json",)])
async def test_a_failed_request_fails_the_command(cli, mode):
    async with Server(document({"error": {"message": "No such model"}}, 404)) as server:
        result = await cli(*cli.chat(server, *mode, "Hi"))
    assert result.status == 1
    assert re.fullmatch("Error: .*No such model.*\n", result.err)


async def test_running_out_of_turns_fails_the_command(cli):
    (cli.folder / "app.py").write_text(AGENT)
    result = await cli("chat", "--agent", "app.py:endless", "Hi")
    assert result.status == 1
    assert "max_turns" in result.err


async def test_a_pipe_never_gets_two_attempts_as_one_answer(cli):
    busy = document({"error": "Busy"}, 503, {"retry-after": "0"})
    async with Server(busy, Response([chat_delta(content="Hal"), 0.2, DROP]), chat("Whole")) as server:
        result = await cli(*cli.chat(server, "Hi"))
    assert (result.status, result.out) == (1, "Hal\n")
    assert "Trying again" in result.err
    assert "broke off" in result.err


async def test_a_reader_that_leaves_ends_the_request_quietly(cli):
    async with Server(Response([chat_delta(content="word " * 200)] * 2000 + [HANG])) as server:
        script = "import subprocess as s, sys; p = s.Popen([sys.executable, '-m', 'nessi', *sys.argv[1:]], stdout=-1)"
        script += "; p.stdout.read(1); p.stdout.close(); sys.exit(p.wait())"
        process = await cli.spawn("-c", script, *cli.chat(server, "Hi"), stdin=-3, stdout=-1, stderr=-1)
        result = await cli.finish(process)
    assert (result.status, result.err) == (1, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_text_streams_and_a_signal_keeps_what_arrived(cli, number):
    async with Server(Response([chat_delta(content="So far"), HANG]), chat("Fine")) as server:
        process = await cli.start(*cli.chat(server, "--session", "s.db", "First"))
        process.stdin.close()
        assert await process.stdout.readexactly(6) == b"So far"
        process.send_signal(number)
        assert (await cli.finish(process)).status == 128 + number
        await cli(*cli.chat(server, "--session", "s.db", "Second"))
    assert [each["content"] for each in server.requests[1].json["messages"]] == ["First", "So far", "Second"]


async def test_without_a_terminal_nothing_is_approved(cli):
    async with Server(calling("save", text="x")) as server:
        result = await cli(*cli.chat(server, "--tools", "tools.py", "--allow", "echo", "Hi"), input=b"y\ny\n")
    assert result.status == 3
    assert "--allow" in result.err
    assert not (cli.folder / "saved.txt").exists()


async def test_a_paused_approval_is_finished_later_and_once(cli):
    async with Server(calling("save", text="x"), chat("Done")) as server:
        command = cli.chat(server, "--session", "s.db")
        assert (await cli(*command, "--tools", "tools.py", "Hi")).status == 3
        assert "Pass the same --tools" in (await cli(*command)).err
        assert (await cli(*command, "--tools", "tools.py")).status == 3
        assert (await cli(*command, "--tools", "tools.py", "--allow", "sa*")).out == "Done\n"
        assert (await cli(*command, "--tools", "tools.py", "--allow", "sa*")).status == 2
    assert (cli.folder / "saved.txt").read_text() == "x"


async def test_mcp_calls_need_approval(cli):
    (cli.folder / "server.py").write_text(
        "import sys\n"
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('test')\n"
        "@server.tool()\n"
        "def add(a: int, b: int) -> int: return a + b\n"
        f"print({HOSTILE!r}, file=sys.stderr)\n"
        "server.run()\n"
    )
    config = {"mcpServers": {"sums": {"command": sys.executable, "args": ["server.py"]}}}
    (cli.folder / "mcp.json").write_text(json.dumps(config), encoding="utf-8-sig")

    def call_it(request):
        return calling(request.json["tools"][0]["function"]["name"], a=20, b=22)

    async with Server(call_it, chat("Done")) as server:
        command = cli.chat(server, "--mcp", "mcp.json", "--session", "s.db")
        asked, allowed = await cli(*command, "Hi"), await cli(*command, "--allow", "*add")
    assert (asked.status, allowed.status) == (3, 0)
    assert "42" in server.requests[1].json["messages"][-1]["content"]
    assert not CONTROL.search(asked.err)


async def test_an_agents_own_mcp_server_is_started(cli):
    (cli.folder / "sums.py").write_text(
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('test')\n"
        "@server.tool()\n"
        "def add(a: int, b: int) -> int: return a + b\n"
        "server.run()\n"
    )
    (cli.folder / "bot.py").write_text(
        "import sys, nessi\n"
        "agent = nessi.Agent('ollama:m', tools=[nessi.mcp.stdio(sys.executable, 'sums.py')])\n"
    )
    async with Server(calling("add", a=20, b=22), chat("Done")) as server:
        result = await cli(*cli.chat(server, "--agent", "bot.py:agent", "Hi"))
    assert (result.status, result.out) == (0, "Done\n")
    assert "42" in server.requests[1].json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("number", "status", "out"), [(signal.SIGTERM, 0, "Whole\n"), (signal.SIGINT, 2, "")]
)
async def test_a_killed_reply_can_be_finished_and_a_stopped_one_cannot(cli, number, status, out):
    async with Server(Response([chat_delta(content="So far"), HANG]), chat("Whole")) as server:
        command = cli.chat(server, "--session", "s.db")
        process = await cli.start(*command, "Hi")
        process.stdin.close()
        await process.stdout.readexactly(6)
        process.send_signal(number)
        await cli.finish(process)
        result = await cli(*command)
    assert (result.status, result.out) == (status, out)


RECOVERING = """
import nessi
from nessi.testing import Scripted

class Recovering(Scripted):
    def send(self, request, outlet):
        outlet.report(nessi.Issue("provider_error", "A result was shortened.", reason="left_out"))
        return super().send(request, outlet)

agent = nessi.Agent(Recovering("Fine"))
failing = nessi.Agent(Recovering(nessi.ai.ProviderError("The model is down.")))
"""


async def test_what_a_recovery_left_out_is_a_notice_and_no_failure(cli):
    (cli.folder / "bot.py").write_text(RECOVERING)
    answered = await cli("chat", "--agent", "bot.py:agent", "--session", "s.db", "Hi")
    assert (answered.status, answered.out) == (0, "Fine\n")
    assert answered.err.splitlines()[:-1] == ["A result was shortened."]
    assert "\n.. A result was shortened.\n" in (await cli("log", "s.db")).out
    failed = await cli("chat", "--agent", "bot.py:failing", "Hi")
    assert failed.err.splitlines()[:2] == ["A result was shortened.", "Error: The model is down."]
