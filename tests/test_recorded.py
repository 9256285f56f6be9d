import asyncio

import pytest
from pydantic import BaseModel

import nessi
from nessi import ai
from nessi.testing import Recorded, Scripted
from tests.support.server import Server, chat, chat_call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "test.json"


async def weather(city: str) -> str:
    """Tell the weather."""
    return "sunny"


async def test_a_conversation_replays_without_server_or_key_although_its_ids_differ(path):
    async def talk(provider):
        agent, store = nessi.Agent(provider, tools=[weather]), nessi.MemoryStore()
        events = [event for text in ("Ulm?", "Rom?") async for event in agent.run(text, store=store)]
        return [event.type for event in events], events[-1].text, events[-1].aggregate.usage

    # The second and third call have a used id, so each run makes one up.
    calls = [
        chat(chat_call("weather", arguments)) for arguments in ({"city": "Ulm"}, "{oops", {"city": "Rom"})
    ]
    async with Server(calls[0], chat("Sunny."), *calls[1:], chat("Also sunny.")) as server:
        live = ai.vllm("m", base_url=server.url, api_key="a-secret-key", rates=ai.Rates(2, 3))
        first = await talk(Recorded(path, live))
    assert (first[1], first[2].credits_used) == ("Also sunny.", 3 * (10 * 2 + 5 * 3))
    assert await talk(Recorded(path)) == await talk(Recorded(path, "openai:m")) == first
    assert "a-secret-key" not in path.read_text()


async def test_tools_may_finish_in_another_order(path):
    async def run(provider, slow):
        async def work(name: str) -> str:
            """Work."""
            await asyncio.sleep(0.02 if name == slow else 0)
            return name

        return (await nessi.Agent(provider, tools=[nessi.tool(work, parallel=True)]).run("Go")).text

    await run(Recorded(path, Scripted([Scripted.call("work", name=name) for name in "ab"], "Done.")), "a")
    assert await run(Recorded(path), "b") == "Done."


async def test_sub_agents_replay_too(path):
    async def run(provider):
        scout = nessi.Agent(provider, agent_id="scout", description="Looks out.", tools=[weather])
        return (await nessi.Agent(provider, tools=[scout.as_tool()]).run("Go")).text

    calls = Scripted.call("scout", task="Ulm?"), Scripted.call("weather", city="Ulm")
    await run(Recorded(path, Scripted(*calls, "Sunny.", "Done.")))
    assert await run(Recorded(path)) == "Done."


class City(BaseModel):
    name: str


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_typed_loops_replay_in_any_order_from_a_file_that_an_editor_saved(path, native, encoding):
    async def run(provider, names):
        results = await asyncio.gather(
            *(nessi.Agent(provider).structured(name, output=City) for name in names)
        )
        return [result.output.name for result in results]

    def echo(request):
        return City(name=request.messages[0].text).model_dump_json()

    names = ["Köln", "Rio", "東京"]
    await run(Recorded(path, Scripted(echo, repeat=True, native_formats=native)), names)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert await run(Recorded(path), names[::-1]) == names[::-1]


async def test_every_kind_of_block_is_kept(path):
    blocks = [
        ai.Thinking("Hm.", signature="c2ln"),
        ai.VendorBlock("search", {"query": "x"}),
        ai.Text("Look.", [ai.Citation("https://x.test")]),
        ai.File.from_bytes(b"\x89PNG"),
        ai.ToolCall("c1", "weather", {"city": "Ulm"}),
    ]
    message = ai.AssistantMessage(blocks, response_id="r1", response_model="m-1")
    original = await Scripted(message).complete("Go")
    await Recorded(path, Scripted(message, context_window=900)).complete("Go")
    assert await Recorded(path).complete("Go") == original
    assert Recorded(path).context_window == 900


@pytest.mark.parametrize(
    ("text", "options", "shown"),
    [
        ("word " * 99 + "Rom?", {}, ["messages[0].content[0].text", 'word Ulm?"', 'word Rom?"']),
        ("Hi", {"system_prompt": "Be brief."}, ["system_prompt", "recorded: nothing", "Be brief."]),
        ("Hi", {"tools": [weather]}, ["at tools", "weather"]),
    ],
    ids=["text", "prompt", "tools"],
)
async def test_a_request_that_differs_fails_and_shows_where(path, text, options, shown):
    recorder = Recorded(path, Scripted("1", "2"))
    await recorder.complete("Hi")
    await recorder.complete("word " * 99 + "Ulm?")
    with pytest.raises(nessi.LoopError) as caught:
        await nessi.Agent(Recorded(path, Scripted("Not asked.")), **options).run(text)
    assert [each for each in shown if each not in str(caught.value)] == []


async def test_equal_requests_get_their_outcomes_in_turn_and_no_more(path):
    for provider in (Scripted(ai.ProviderError("Down", status=503), "1", "2"), None):
        model = Recorded(path, provider)
        with pytest.raises(ai.ProviderError, match="Down"):
            await model.complete("Go")
        assert [(await model.complete("Go")).text for _ in "12"] == ["1", "2"]
    with pytest.raises(ai.ProviderError, match="more often"):
        await model.complete("Go")


async def test_a_missing_key_leaves_no_recording(path):
    with pytest.raises(ai.ProviderError):
        await Recorded(path, Scripted(ai.ProviderError("no API key", reason="auth"))).complete("Go")
    with pytest.raises(FileNotFoundError, match="Pass a provider"):
        Recorded(path)


async def test_secrets_and_files_in_a_request_stay_out_of_the_recording(path):
    def ask(model, token, content):
        tool = ai.VendorTool({"type": "mcp", "headers": {"Authorization": token}})
        message = ai.UserMessage([ai.File.from_bytes(content)])
        return model.complete([message], tools=[tool], extra_body={"api_key": token})

    await ask(Recorded(path, Scripted("Hi")), "hunter2", b"%PDF-" * 9999)
    assert "hunter2" not in path.read_text() and path.stat().st_size < 2000
    assert (await ask(Recorded(path), "", b"%PDF-" * 9999)).text == "Hi"
    with pytest.raises(ai.ProviderError, match=r"content\[0\]\.data"):
        await ask(Recorded(path), "", b"%PDF-")


def test_another_file_is_neither_read_nor_overwritten(tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(ValueError, match=r"notes\.json is not a recording"):
        Recorded(path, Scripted())
