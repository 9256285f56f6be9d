"""examples/extract.py and examples/coder.py, as programs against a scripted server and as modules."""

import asyncio
import json
import os
import runpy
import select
import sys
import time
from asyncio.subprocess import PIPE

import pytest

import nessi
from nessi.testing import Recorded, Scripted
from tests.support.outside import ROOT
from tests.support.server import Response, Server

CODER = runpy.run_path(str(ROOT / "examples" / "coder.py"))
EXTRACT = runpy.run_path(str(ROOT / "examples" / "extract.py"))


def ollama_says(text="", **call):
    message = {"role": "assistant", "content": text, "tool_calls": [{"function": call}] if call else []}
    frame = {
        "message": message,
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": 10,
        "eval_count": 5,
    }
    return Response([json.dumps(frame).encode() + b"\n"], headers={"content-type": "application/x-ndjson"})


async def start(name, server, *args, stdin=PIPE):
    command = (sys.executable, ROOT / "examples" / name, "ollama:test", *args)
    env = os.environ | {"OLLAMA_HOST": server.url}
    return await asyncio.create_subprocess_exec(*command, stdin=stdin, stdout=PIPE, stderr=PIPE, env=env)


async def test_extract_prints_a_record_for_each_line_and_goes_on_after_a_failure(tmp_path):
    def answer(request):
        text = request.json["messages"][1]["content"]
        ticket = {"summary": text, "topic": "other", "urgent": False}
        return ollama_says("No idea." if text == "???" else json.dumps(ticket))

    (tmp_path / "in.txt").write_text("Größe\n\n???\nLate\n", "utf-8-sig", newline="\r\n")
    async with Server(answer) as server:
        process = await start("extract.py", server, tmp_path / "in.txt")
        out, err = await process.communicate(b"")
    records = {record["line"]: record for record in map(json.loads, out.splitlines())}
    outcomes = {line: record.get("error") or record["ticket"]["summary"] for line, record in records.items()}
    assert outcomes == {1: "Größe", 3: "invalid_output", 4: "Late"}
    assert b"100%" in err
    assert b"2 extracted, 1 failed, 60 tokens" in err
    assert process.returncode == 1


async def test_extract_makes_tickets_of_a_real_models_recorded_replies():
    """The model is SmolLM2 on llama.cpp. To record anew, delete the file and set NESSI_TEST_LLAMA_URL."""
    url = os.getenv("NESSI_TEST_LLAMA_URL")
    live = nessi.ai.openai_compatible("smollm2", base_url=f"{url}/v1") if url else None
    agent = EXTRACT["make_agent"](Recorded(ROOT / "tests" / "recordings" / "extract.json", live))
    lines = ["I was charged twice for order A-1042.", "My parcel has not arrived.", "The kettle leaks."]
    records = []
    usage = await EXTRACT["extract_all"](agent, list(enumerate(lines, 1)), records.append, workers=3)
    tickets = {record["line"]: record["ticket"] for record in records}
    assert tickets.keys() == {1, 2, 3}
    assert tickets[1]["topic"] == "billing" and "A-1042" in tickets[1]["summary"]
    assert "arrived" in tickets[2]["summary"] and "kettle" in tickets[3]["summary"]
    assert usage.total > 0 and not usage.estimated


@pytest.mark.parametrize(("typed", "runs"), [(b"y\n", True), (b"no\n", False), (b"", False)])
async def test_coder_runs_a_command_only_after_a_yes(tmp_path, typed, runs):
    command = ollama_says(name="run_command", arguments={"command": "echo hi | tee made"})
    async with Server(command, ollama_says("Done\x1b[2J.")) as server:
        process = await start("coder.py", server, tmp_path, "Go.")
        await process.stdout.readuntil(b"Run 'echo hi | tee made'? [y/N]")
        assert not (tmp_path / "made").exists()
        out, err = await process.communicate(typed) if typed else await close_input(process)
    assert (tmp_path / "made").exists() == runs
    assert ('"hi\\n"' if runs else "denied") in server.requests[1].json["messages"][-1]["content"]
    assert rb"Done\x1b[2J." in out
    assert (process.returncode, err) == (0, b"")


async def close_input(process):
    process.stdin.close()
    return await process.communicate()


async def test_coder_is_steered_by_a_typed_line_and_ends_with_its_input_open(tmp_path):
    keys, keyboard = os.pipe()
    os.write(keyboard, b"Use tabs.\n\n")

    def answer(request):
        # Or all turns could be over first. The empty line is read only once the one before has been handled.
        while select.select([keys], [], [], 0)[0]:
            time.sleep(0.01)
        steered = any("Use tabs." in message["content"] for message in request.json["messages"])
        return ollama_says("Tabs it is.") if steered else ollama_says(name="list_files", arguments={})

    async with Server(answer) as server:
        process = await start("coder.py", server, tmp_path, "Go.", stdin=keys)
        out, _ = await process.communicate()
    os.close(keys)
    os.close(keyboard)
    assert process.returncode == 0
    assert b"[steered: Use tabs.]" in out
    assert b"Tabs it is." in out


def coder(folder, provider):
    return CODER["make_agent"](provider, CODER["Workspace"](folder))


async def test_coder_keeps_to_its_folder(tmp_path):
    project, outside = tmp_path / "project", tmp_path / "project-notes.txt"
    project.mkdir()
    outside.write_text("private")
    (project / "link").symlink_to(outside)
    (project / ".env").write_text("private")
    paths = ["../project-notes.txt", str(outside), "link", ".env"]
    refused = [Scripted.call("read_file", path=path) for path in paths]
    refused += [Scripted.call("write_file", path=path, content="x") for path in [*paths, ".git/config"]]
    refused += [Scripted.call("list_files", path="..")]
    allowed = [
        Scripted.call("write_file", path="src/a.py", content="a\r\n"),
        Scripted.call("read_file", path="src/a.py"),
        Scripted.call("list_files"),
    ]
    end = await coder(project, Scripted(refused, allowed, "Done.")).run("Go.")
    assert [call.result["reason"] for call in end.aggregate.turns[0].tool_calls] == ["tool_error"] * 10
    results = [call.result for call in end.aggregate.turns[1].tool_calls]
    assert results == ["Wrote src/a.py.", "a\r\n", ["link", "src/"]]
    assert outside.read_text() == (project / ".env").read_text() == "private"


async def test_coders_helper_spends_its_credits_and_only_reads(tmp_path):
    def costing(tokens, block):
        return nessi.AssistantMessage([block], usage=nessi.Usage(tokens, 0))

    provider = Scripted(
        costing(10, Scripted.call("explore", task="Where?")), costing(95, nessi.Text("Here."))
    )
    budget = nessi.Budget(100)
    with pytest.raises(nessi.LoopError) as caught:
        await coder(tmp_path, provider).run("Go.", credits=budget)
    assert (caught.value.result.reason, budget.remaining()) == ("no_credits", -5)
    assert caught.value.result.aggregate.turns[0].tool_calls[0].result == "Here."
    assert [spec.name for spec in provider.requests[1].tools] == ["list_files", "read_file"]


async def test_coder_compacts_a_long_job(tmp_path):
    (tmp_path / "big.txt").write_text("word " * 1000)
    reads = iter(range(8))

    def reply(request):
        if not request.tools:
            return "I have read big.txt."
        return "Done." if next(reads, None) is None else Scripted.call("read_file", path="big.txt")

    provider = Scripted(reply, repeat=True, context_window=8000)
    assert (await coder(tmp_path, provider).run("Go.")).text == "Done."
    assert "I have read big.txt." in provider.requests[-1].messages[0].text
    assert max(nessi.ai.estimate_tokens(request.messages) for request in provider.requests) < 8000
