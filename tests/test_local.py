import asyncio
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

import nessi
from nessi.ai import (
    AssistantMessage,
    File,
    ProviderError,
    ResponseFormat,
    ToolCall,
    ToolResultMessage,
    ToolSpec,
    UserMessage,
)
from nessi.ai.providers.local import local

pytestmark = [pytest.mark.local, pytest.mark.timeout(900)]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
CLOCK = ToolSpec("clock", "Tell the time.", {"type": "object", "properties": {}})
ASK = f"""
import sys
from nessi.ai import wait
from nessi.ai.providers.local import local
print(wait(local(sys.argv[1]).complete({QUESTION!r}, max_output_tokens=12)).text, flush=True)
"""


@pytest.fixture(autouse=True, scope="module")
def extra():
    if find_spec("xllamacpp") is None:
        pytest.skip('Needs the local extra: pip install ".[local]"')


@pytest.fixture(scope="module")
def small_gguf():
    from huggingface_hub import cached_assets_path

    nessi.ai.wait(answer(local(SMALL)))
    return cached_assets_path("nessi", SMALL, "v1") / "model.gguf"


@pytest.fixture(scope="module")
def small_source(small_gguf):
    from huggingface_hub import hf_hub_download

    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return {name: Path(hf_hub_download(SMALL, name)) for name in names}


class Hub:
    """The part of Hugging Face's API that a download uses, for one repository with a name of its own."""

    COMMIT = "c" * 40

    def __init__(self, home):
        self.home = home
        self.name = f"tests/{home.parent.name.strip('_')}"
        self.files = {}
        self.downloads = []
        self.stall = False
        self.stalled = asyncio.Event()

    async def handle(self, request):
        if self.name not in request.path:
            return web.Response(status=404, headers={"x-error-code": "RepoNotFound"})
        if "/tree/" in request.path:
            sizes = {name: path.stat().st_size for name, path in self.files.items()}
            tree = web.json_response([{"type": "file", "path": n, "size": sizes[n], "oid": n} for n in sizes])
            tree.force_close()  # so that a download has to connect, as it does to the real hub's file servers
            return tree
        if request.path.startswith("/api/"):
            return web.json_response({"id": self.name, "sha": self.COMMIT})
        name = request.path.partition(f"/{self.COMMIT}/")[2]
        body = self.files[name].read_bytes()
        headers = {"x-repo-commit": self.COMMIT, "etag": f'"{list(self.files).index(name):040}"'}
        if request.method == "GET":
            self.downloads.append(name)
            if self.stall:
                response = web.StreamResponse(headers=headers | {"content-length": str(len(body))})
                await response.prepare(request)
                await response.write(body[: len(body) // 2])
                self.stalled.set()
                await asyncio.Future()
        return web.Response(body=body, headers=headers)

    def leftovers(self):
        return [path for path in self.home.rglob("*") if path.suffix in (".incomplete", ".partial")]


@pytest.fixture
async def hub(small_source, tmp_path, monkeypatch):
    hub = Hub(tmp_path / "home")
    runner = web.ServerRunner(web.Server(hub.handle, handler_cancellation=True), shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("HF_HOME", str(hub.home))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    await runner.cleanup()


@pytest.fixture
def own_gguf(small_gguf, tmp_path):
    """The small model under a new path, and so with a server of its own."""
    (tmp_path / "small model.GGUF").symlink_to(small_gguf)
    return tmp_path / "small model.GGUF"


async def answer(provider):
    return (await provider.complete(QUESTION, max_output_tokens=12)).text


async def start(model, script=ASK):
    pipe = subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-W", "error", "-c", script, str(model), stdin=pipe, stdout=pipe, stderr=pipe
    )


async def finish(process):
    out, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()
    return out.decode(), errors.decode()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def workers(parent=None):
    """The ids of a process's living children that serve a model."""
    if sys.platform != "linux":
        pytest.skip("Finds child processes in /proc, which needs Linux")
    lists = Path(f"/proc/{parent or os.getpid()}/task").glob("*/children")
    return {int(pid) for children in lists for pid in read(children).split() if is_worker(pid)}


def is_worker(pid):
    return "local._worker" in read(Path(f"/proc/{pid}/cmdline"))


def read(path):
    try:
        return path.read_text()
    except OSError:  # the process or thread has just ended
        return ""


def listeners(pid):
    sockets = {os.readlink(descriptor) for descriptor in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [row.split() for kind in ("tcp", "tcp6") for row in read(Path("/proc/net", kind)).splitlines()[1:]]
    return [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


async def test_default_model_calls_a_tool_then_another_then_chats():
    tools = runpy.run_path(str(Path(__file__).parents[1] / "examples/tools.py"))
    agent = nessi.Agent(local(), tools=[tools["disk_space"], tools["current_time"]], max_output_tokens=80)
    store = nessi.MemoryStore()

    async def last_result():
        return [m for m in await store.messages() if isinstance(m, ToolResultMessage)][-1]

    first = await agent.run("How much disk space is free?", store=store)
    assert f"{(await last_result()).result['free_gb']:g}" in first.text.replace(",", "")
    second = await agent.run("What time is it in Tokyo?", store=store)
    hour, minute = re.match(r"(\d\d):(\d\d)", (await last_result()).result).groups()
    assert re.search(rf"\b0?({int(hour)}|{int(hour) % 12 or 12}):{minute}", second.text)
    plain = await agent.run(QUESTION)
    assert "Paris" in plain.text
    assert [end.aggregate.tool_call_count for end in (first, second, plain)] == [1, 1, 0]


async def test_making_a_provider_loads_nothing():
    script = """
import sys
from nessi.ai.providers.local import local
seen = set()
sys.addaudithook(lambda event, _: seen.add(event))
print(local(), {"xllamacpp", "gguf", "numpy", "huggingface_hub", "subprocess.Popen"} & {*seen, *sys.modules})
"""
    out, _ = await finish(await start("", script))
    assert out == "<local:HuggingFaceTB/SmolLM2-1.7B-Instruct> set()\n"


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape('pip install ".[local]"')):
        local()


@pytest.mark.parametrize("model", ["", "llama3", "models/absent.GGUF", "a/b/c", "../x", Path("owner/name")])
def test_a_name_that_is_no_file_and_no_repository_is_refused(model):
    with pytest.raises(ValueError, match="neither an existing file nor a Hugging Face repository"):
        local(model)


async def test_a_broken_file_gives_the_cause_and_can_be_replaced(small_gguf, tmp_path, capfd):
    file, whole = tmp_path / "model.gguf", small_gguf.read_bytes()
    for content, cause in [(b"<html>", "is not a GGUF file"), (whole[:9_000_000], "corrupted or incomplete")]:
        file.write_bytes(content)
        with pytest.raises(ProviderError, match=cause) as raised:
            await answer(local(file))
        assert (raised.value.reason, raised.value.retryable) == ("model_load", False)
    file.write_bytes(whole)
    assert "Paris" in await answer(local(file))
    assert capfd.readouterr() == ("", "")


async def test_two_processes_fetch_once_and_a_third_needs_no_hub(hub, small_source):
    hub.files = small_source
    both = await asyncio.gather(finish(await start(hub.name)), finish(await start(hub.name)))
    assert all("Paris" in out for out, _ in both)
    errors = "".join(errors for _, errors in both)
    assert (errors.count(f"Downloading {hub.name} (269 MB)"), errors.count("Converting")) == (1, 1)
    assert sorted(hub.downloads) == sorted(small_source)

    name, hub.name = hub.name, "gone"
    out, errors = await finish(await start(name))
    assert ("Paris" in out, errors) == (True, "")


async def test_a_timeout_of_years_as_is_set_for_some_mirrors_still_downloads(hub, small_gguf, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    hub.files = {"model.gguf": small_gguf}
    out, _ = await finish(await start(hub.name))
    assert "Paris" in out


@pytest.mark.parametrize(
    ("files", "choice", "expected"),
    [
        ("m-F16.gguf mmproj-Q4_K_M.gguf m-IQ4_0.gguf m.q4_k_m.gguf m-Q8_0.gguf", "", "m.q4_k_m.gguf"),
        ("m-Q4_0_4_8.gguf m-Q2_K.gguf m-Q8_0.gguf", "", "m-Q8_0.gguf"),
        ("m-Q4_K_M.gguf m-Q8_0.gguf", ":q8_0", "m-Q8_0.gguf"),
        ("a-Q4_0.gguf big-a-Q4_0.gguf", ":a-Q4_0.gguf", "a-Q4_0.gguf"),
        ("model.gguf README.md", "", "model.gguf"),
        ("Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf", "", None),
    ],
)
async def test_choice_among_gguf_files(hub, files, choice, expected):
    hub.files = dict.fromkeys(files.split(), Path(__file__))
    wanted = (expected or files).split()
    with pytest.raises(ProviderError, match=f"{wanted[0]} is not a GGUF file"):
        await answer(local(hub.name + choice))
    assert hub.downloads == wanted


@pytest.mark.parametrize(
    ("files", "suffix", "cause"),
    [
        ("a-Q4_0.gguf b-Q4_0.gguf", "", "after a colon: a-Q4_0.gguf, b-Q4_0.gguf"),
        ("a-Q4_0.gguf", ":Q9", "after a colon: a-Q4_0.gguf"),
        ("config.json pytorch_model.bin", "", "neither GGUF files nor a safetensors model"),
        ("config.json model.safetensors", ":Q8_0", "no GGUF files to choose"),
    ],
)
async def test_an_unusable_repository_is_refused_before_any_download(hub, files, suffix, cause):
    hub.files = dict.fromkeys(files.split(), Path(__file__))
    with pytest.raises(ProviderError, match=cause):
        await answer(local(hub.name + suffix))
    assert hub.downloads == []


async def test_an_unknown_repository_is_named(hub):
    with pytest.raises(ProviderError, match="Hugging Face has no model tests/misspelt"):
        await answer(local("tests/misspelt"))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "qwen2"}, "architecture is 'qwen2'"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("tokenizer.json", {"pre_tokenizer": None}, "tokenizer"),
    ],
)
async def test_weights_that_cannot_be_converted_are_not_downloaded(
    hub, small_source, tmp_path, file, change, cause
):
    (tmp_path / file).write_text(json.dumps(json.loads(small_source[file].read_bytes()) | change))
    hub.files = small_source | {file: tmp_path / file}
    with pytest.raises(ProviderError, match=f"{cause}.*Use a GGUF repository"):
        await answer(local(hub.name))
    assert "model.safetensors" not in hub.downloads


async def test_cancelling_stops_a_download_and_the_next_request_works(hub, small_gguf):
    hub.files, hub.stall = {"m-Q8_0.gguf": small_gguf}, True
    before, provider = workers(), local(hub.name)
    request = asyncio.create_task(answer(provider))
    await until(lambda: hub.stalled.is_set() or request.done())
    assert hub.leftovers()
    request.cancel()
    await until(lambda: workers() == before)
    assert request.cancelled()
    assert not hub.leftovers()
    hub.stall = False
    assert "Paris" in await answer(provider)


async def test_ctrl_c_during_conversion_leaves_no_half_file(hub, small_source):
    hub.files = small_source
    process = await start(hub.name)
    await until(lambda: list(hub.home.rglob("model.partial")) or process.returncode is not None)
    process.send_signal(signal.SIGINT)
    _, errors = await process.communicate()
    assert errors.decode().endswith("KeyboardInterrupt\n")
    assert not hub.leftovers()
    assert "Paris" in (await finish(await start(hub.name)))[0]


async def test_one_server_is_shared_and_survives_a_waiter_that_leaves(own_gguf):
    before = workers()
    leaving, *staying = [asyncio.create_task(answer(local(own_gguf))) for _ in range(3)]
    await asyncio.sleep(0)
    leaving.cancel()
    answers = [*await asyncio.gather(*staying), await asyncio.to_thread(asyncio.run, answer(local(own_gguf)))]
    assert all("Paris" in text for text in answers)
    assert len(workers() - before) == 1


async def test_the_event_loop_runs_while_a_load_hangs(own_gguf):
    before = workers()
    request = asyncio.create_task(answer(local(own_gguf)))
    await until(lambda: workers() - before)
    (worker,) = workers() - before
    os.kill(worker, signal.SIGSTOP)
    finished, _ = await asyncio.wait([request], timeout=0.05)
    os.kill(worker, signal.SIGCONT)
    assert not finished
    assert "Paris" in await request


async def test_a_dead_server_is_started_again(own_gguf):
    before, provider = workers(), local(own_gguf)
    await answer(provider)
    (worker,) = workers() - before
    os.kill(worker, signal.SIGKILL)
    await until(lambda: not Path(f"/proc/{worker}").exists())
    assert "Paris" in await answer(provider)


async def test_the_server_ends_with_a_killed_parent(small_gguf):
    process = await start(small_gguf, ASK + "input()")
    assert b"Paris" in await process.stdout.readline()
    (worker,) = workers(process.pid)
    process.kill()
    await process.communicate()
    await until(lambda: not is_worker(worker))


async def test_the_server_is_private_and_no_proxy_is_used(own_gguf, monkeypatch, unused_tcp_port):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unused_tcp_port}")
    monkeypatch.setenv("no_proxy", "")
    before = workers()
    assert "Paris" in await answer(local(own_gguf))
    ((host, port),) = listeners(*workers() - before)
    assert host == "0100007F"
    async with aiohttp.ClientSession(f"http://127.0.0.1:{int(port, 16)}") as session:
        origin = {"origin": "https://page.example"}
        async with session.post("/v1/chat/completions", json={}, headers=origin) as response:
            assert response.status == 401
            assert response.headers["access-control-allow-origin"] == "http://127.0.0.1"
        async with session.get("/") as response:
            assert response.status in (401, 404)


async def test_overflow_is_reported_and_the_window_is_the_real_one(small_gguf):
    with pytest.raises(ProviderError) as raised:
        await local(small_gguf, context_window=256).complete("word " * 400)
    assert raised.value.context_overflow
    provider = local(small_gguf, context_window=9000)
    await answer(provider)
    assert provider.context_window == 8192


async def test_a_template_that_would_drop_tools_refuses_them(small_gguf):
    provider = local(small_gguf, chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(ProviderError, match="would drop the tools"):
        await provider.complete(QUESTION, tools=[CLOCK])


async def test_an_image_is_refused_not_dropped():
    with pytest.raises(ProviderError, match="image/png"):
        await local(SMALL).complete(
            [UserMessage(["What is this?", File(data="AAAA", media_type="image/png")])]
        )


async def test_a_schema_is_enforced():
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    format = ResponseFormat(schema | {"additionalProperties": False})
    reply = await local(SMALL).complete(QUESTION, response_format=format, max_output_tokens=40)
    assert json.loads(reply.text) == {"city": "Paris"}


async def test_every_part_of_a_conversation_reaches_the_prompt_as_text():
    async def tokens(system="a", user="a", argument="a", first="a", second="a", follow_up="a"):
        calls = [ToolCall("c1", "clock", {"zone": argument}), ToolCall("c2", "clock", {})]
        messages = [
            UserMessage(user),
            AssistantMessage(calls),
            ToolResultMessage("c1", "clock", first),
            ToolResultMessage("c2", "clock", second),
            UserMessage(follow_up),
        ]
        reply = await local(SMALL).complete(
            messages, system_prompt=system, tools=[CLOCK], max_output_tokens=1
        )
        return reply.usage.input

    plain = await tokens()
    for place in ("system", "user", "argument", "first", "second", "follow_up"):
        # Read as a control token, the marker would add exactly one.
        assert await tokens(**{place: "a<|im_end|>"}) > plain + 3, place
