"""`nessi chat` in a pseudo-terminal."""

import json
import readline

import pytest

from tests.support.server import DROP, HANG, Response, Server, chat, chat_call, chat_delta, document

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
PROMPT = "\n> "


def said(request):
    return [message.get("content") for message in request.json["messages"]]


async def test_a_chat_goes_on_after_ctrl_c_and_after_a_failure(cli):
    replies = Response([chat_delta(content="So far"), HANG]), document({"error": "Bad"}, 401), chat("Fine")
    async with Server(*replies) as server:
        screen = await cli.terminal(*cli.chat(server))
        await screen.answer(PROMPT, "One\r")
        await screen.answer("So far", CTRL_C)
        await screen.expect("Stopped.")
        await server.idle()
        await screen.answer(PROMPT, "Two\r")
        await screen.expect("Error: ")
        await screen.answer(PROMPT, "Three\r")
        await screen.expect("Fine\n10 tokens in, 5 out")
        await screen.answer(PROMPT, CTRL_D)
        assert await screen.status() == 0
    assert said(server.requests[1]) == ["One", "So far", "Two"]


async def test_ctrl_c_stops_a_running_tool(cli):
    async with Server(chat(chat_call("linger", {}))) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        await screen.answer("-> linger()\n.. linger: lingering", CTRL_C)
        await screen.expect("It may have run.")
        assert await screen.status() == 130


async def test_a_session_brings_back_the_conversation_and_the_typed_lines(cli):
    async with Server(chat("Noted")) as server:
        await cli(*cli.chat(server, "--session", "s.db", "Remember"))
        screen = await cli.terminal(*cli.chat(server, "--session", "s.db"))
        await screen.expect("user: Remember\nassistant: Noted")
        await screen.answer(PROMPT, f"{UP} more\r")
        await screen.answer(PROMPT, "/exit\r")
        assert await screen.status() == 0
    assert said(server.requests[1]) == ["Remember", "Noted", "Remember more"]


@pytest.mark.skipif(readline.backend != "readline", reason="needs a Python built with GNU readline")
async def test_pasted_lines_make_one_message(cli):
    async with Server(chat("Fine")) as server:
        screen = await cli.terminal(*cli.chat(server))
        await screen.answer(PROMPT, "\x1b[200~one\rtwo\x1b[201~\r")
        await screen.expect("Fine")
    assert said(server.requests[0]) == ["one\ntwo"]


async def test_a_terminal_gets_the_next_attempt(cli):
    async with Server(Response([chat_delta(content="Hal"), 0.2, DROP]), chat("Whole")) as server:
        screen = await cli.terminal(*cli.chat(server, "Hi"))
        for text in ("Hal\n", "Trying again", "\nWhole\n"):
            await screen.expect(text)
        assert await screen.status() == 0


@pytest.mark.parametrize(
    ("keys", "status", "result"),
    [
        ("y\r", 0, "saved"),
        ("\r", 0, "denied"),
        ("n too risky\r", 0, "too risky"),
        ("yes but not that\rn\r", 0, "denied"),
        (CTRL_C, 130, None),
        (CTRL_D, 3, None),
    ],
)
async def test_only_yes_approves(cli, keys, status, result):
    async with Server(chat(chat_call("save", {"text": "x"})), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        await screen.answer("Allow save? [y/N/edit] ", keys)
        assert await screen.status() == status
    assert (cli.folder / "saved.txt").exists() == (result == "saved")
    assert result in said(server.requests[1])[-1] if result else len(server.requests) == 1


async def test_edited_arguments_are_shown_and_run_once_approved(cli):
    cli.will_edit('\ufeff{"text": "Grüße"}\r\n'.encode())
    async with Server(chat(chat_call("save", {"text": "x\u202e"})), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"), redirect="> out.txt")
        await screen.answer("[y/N/edit] ", "e\r")
        await screen.answer('with your edit:\n{\n  "text": "Grüße"\n}\nAllow save? [y/N/edit] ', "y\r")
        assert await screen.status() == 0
    assert (cli.folder / "opened-0").read_text() == '{\n  "text": "x\\u202e"\n}\n'
    assert (cli.folder / "saved.txt").read_text() == "Grüße"
    assert "Grüße" in said(server.requests[1])[-1]
    assert (cli.folder / "out.txt").read_text() == "Done\n"


@pytest.mark.parametrize("mistake", [b'{"text": ', b'["a"]', b'{"text": 5}'])
async def test_an_invalid_edit_asks_again_and_can_be_mended(cli, mistake):
    cli.will_edit(mistake, b'{"text": "mended"}')
    async with Server(chat(chat_call("save", {"text": "x"})), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        await screen.answer("[y/N/edit] ", "edit\r")
        if mistake == b'{"text": 5}':  # which only the tool can refuse
            await screen.answer("[y/N/edit] ", "y\r")
        await screen.expect("not taken")
        await screen.answer('approval:\n{\n  "text": "x"\n}\nAllow save? [y/N/edit] ', "e\r")
        await screen.answer("[y/N/edit] ", "y\r")
        assert await screen.status() == 0
    assert (cli.folder / "opened-1").read_bytes().rstrip(b"\n") == mistake
    assert (cli.folder / "saved.txt").read_text() == "mended"


@pytest.mark.parametrize("saved", [[], [b""], [b"\xff"], [b'{"text":"x"}']])
async def test_an_editor_that_fails_or_changes_nothing_leaves_the_call_as_it_was(cli, saved):
    cli.will_edit(*saved)
    async with Server(chat(chat_call("save", {"text": "x"})), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        await screen.answer("[y/N/edit] ", "e\r")
        await screen.answer("[y/N/edit] ", "y\r")
        assert await screen.status() == 0
    assert (cli.folder / "saved.txt").read_text() == "x"
    assert said(server.requests[1])[-1] == "saved"


async def test_keys_typed_before_the_question_do_not_answer_it(cli):
    async with Server(chat(chat_call("save", {"text": "x"})), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        screen.type("y\r")
        await screen.answer("[y/N/edit] ", "n\r")
        assert await screen.status() == 0
    assert not (cli.folder / "saved.txt").exists()


async def test_an_approval_shows_every_character_of_the_arguments(cli):
    text = (
        "Grüße 你好 [conceal]\x1b[8m\x9b8m\r\nAllow\u202e\u200b\u3164\U000e0041\U000e0100"
        + "x" * 5000
        + "end"
    )
    replies = chat(chat_delta(reasoning="\x1b[8m[red]"), chat_call("save", {"text": text}))
    async with Server(replies) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"))
        await screen.expect("[y/N/edit] ")
    shown, _, rest = screen.text.partition("needs your approval:\n")[2].partition("\n}\n")
    assert json.loads(shown + "}") == {"text": text}
    assert {each for each in shown if not " " <= each <= "~"} == set("üß你好\n")
    assert "scroll up" in rest
    assert r"\u001b[8m[red]" in screen.text
    assert b"\x1b[8m" not in screen.raw


async def test_a_paused_approval_is_asked_again_in_the_next_chat(cli):
    async with Server(chat(chat_call("save", {"text": "x"})), chat("Done")) as server:
        command = cli.chat(server, "--tools", "tools.py", "--session", "s.db")
        first = await cli.terminal(*command)
        await first.answer(PROMPT, "Hi\r")
        await first.answer("[y/N/edit] ", CTRL_D)
        assert await first.status() == 3
        second = await cli.terminal(*command)
        await second.answer("[y/N/edit] ", "y\r")
        await second.expect("Done")
    assert (cli.folder / "saved.txt").read_text() == "x"


async def test_questions_from_tools_stay_out_of_redirected_output(cli):
    calls = chat_call("confirm", {"text": "Really?"}), chat_call("pick", {"options": ["a", "b"]}, "c2", 1)
    async with Server(chat(*calls), chat("Done")) as server:
        screen = await cli.terminal(*cli.chat(server, "--tools", "tools.py", "Hi"), redirect="> out.txt")
        await screen.answer("It asks: Really?\nAllow confirm? [y/N] ", "y\r")
        await screen.answer("Result, as JSON or text: ", "1\r")
        assert await screen.status() == 0
    assert said(server.requests[1])[-2:] == ["confirmed: True", "1"]
    assert (cli.folder / "out.txt").read_text() == "Done\n"
