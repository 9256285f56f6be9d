"""The page, in headless Chromium: a conversation from its first message to its deletion."""

import asyncio
from urllib.parse import urlsplit

import nessi
from nessi import Agent, ai
from nessi.testing import Scripted
from tests.support.server import Server, document
from tests.web.browser import IN_CHROMIUM, PNG, chat, click, expect, idle, named, second_tab, send
from tests.web.harness import Dictated, served

pytestmark = IN_CHROMIUM

REFUND = Scripted.call("refund", order=7)


async def test_an_answer_streams_through_a_reload_and_a_dropped_line(page, database):
    model = Dictated()
    async with chat(page, Agent(model), database) as client:
        await send(page, "Count")
        model.say("**one** ")
        await expect(page.locator(".answer strong")).to_have_text("one")
        await page.reload()
        model.say("two ")
        await expect(page.locator(".answer")).to_have_text("one two")
        client.drop_connections()
        model.say("three")
        await expect(page.locator(".answer")).to_have_text("one two three")
        model.say(end=True)
        await expect(page.locator(".summary")).to_contain_text("10 tokens in, 5 out")
        await expect(page.locator(".user, .answer")).to_have_text(["Count", "one two three"])


async def test_approve_after_a_reload_and_deny(page, database, refund, refunded):
    model = Scripted(
        [nessi.Thinking("A refund."), REFUND], "Done.", Scripted.call("refund", order=8), "Not done."
    )
    async with chat(page, Agent(model, tools=[refund]), database):
        await send(page, "Refund 7")
        await expect(page.locator(".request")).to_contain_text('"order": 7')
        await page.reload()
        await click(page, "Approve")
        await expect(page.locator(".summary")).to_contain_text("waiting")
        await expect(page.locator(".answer")).to_have_text("Done.")
        await expect(page.get_by_text("A refund.")).to_be_hidden()
        await page.locator(".call summary").click()
        await expect(page.get_by_text("Refunded order 7.")).to_be_visible()
        await expect(page.locator("#send")).to_have_text("Send")
        await send(page, "And 8")
        await page.get_by_label("Reason").fill("Too much.")
        await click(page, "Deny")
        await expect(page.locator(".answer")).to_have_text(["Done.", "Not done."])
        await expect(page.locator(".state")).to_have_text(["done", "denied"])
        assert refunded == [7]
        assert "Too much." in model.requests[-1].messages[-1].result["error"]


async def test_steer_and_stop(page, database):
    model = Dictated()
    async with chat(page, Agent(model), database):
        await send(page, "Count")
        model.say("one")
        await expect(page.locator(".answer")).to_have_text("one")
        for text in ("In German", "Faster"):
            async with page.expect_response("**/steer"):
                await send(page, text)
            await expect(page.locator(".unsent")).to_contain_text("Queued")
            if text == "In German":
                model.say(None, "eins")
                await expect(page.locator(".answer")).to_have_text(["one", "eins"])
        await page.keyboard.press("Escape")
        await expect(page.locator(".note")).to_have_text("Stopped.")
        await page.reload()
        await expect(page.locator(".user p, .answer")).to_have_text(
            ["Count", "one", "In German", "eins", "Faster"]
        )
        await click(page, "Use again")
        await expect(page.locator("#input")).to_have_value("Faster")


async def test_stop_while_an_approval_waits(page, database, refund):
    async with chat(page, Agent(Scripted(REFUND), tools=[refund]), database):
        await send(page, "Refund 7")
        await expect(page.locator(".request")).to_be_visible()
        await click(page, "Stop")
        await expect(page.locator(".state")).to_have_text("not run")
        await expect(page.locator(".outcome")).to_have_text("No longer open")
        await expect(named(page, "Approve")).to_have_count(0)


async def test_after_a_restart_continue_gives_one_answer(page, database):
    model = Dictated()
    async with chat(page, Agent(model), database) as client:
        await send(page, "Count")
        model.say("one")
        await expect(page.locator(".answer")).to_have_text("one")
    async with served(
        Agent(Scripted("two")), database, urlsplit(client.url).port, user=lambda request: "ada"
    ):
        await named(page, "Continue").dblclick(delay=50)
        await idle(page)
        await expect(page.locator(".answer, .note, #problem:visible")).to_have_text(["two"])
        await page.reload()
        await expect(page.locator(".answer, .note")).to_have_text(["two"])


async def test_models_and_tools_text_stays_text(page, database):
    async with Server(document({})) as elsewhere:
        url = elsewhere.url
        lines = [
            "<script>window.ran = 1</script>",
            f'<img src="{url}/a.png" onerror="window.ran = 1">',
            f'<iframe src="{url}"></iframe><link rel="stylesheet" href="{url}/a.css">',
            "[one](javascript:window.ran=1) [two](JaVaScRiPt:alert(1)) [three](data:text/html,x) [four](//host/x)",
        ]
        text = "\n\n".join([*lines, f"![picture]({url}/b.png)"])

        @nessi.tool(needs_approval=True)
        def echo(text: str) -> str:
            return text

        model = Scripted([nessi.Thinking(text), text, Scripted.call("echo", text=text + "\u202e")], text)
        async with chat(page, Agent(model, tools=[echo]), database):
            await send(page, text)
            await expect(page.locator(".request pre")).to_contain_text("\\u{202e}")
            await click(page, "Approve")
            await expect(page.locator(".answer").nth(1).locator("p")).to_have_text([*lines, "picture"])
            await expect(page.locator(".call pre").nth(1)).to_contain_text(lines[1])
            await expect(page.locator("#conversations a")).to_contain_text(lines[0])
            await expect(
                page.locator(":is(#transcript, #conversations) :is(script, img, iframe, link)")
            ).to_have_count(0)
            links = await page.locator("#transcript a").evaluate_all("links => links.map(link => link.href)")
            assert all(link.startswith(url) for link in links) and f"{url}/b.png" in links
            assert await page.evaluate("window.ran") is None
        assert elsewhere.connections == 0


async def test_conversations_on_a_narrow_screen(page, database):
    agent = Agent(Scripted("A" * 300 + "\n```\n" + "B" * 300, "Two."))
    await page.set_viewport_size({"width": 360, "height": 640})
    async with chat(page, agent, database):
        await send(page, "First")
        await expect(page.locator(".summary")).to_be_visible()
        assert await page.evaluate("() => document.getElementById('scroller').scrollWidth") <= 360
        await page.keyboard.press("Control+Shift+O")
        await send(page, "Second")
        await expect(page.locator(".answer")).to_have_text("Two.")
        await click(page, "Conversations")
        await page.get_by_role("link", name="First").click()
        await expect(page.locator(".user")).to_have_text("First")
        page.once("dialog", lambda dialog: asyncio.ensure_future(dialog.accept()))
        await click(page, "Delete")
        await expect(page.locator("#conversations a")).to_have_text(["Second"])


async def test_the_token_comes_from_the_link_and_a_refused_message_is_kept(page, database):
    def user(request):
        return "ada" if request.headers.get("authorization") == "Bearer t0ken" else None

    async with served(Agent(Scripted("Hello.")), database, user=user) as client:
        response = await page.goto(client.url)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        await send(page, "Hi")
        await expect(page.get_by_role("alert")).to_contain_text("Sign in")
        await expect(page.locator("#input")).to_have_value("Hi")
        await page.goto(f"{client.url}#token=t0ken")
        await click(page, "Send")
        await expect(page.locator(".answer")).to_have_text("Hello.")
        assert "t0ken" not in page.url


async def test_a_token_that_another_server_left_does_not_lock_the_user_out(page, database):
    def user(request):
        return None if "authorization" in request.headers else "ada"

    async with served(Agent(Scripted("Hello.")), database, user=user) as client:
        await page.goto(f"{client.url}#token=old")
        await send(page, "Hi")
        await expect(page.locator(".answer")).to_have_text("Hello.")


async def test_a_link_cannot_sign_the_user_of_a_site_in_as_somebody_else(page, database):
    def user(request):
        return request.headers.get("authorization", "ada")

    async with served(Agent(Scripted("Hello.")), database, user=user) as client:
        await page.goto(f"{client.url.replace('127.0.0.1', 'shop.test')}#token=bob")
        await send(page, "A secret")
        await expect(page.locator(".answer")).to_have_text("Hello.")
        assert [each.id.split("/")[1] for each in await database.sessions()] == ["ada"]


async def test_what_is_approved_and_answered_is_exact(page, database, refund):
    number, pick = 2**53 + 1, nessi.Tool.from_schema({}, name="pick")
    model = Scripted(
        Scripted.call("refund", order=number), Scripted.call("pick", to="a\u3164\U000e0101b"), "Done."
    )
    async with chat(page, Agent(model, tools=[refund, pick]), database):
        await send(page, "Refund it")
        await expect(page.locator(".request")).to_contain_text(f'"order": {number}')
        await click(page, "Approve")
        await expect(page.locator(".request").nth(1)).to_contain_text(r"a\u{3164}\u{e0101}b")
        await page.get_by_label("Result").fill(str(number))
        await click(page, "Answer")
        await expect(page.locator(".answer")).to_have_text("Done.")
    assert model.requests[-1].messages[-1].result == number


async def test_a_hung_model_a_token_limit_and_silence_are_said(page, database):
    cut = ai.AssistantMessage([nessi.Text("It begins and")], stop_reason="max_tokens")
    thought = ai.AssistantMessage([nessi.Thinking("Hm")], stop_reason="max_tokens")
    model = Dictated(cut, thought)
    await page.clock.install()
    async with chat(page, Agent(model), database):
        await send(page, "One")
        await expect(page.locator(".note")).to_have_text(
            "This answer was cut off at the model's token limit."
        )
        await idle(page)
        await send(page, "Two")
        await expect(page.locator(".note.bad")).to_contain_text("reached its token limit")
        await send(page, "Three")
        model.say("So")
        await expect(page.locator(".answer").last).to_have_text("So")
        await page.clock.fast_forward(16_000)
        await expect(page.get_by_text("The model has sent nothing for")).to_be_visible()
        model.say(" then")
        await expect(page.get_by_text("The model has sent nothing for")).to_have_count(0)
    async with chat(page, Agent(Scripted("", repeat=True)), database):
        await send(page, "Four")
        await expect(page.locator(".note")).to_contain_text("The model gave no answer.")


async def test_a_cut_stream_is_told_in_a_users_words(page, database):
    failure = ai.ProviderError("ClientPayloadError: TransferEncodingError 400", reason="connection")
    async with chat(page, Agent(Scripted(["Half an", failure], "The whole answer.")), database):
        await send(page, "Tell me")
        await expect(page.locator(".note")).to_contain_text("The connection to the model failed.")
        await expect(page.locator(".answer")).to_have_text("Half an")
        await expect(page.locator("body")).not_to_contain_text("TransferEncodingError")
        await click(page, "Continue")
        await expect(page.locator(".answer, .note")).to_have_text(["The whole answer."])


async def test_a_complaint_goes_when_the_server_or_the_sign_in_is_back(page, database):
    session = {"user": "ada"}
    agent, problem = Agent(Scripted("Hello.", repeat=True)), page.get_by_role("alert")
    async with chat(page, agent, database) as client:
        await send(page, "Hi")
        await idle(page)
    await send(page, "Still there?")
    await expect(problem).to_have_text("The server cannot be reached.")
    async with served(agent, database, urlsplit(client.url).port, user=lambda request: session["user"]):
        await expect(problem).to_be_hidden()
        await expect(page.get_by_role("status")).to_have_text("")
        session["user"] = None
        await expect(problem).to_have_text(
            "You are no longer signed in. Sign in again; what you wrote is kept."
        )
        session["user"] = "ada"
        await expect(problem).to_be_hidden()
        await click(page, "Send")
        await expect(page.locator(".user")).to_have_text(["Hi", "Still there?"])


async def test_scrolling_and_selection_stay_while_an_answer_streams(page, database):
    model, scroller = Dictated(), page.locator("#scroller")
    gap = "each => Math.round(each.scrollHeight - each.scrollTop - each.clientHeight)"

    async def more(text):
        model.say(text)
        await expect(page.locator(".answer")).to_contain_text(text.strip())
        await page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    async with chat(page, Agent(model), database):
        await send(page, "Write")
        model.say("A line.\n\n" * 60)
        await more("Begun")
        assert await scroller.evaluate(gap) == 0
        top = await scroller.evaluate("each => each.scrollTop")
        for step in range(3):
            await scroller.evaluate("each => { each.scrollTop -= 4 }")
            await more(f"\n\nStep {step}")
        assert await scroller.evaluate("each => each.scrollTop") == top - 12
        await click(page, "Jump to the end")
        await more("\n\nChosen words")
        assert await scroller.evaluate(gap) == 0
        await page.get_by_text("Chosen words").evaluate(
            "each => getSelection().setBaseAndExtent(each.firstChild, 0, each.firstChild, 6)"
        )
        await more(" and more")
        model.say(end=True)
        await idle(page)
        await expect(page.locator(".writing")).to_have_count(0)
        assert await page.evaluate("getSelection().toString()") == "Chosen"


async def test_a_draft_stays_with_its_conversation(page, database):
    box, files = page.locator("#input"), page.locator("#attachments span")
    async with chat(page, Agent(Scripted("Hello.")), database):
        await send(page, "First")
        await idle(page)
        await box.fill("For the first")
        await page.locator("#chooser").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": PNG}
        )
        await expect(files).to_have_text(["a.png"])
        await click(page, "New conversation")
        await expect(box).to_have_value("")
        await expect(files).to_have_count(0)
        await box.fill("For a new one")
        await page.reload()
        await expect(box).to_have_value("For a new one")
        await page.get_by_role("link", name="First").click()
        await expect(box).to_have_value("For the first")
        await expect(files).to_have_text(["a.png"])


async def test_every_conversation_and_every_message_can_be_reached(page, database):
    agent = Agent(Scripted("Yes.", repeat=True))
    async with chat(page, agent, database) as client:
        for number in range(55):
            await agent.run(f"Message {number}", store=client.app.store("ada", "long"))
        for number in range(104):
            await agent.run(f"Topic {number}", store=client.app.store("ada", f"c{number}"))
        await page.reload()
        await click(page, "Older conversations")
        await expect(page.locator("#conversations a")).to_have_count(105)
        await page.get_by_role("link", name="Message 0").click()
        await click(page, "Earlier messages")
        await expect(page.locator(".user")).to_have_count(55)
        await send(page, "Message 55")
        await expect(page.locator(".user")).to_have_text([f"Message {number}" for number in range(56)])


async def test_stop_works_while_seven_tabs_stream(page, database):
    models = [Dictated() for _ in range(7)]
    unused = iter(models)
    async with chat(page, lambda request, user: Agent(next(unused)), database) as client:
        tabs = [page, *[await second_tab(page, client) for _ in models[1:]]]
        for tab, model in zip(tabs, models, strict=True):
            model.say("Going")
            await send(tab, "Go")
            await expect(tab.locator(".answer")).to_have_text("Going")
        models[-1].say(" on")
        await expect(tabs[-1].locator(".answer")).to_have_text("Going on")
        await click(tabs[-1], "Stop")
        await expect(tabs[-1].locator(".note")).to_have_text("Stopped.")
        await expect(page.get_by_role("status")).to_have_text("Working")


async def test_files_are_attached_by_choosing_and_pasting(page, database):
    model = Scripted("Seen.")
    async with chat(page, Agent(model), database):
        chosen = {
            "a.png": ("image/png", PNG),
            "b.ts": ("video/mp2t", b"let x"),
            "c.txt": ("text/plain", b"c"),
        }
        chosen["empty.txt"] = "text/plain", b""
        async with page.expect_file_chooser() as chooser:
            await click(page, "Attach files")
        await (await chooser.value).set_files(
            [{"name": name, "mimeType": kind, "buffer": data} for name, (kind, data) in chosen.items()]
        )
        await expect(page.get_by_role("alert")).to_have_text("empty.txt is empty.")
        await click(page, "Remove c.txt")
        await page.locator("#input").evaluate("""box => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File(["%PDF-1.4"], "d.pdf", { type: "application/pdf" }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""")
        await send(page, "Look")
        await idle(page)
        await expect(page.get_by_alt_text("a.png")).to_be_visible()
        await expect(page.locator(".user button")).to_have_text(["b.ts", "d.pdf"])
        await expect(page.locator("#attachments li")).to_have_count(0)
    assert model.requests[0].messages[0].content == [
        nessi.File.from_bytes(PNG, "image/png", "a.png"),
        nessi.File.from_bytes(b"let x", "text/plain", "b.ts"),
        nessi.File.from_bytes(b"%PDF-1.4", "application/pdf", "d.pdf"),
        nessi.Text("Look"),
    ]


async def test_regenerate_asks_before_it_drops_what_a_tool_did(page, database):
    paid, asked = [], []

    def pay() -> str:
        paid.append(1)
        return "Paid."

    async def refuse(dialog):
        asked.append(dialog.message)
        await dialog.dismiss()

    async with chat(page, Agent(Scripted(Scripted.call("pay"), "Done.", "Anew."), tools=[pay]), database):
        await send(page, "Pay")
        page.once("dialog", refuse)
        await click(page, "Regenerate")
        await expect(page.locator(".answer")).to_have_text("Done.")
        page.once("dialog", lambda dialog: asyncio.ensure_future(dialog.accept()))
        await click(page, "Regenerate")
        await expect(page.locator(".answer, .call")).to_have_text(["Anew."])
    assert (paid, asked) == ([1], ["What pay did is not undone, and may be done again. Go on?"])
