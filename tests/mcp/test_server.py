"""Names, results and connections, against a server that says what the test tells it to."""

import asyncio
import base64
import json
import os
import re
import signal
import sys

import pytest

import nessi
import nessi.mcp
from nessi.testing import Scripted
from tests.support.server import Response, Server, document

from .servers import RAW, call, is_gone, loop_calling, raw, until

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
ATTACHMENT = {"type": "file", "mediaType": "image/png", "attachment": 1}


def texts(*values):
    return [{"type": "text", "text": value} for value in values]


async def test_any_name_maps_to_a_safe_one_and_back():
    names = ["a.b", "a_b", "a/b", "1st", "-x", "größe", "x" * 64, "x" * 127 + "a", "x" * 127 + "b"]
    for prefix in ("", "my files"):
        async with raw(*names, prefix=prefix) as server:
            mapped = [tool.name for tool in server][-len(names) :]
            assert all(re.fullmatch(r"[a-zA-Z_][\w-]{0,63}", name, re.ASCII) for name in mapped)
            assert [(await call(server, name)).result["name"] for name in mapped] == names


async def test_a_name_depends_on_no_other_tool_and_prefixes_never_run_together():
    async with raw("a.b") as alone, raw("a_b", "a.b") as crowded:
        assert list(alone)[-1].name == list(crowded)[-1].name
    async with (
        raw("b__c", "_d", prefix="a") as one,
        raw("c", prefix="a__b") as two,
        raw("d", prefix="a_") as three,
    ):
        names = [tool.name for server in (one, two, three) for tool in server]
        assert len(set(names)) == len(names) == 19


async def test_the_next_turn_has_the_list_that_a_call_changed():
    provider = Scripted(
        Scripted.call("relist", names=["one", "two", "three"]), Scripted.call("three"), "Done."
    )
    async with raw() as server:
        await nessi.Agent(provider, tools=[server]).run("Go.")
    assert [spec.name for spec in provider.requests[1].tools] == ["one", "two", "three"]
    assert provider.requests[2].messages[-1].result["name"] == "three"


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], None, ""),
        (texts("a", "b"), None, "a\nb"),
        ([*texts("a"), IMAGE], None, ["a", ATTACHMENT]),
        (texts('{"n": 1}'), {"n": 1}, {"n": 1}),
        (texts("1", "2"), {"result": [1, 2]}, {"result": [1, 2]}),
        (texts("Stale."), {"n": 1}, {"structuredContent": {"n": 1}, "content": ["Stale."]}),
        ([*texts('{"n": 1}'), IMAGE], {"n": 1}, {"structuredContent": {"n": 1}, "content": [ATTACHMENT]}),
        (
            [{"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}],
            None,
            [{"type": "resource", "uri": "file:///a", "content": "A"}],
        ),
    ],
)
async def test_a_result_loses_nothing_and_repeats_nothing(content, structured, expected):
    result = {"content": content} | ({"structuredContent": structured} if structured else {})
    async with raw() as server:
        assert (await call(server, "reply", result=result)).result == expected


@pytest.mark.parametrize("data", ["", "not base64!", "bm8gaW1hZ2U=", "data:image/png;base64," + PNG])
async def test_a_broken_image_becomes_a_note(data):
    async with raw() as server:
        end = await call(server, "reply", result={"content": [IMAGE | {"data": data}]})
    assert not end.files
    assert end.result.startswith("[A file of type image/png is left out")


async def test_errors_reach_the_model():
    async with raw() as server:
        shot = await call(server, "reply", result={"content": [*texts("No button."), IMAGE], "isError": True})
        protocol = await call(server, "reply", error={"code": -32000, "message": "Over quota"})
        invalid = await call(server, "typed", result={"content": [], "structuredContent": {}})
        garbled = await call(server, "reply", result={"content": [{"type": "hologram"}]})
    assert (shot.is_error, shot.result["error"], shot.files[0].data) == (True, "No button.", PNG)
    assert protocol.result == {"error": "MCP error -32000: Over quota", "reason": "tool_error"}
    assert "'n' is a required property" in invalid.result["error"]
    assert garbled.result["error"] == "The tool ran, but its result does not follow the protocol."


async def test_a_call_that_kills_its_server_is_not_sent_again(tmp_path):
    async with raw() as server:
        assert "may have run" in (await call(server, "crash", log=str(tmp_path / "log"))).result["error"]
        ends = await asyncio.gather(*(call(server, "about") for _ in range(5)))
    assert len({end.result["pid"] for end in ends}) == 1
    assert (tmp_path / "log").read_text() == "ran\n"


async def test_a_server_that_died_while_idle_costs_no_call():
    async with raw() as server:
        pid = (await call(server, "about")).result["pid"]
        os.kill(pid, signal.SIGKILL)
        await until(lambda: "nessi-mcp" not in [task.get_name() for task in asyncio.all_tasks()])
        assert (await call(server, "about")).result["pid"] != pid


async def test_a_failed_restart_is_tried_again_at_the_next_call(tmp_path):
    script = tmp_path / "server.py"
    script.symlink_to(RAW)
    async with nessi.mcp.stdio(sys.executable, script) as server:
        await call(server, "crash", log=str(tmp_path / "log"))
        script.unlink()
        assert (await call(server, "about")).result["error"].endswith("The call was not run.")
        script.symlink_to(RAW)
        assert not (await call(server, "about")).is_error


async def test_it_closes_from_another_task_and_leaves_nothing_behind():
    before = asyncio.all_tasks()
    server = await asyncio.create_task(raw().__aenter__())
    tools, pid = list(server), (await call(server, "about")).result["pid"]
    await asyncio.create_task(server.__aexit__(None, None, None))
    assert is_gone(pid)
    assert asyncio.all_tasks() == before
    assert "has been closed" in (await call(tools, "about")).result["error"]
    with pytest.raises(RuntimeError, match="inside `async with`"):
        list(server)


async def test_an_exception_leaves_the_block_as_it_is():
    with pytest.raises(KeyError):
        async with raw():
            raise KeyError


async def test_another_event_loop_is_told_why_it_cannot_call():
    async with raw() as server:
        end = await asyncio.to_thread(asyncio.run, call(server, "about"))
    assert "only in the event loop that opened it" in end.result["error"]


async def test_the_child_sees_no_key_that_it_was_not_given(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    async with raw(env={"GIVEN": "yes"}, cwd=tmp_path) as server:
        about = (await call(server, "about")).result
    assert (about["env"]["GIVEN"], about["cwd"]) == ("yes", str(tmp_path))
    assert "OPENAI_API_KEY" not in about["env"]


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        (["no-such-mcp-server"], 60, "No such file"),
        ([sys.executable, "-c", "pass"], 60, "Connection closed"),
        ([sys.executable, "-c", "import sys; sys.exit('No token')"], 60, "It last wrote 'No token'"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], 0.3, "did not answer within 0.3 s"),
    ],
)
async def test_a_server_that_does_not_start_is_named_with_the_cause(command, timeout, cause):
    with pytest.raises(nessi.mcp.ConnectError, match=f"server files: .*{cause}"):
        await nessi.mcp.stdio(*command, prefix="files", connect_timeout=timeout).__aenter__()


async def test_what_the_child_writes_to_stderr_is_logged_as_text(caplog, capfd):
    script = r'printf "\033[2Jhi\n" >&2; exec "$0" "$1"'
    async with nessi.mcp.stdio("sh", "-c", script, sys.executable, RAW):
        await until(lambda: caplog.messages)
    assert caplog.messages == [r"sh: '\x1b[2Jhi'"]
    assert capfd.readouterr().err == ""


async def test_cancelling_the_start_ends_the_child(tmp_path):
    pid_file = tmp_path / "pid"
    server = nessi.mcp.stdio("sh", "-c", 'read -r hello; echo $$ > "$0"; exec cat > /dev/null', pid_file)
    opening = asyncio.create_task(server.__aenter__())
    await until(lambda: pid_file.exists() and pid_file.read_text())
    opening.cancel()
    await asyncio.wait([opening])
    assert is_gone(int(pid_file.read_text()))


async def test_a_refusal_names_its_status_and_no_key():
    async with Server(document({}, 401)) as http:
        server = nessi.mcp.http(f"{http.url}/secret?key=secret", headers={"Authorization": "Bearer secret\n"})
        with pytest.raises(nessi.mcp.ConnectError, match="HTTP status 401") as caught:
            await server.__aenter__()
    assert http.requests[0].headers["authorization"] == "Bearer secret"
    assert "secret" not in f"{caught.value} {server!r}"


async def test_a_start_can_have_no_time_limit():
    async with asyncio.timeout(60), raw(connect_timeout=None) as server:
        assert list(server)


@pytest.mark.parametrize("option", ["timeout", "connect_timeout"])
@pytest.mark.parametrize("seconds", ["60", 0, -1, float("nan")])
def test_a_time_limit_must_be_a_positive_number(option, seconds):
    with pytest.raises(ValueError, match=f"^{option} must be"):
        raw(**{option: seconds})


def test_mistakes_raise_at_once():
    with pytest.raises(TypeError, match="no option need_approval"):
        raw(need_approval=True)
    with pytest.raises(ValueError, match="must start with http"):
        nessi.mcp.http("localhost/mcp")
    with pytest.raises(ValueError, match="'Key' holds a line break"):
        nessi.mcp.http("http://127.0.0.1/mcp", headers={"Key": "a\nb"})


async def test_a_tool_of_the_servers_own_interface_is_neither_offered_nor_run():
    metas = {
        "app": {"ui": {"visibility": ["app"]}},
        "nobody": {"ui": {"visibility": []}},
        "private": {"openai/visibility": "private"},
        "both": {"ui": {"visibility": ["model", "app"]}},
        "unsaid": {"ui": {"resourceUri": "ui://a"}},
        "odd": {"ui": "yes"},
    }
    extra = json.dumps({name: {"_meta": meta} for name, meta in metas.items()})
    async with raw(*metas, env={"EXTRA": extra}) as server:
        assert [tool.name for tool in server if tool.name in metas] == ["both", "unsaid", "odd"]
        assert (await call(server, "app")).result["reason"] == "unknown_tool"
        await call(server, "relist", names=["app", "both"])
        assert [tool.name for tool in server] == ["both"]


async def test_content_for_the_user_alone_is_progress_and_not_the_models():
    private, shared = (
        {"type": "text", "text": text, "annotations": {"audience": audience}}
        for text, audience in [("PIN 1234", ["user"]), ("Sent.", ["user", "assistant"])]
    )
    async with raw() as server:
        events = [
            event async for event in loop_calling(server, "reply", result={"content": [private, shared]})
        ]
        alone = await call(server, "reply", result={"content": [private]})
    assert [event.data for event in events if event.type == "tool_progress"] == [{"content": [private]}]
    assert [event.result for event in events if event.type == "tool_execution_end"] == ["Sent."]
    assert alone.result == "[The content is for the user only, and is left out.]"


async def test_instructions_are_those_of_the_running_server():
    async with raw() as server:
        first = (await call(server, "about")).result["pid"]
        assert server.instructions == f"I am process {first}."
        await call(server, "crash", log=os.devnull)
        second = (await call(server, "about")).result["pid"]
        assert server.instructions == f"I am process {second}." != f"I am process {first}."


async def test_an_endless_line_ends_the_server_and_the_next_call_works(caplog):
    async with raw("flood", timeout=20) as server:
        pid = (await call(server, "about")).result["pid"]
        assert "The call may have run" in (await call(server, "flood")).result["error"]
        assert "limit of 64 MB" in caplog.text
        await until(lambda: is_gone(pid))
        assert not (await call(server, "about")).is_error


async def test_an_oversized_http_response_is_refused():
    def answer(request):
        if request.json.get("method") != "initialize":
            return document({}, 400)
        return Response([b" " * 2**20] * 65, 200, {"content-type": "application/json"})

    async with Server(answer) as http:
        with pytest.raises(nessi.mcp.ConnectError, match="limit of 64 MB"):
            await nessi.mcp.http(http.url).__aenter__()
