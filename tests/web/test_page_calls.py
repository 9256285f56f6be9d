"""The page, in headless Chromium: calls, their requests, and several tabs and workers."""

import asyncio
import json
import sys
import threading
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.support.outside import ROOT
from tests.web.browser import IN_CHROMIUM, PNG, chat, click, expect, idle, named, second_tab, send
from tests.web.harness import Dictated, process, served

pytestmark = IN_CHROMIUM

call = Scripted.call


class Worker:
    def __init__(self, child):
        self.child = child

    def say(self, *pieces, end=False):
        self.child.stdin.write(json.dumps([*pieces, None] if end else pieces).encode() + b"\n")

    async def told(self):
        return json.loads(await self.child.stdout.readline())


@pytest.fixture
def other_worker(tmp_path):
    """page_worker.py on the database's file. It is killed at the end."""

    @asynccontextmanager
    async def other_worker(user="ada", *calls):
        command = sys.executable, "-m", "tests.web.page_worker", tmp_path / "web.db", user, *calls
        async with process(*command, cwd=ROOT, stdin=asyncio.subprocess.PIPE) as child:
            worker = Worker(child)
            worker.url = await worker.told()
            yield worker

    return other_worker


@pytest.mark.parametrize("together", [True, False])
async def test_a_double_click_answers_one_card(page, database, refund, refunded, together):
    calls = [call("refund", order=7), call("refund", order=8)]
    first = ["A line.\n\n" * 30, *(calls if together else calls[:1])]
    model = Scripted(first, *([] if together else calls[1:]), "Done.")
    async with chat(page, Agent(model, tools=[refund]), database):
        await send(page, "Refund both")
        await expect(named(page, "Approve").first).to_be_enabled()
        # Wherever the next button appears, it is clicked at once, as the second half of a slow double click.
        await page.evaluate("""() => {
            const first = document.querySelector(".request .primary");
            const clickOthers = () => {
                const next = [...document.querySelectorAll(".request .primary")].find(each => each !== first);
                if (next) [next.click(), window.hasClicked = true];
                else setTimeout(clickOthers, 5);
            };
            first.click();
            clickOthers();
        }""")
        await page.wait_for_function("() => window.hasClicked")
        await expect(page.locator(".outcome")).to_have_text(["Approved by ada"])
        await expect(page.locator(".state")).to_have_text(["done", "waiting"])
        await expect(named(page, "Approve")).to_be_enabled()
        assert refunded == [7]
        await named(page, "Deny").dblclick(delay=100)
        await idle(page)
        await page.reload()
        await expect(page.locator(".outcome")).to_have_text(["Approved by ada", "Denied by ada"])
        assert refunded == [7]


async def test_a_button_that_slides_under_the_pointer_waits(page, database, refund):
    async with chat(page, Agent(Scripted(call("refund", order=7)), tools=[refund]), database):
        await send(page, "Refund")
        approve = named(page, "Approve")
        await expect(approve).to_be_enabled()
        box = await approve.bounding_box()
        await page.mouse.move(box["x"] + 10, box["y"] + 110)
        is_held = await approve.evaluate("""async button => {
            document.querySelector(".call").style.marginBottom = "100px";
            await new Promise(done => new ResizeObserver(done).observe(document.getElementById("transcript")));
            return button.ariaDisabled;
        }""")
        assert is_held == "true"
        await expect(approve).to_be_enabled()


async def test_a_call_that_a_crash_cut_off_may_have_run(page, database, other_worker):
    state = page.locator(".state")
    async with other_worker("ada", "pay") as doomed:
        await page.goto(doomed.url)
        await send(page, "Pay")
        assert await doomed.told() == "paid"
        await expect(state).to_have_text("running")
        async with page.expect_response("**/steer"):
            await send(page, "And a receipt")
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await expect(state).to_have_text("Started; may have run")
    model = Scripted("Please check.")
    async with served(Agent(model), database, user=lambda request: "ada") as client:
        await page.goto(f"{client.url}#{urlsplit(page.url).fragment}")  # the old port may have a new owner
        await expect(state).to_have_text("Started; may have run")
        await expect(page.locator(".unsent")).to_contain_text("And a receipt")
        await click(page, "Continue")
        await expect(page.locator(".user, .answer")).to_have_text(["Pay", "And a receipt", "Please check."])
        await expect(state).to_have_text("Started; may have run")


async def test_a_stopped_sync_tool_may_have_run(page, database):
    started, done = threading.Event(), threading.Event()

    def pay() -> str:
        started.set()
        done.wait(60)
        return "Paid."

    async with chat(page, Agent(Scripted([call("pay"), call("pay")]), tools=[pay]), database):
        await send(page, "Pay")
        await expect(page.locator(".state")).to_have_text(["running", "queued"])
        await asyncio.to_thread(started.wait, 30)
        await click(page, "Stop")
        await expect(page.locator(".state")).to_have_text(["Started; may have run", "not run"])
        done.set()


@pytest.mark.parametrize("parallel", [False, True])
async def test_each_call_shows_its_state_in_every_tab(page, database, other_worker, parallel):
    done = asyncio.Event()

    @nessi.tool(needs_approval=True, parallel=parallel)
    async def ship(order: int) -> str:
        await done.wait()
        return "Shipped."

    agent = Agent(Scripted([call("ship", order=1), call("ship", order=2)], "Done."), tools=[ship])
    async with chat(page, agent, database), other_worker() as other:
        await send(page, "Ship both")
        await expect(page.locator(".state").first).to_have_text("waiting")
        tab = await second_tab(page, other)
        await named(page, "Approve").first.click()
        await expect(page.locator(".state").first).to_have_text("running")
        await page.reload()
        for each in (page, tab):
            await expect(each.locator(".state").first).to_have_text("running")
            await expect(each.locator(".outcome")).to_have_text(["Approved by ada"])
        done.set()
        await expect(tab.locator(".state")).to_have_text(["done", "waiting"])
        other.say("Done.", end=True)  # whichever worker goes on with the loop
        await click(tab, "Deny")
        for each in (page, tab):
            await expect(each.locator(".state, .answer")).to_have_text(["done", "denied", "Done."])
            await expect(named(each, "Approve")).to_have_count(0)


async def test_two_tabs_on_two_workers_follow_each_other(page, database, other_worker):
    model = Dictated("One.", "Two.")
    agent = Agent(model)
    async with chat(page, agent, database), other_worker() as other:
        await send(page, "First")
        await idle(page)
        tab = await second_tab(page, other)

        async def both_show(*texts):
            for each in (page, tab):
                await expect(each.locator(".user p, .answer, .note")).to_have_text(list(texts))

        other.say("Again.", None, "Edited.", None)
        await click(tab, "Regenerate")
        await both_show("First", "Again.")
        await idle(page)
        await send(page, "Second")
        await both_show("First", "Again.", "Second", "Two.")
        await named(tab, "Edit").first.click()
        await tab.get_by_label("Edited text").fill("Changed")
        await tab.keyboard.press("Enter")
        await both_show("Changed", "Edited.")
        assert [await other.told(), await other.told()] == [["First"], ["Changed"]]
        await idle(page)
        await send(page, "Count")
        model.say("one")
        await both_show("Changed", "Edited.", "Count", "one")
        model.say(" two")
        await both_show("Changed", "Edited.", "Count", "one two")
        await click(tab, "Stop")
        await both_show("Changed", "Edited.", "Count", "one two", "Stopped.")
        page.once("dialog", lambda dialog: asyncio.ensure_future(dialog.accept()))
        await click(page, "Delete")
        await expect(tab.locator("#transcript")).to_have_text("This conversation does not exist any more.")
        await expect(tab.locator("#conversations a")).to_have_count(0)


@pytest.mark.parametrize("button", ["Stop", "Regenerate"])
async def test_a_stale_button_acts_on_nothing_new(page, database, other_worker, refund, button):
    model = Dictated(call("refund", order=7) if button == "Stop" else "One.")
    agent = Agent(model, tools=[refund])
    async with chat(page, agent, database), other_worker() as other:
        await send(page, "First")
        await expect(named(page, button)).to_be_visible()
        await expect(page.get_by_role("status")).not_to_have_text("Working")
        tab = await second_tab(page, other)
        await expect(named(tab, button)).to_be_visible()
        await tab.route("**/{state,events*}", lambda route: route.abort())
        await expect(tab.get_by_role("status")).to_have_text("Reconnecting")
        await send(page, "Second")
        model.say("Going", end=button == "Regenerate")
        await expect(page.locator(".answer").last).to_have_text("Going")
        async with tab.expect_response(lambda response: response.url.endswith(("/abort", "limit=1"))):
            await click(tab, button)
        await tab.unroute_all()
        model.say(end=True)
        await idle(tab)
        await expect(tab.locator(".user")).to_have_text(["First", "Second"])
        await expect(tab.locator(".loop").last.locator(".answer, .note")).to_have_text(["Going"])


async def test_a_client_tool_is_answered_as_meant_or_declined(page, database):
    @nessi.client_tool
    def postcode() -> str:
        """Ask where the customer lives."""

    @nessi.client_tool
    def count() -> int:
        """Ask how many."""

    model = Scripted(call("postcode"), call("count"), call("postcode"), "Done.")
    field, card = page.get_by_label("Result"), page.locator(".request:not(.answered)")

    async def enter(description, text):
        await expect(card).to_contain_text(description)
        await field.fill(text)
        await expect(named(page, "Answer")).to_be_enabled()
        await field.press("Enter")

    async with chat(page, Agent(model, tools=[postcode, count]), database):
        await send(page, "Order")
        await enter("Ask where the customer lives.", "10115")
        await enter("Ask how many.", "three")
        await expect(card).to_contain_text("must be a whole number")
        await enter("Ask how many.", "3")
        await expect(card).to_contain_text("Ask where")
        await click(page, "Decline")
        await expect(page.locator(".outcome, .answer")).to_have_text(
            ["Answered: 10115", "Answered: 3", "Declined", "Done."]
        )
    results = [request.messages[-1] for request in model.requests[1:]]
    assert [each.result for each in results[:2]] == ["10115", 3]
    assert [each.is_error for each in results] == [False, False, True]


async def test_the_model_reads_a_reason_with_either_answer(page, database, refund, refunded):
    model = Scripted(call("refund", order=7), call("refund", order=8), "Done.")
    async with chat(page, Agent(model, tools=[refund]), database):
        await send(page, "Refund")
        await page.get_by_label("Reason").fill("Tell her it is the last time.")
        await click(page, "Approve")
        await expect(page.locator(".state")).to_have_text(["done", "waiting"])
        await expect(named(page, "Deny")).to_be_enabled()
        await page.get_by_label("Reason").fill("Too much.")
        await page.keyboard.press("Enter")
        await expect(page.locator(".outcome, .answer")).to_have_text(
            ["Approved by ada: Tell her it is the last time.", "Denied by ada: Too much.", "Done."]
        )
    assert refunded == [7]
    assert model.requests[1].messages[-1].approval_reason == "Tell her it is the last time."
    assert "Too much." in model.requests[2].messages[-1].result["error"]


async def test_arguments_are_edited_before_approving(page, database):
    paid = []

    @nessi.tool(needs_approval=True)
    def pay(account: int, euros: int, postcode: str, memo: str | None = None) -> str:
        paid.append((account, euros, postcode, memo))
        return "Paid."

    model = Scripted(call("pay", account=2**60 + 1, euros=500, postcode="none"), "Done.")
    async with chat(page, Agent(model, tools=[pay]), database):
        await send(page, "Pay")
        await click(page, "Edit arguments")
        for name, text in {"euros": "1.5", "postcode": "10115", "memo": "42"}.items():
            await page.get_by_label(name).fill(text)
        await click(page, "Approve")
        await expect(page.locator(".request").get_by_role("alert")).to_contain_text("euros")
        await page.get_by_label("euros").fill("120")
        await click(page, "Approve")
        await idle(page)
        await page.reload()
        await expect(page.locator(".preview")).to_contain_text("euros: 120")
        await expect(page.locator(".outcome")).to_contain_text("changed to")
    assert paid == [(2**60 + 1, 120, "10115", "42")]


async def test_a_manager_lowers_a_sub_agents_refund_from_the_inbox(page, database, other_worker):
    @nessi.tool(needs_approval=True, approver="manager")
    def refund(euros: int) -> str:
        raise AssertionError("The manager's worker pays.")

    model = Scripted(["I will refund it.", call("refund", euros=500)])
    clerk = Agent(model, agent_id="clerk", description="Pays refunds.", tools=[refund])
    desk = Agent(Scripted(call("clerk", task="Refund A7.")), tools=[clerk.as_tool()])
    rule = {"may_answer": lambda request, user, action: user == "kim"}
    async with chat(page, desk, database, **rule), other_worker("kim") as other:
        await send(page, "My secret kettle broke")
        await expect(page.locator(".request")).to_contain_text("refund needs approval by manager")
        await expect(page.get_by_role("status")).to_have_text("Waiting for approval")
        await expect(named(page, "Approve")).to_have_count(0)
        await expect(page.get_by_text("I will refund it.")).to_be_hidden()
        await page.locator(".call summary").first.click()
        await expect(page.get_by_text("I will refund it.")).to_be_visible()

        inbox = await page.context.new_page()
        await inbox.goto(other.url)
        await inbox.get_by_role("link", name="Approvals 1").click()
        await expect(inbox.locator(".about p")).to_have_text(["Asked by clerk · For ada", "Pay money back."])
        await expect(inbox.locator("body")).not_to_contain_text("secret")
        await click(inbox, "Edit arguments")
        await inbox.get_by_label("euros").fill("120")
        await click(inbox, "Approve")
        await expect(inbox.locator("#inbox")).to_contain_text("Nothing waits")
        await expect(inbox.locator(".outcome")).to_have_text('Approved, changed to {"euros":120}')

        assert await other.told() == {"refunded": 120}
        other.say("It is paid")
        inner = page.locator(".inner").first.locator(".speaker, .answer, .state")
        await expect(inner).to_have_text(["clerk", "I will refund it.", "done", "It is paid"])
        await expect(page.locator(".outcome")).to_have_text('Approved by kim, changed to {"euros":120}')
        other.say(None, "Done.", None)
        await idle(page)
        await page.reload()
        await expect(inner).to_have_text(["clerk", "I will refund it.", "done", "It is paid"])
        await expect(page.locator(".answer:visible")).to_have_text(["Done."])
        await expect(page.locator("#approvals")).to_be_hidden()


async def test_progress_images_and_documents_show_on_the_closed_card(page, database):
    done = asyncio.Event()

    async def report(ctx: nessi.ToolContext) -> list:
        ctx.progress({"progress": 2, "total": 5, "message": "Drawing the chart"})
        await done.wait()
        return [
            nessi.File.from_bytes(PNG, filename="chart.png"),
            nessi.File.from_bytes(b"%PDF-1", filename="r.pdf"),
        ]

    async with chat(page, Agent(Scripted(call("report"), "Done."), tools=[report]), database):
        await send(page, "Report")
        await expect(page.get_by_text("Drawing the chart")).to_be_visible()
        await expect(page.get_by_role("progressbar")).to_have_attribute("value", "2")
        done.set()
        await expect(page.get_by_alt_text("chart.png")).to_be_visible()
        async with page.expect_download() as saving:
            await page.get_by_role("button", name="r.pdf").click()
        assert (await (await saving.value).path()).read_bytes() == b"%PDF-1"


async def test_a_card_opens_again_if_only_the_loop_can_tell_that_an_edit_is_invalid(
    page, database, refund, refunded
):
    agent = Agent(Scripted(call("refund", order=7), "Done."), tools=lambda ctx: [refund])
    async with chat(page, agent, database):
        await send(page, "Refund")
        await click(page, "Edit arguments")
        await page.get_by_label("order").fill("seven")
        async with page.expect_response("**/answers"):
            await click(page, "Approve")
        await expect(page.locator(".request").get_by_role("alert")).to_contain_text("order")
        await page.get_by_label("order").fill("8")
        await click(page, "Approve")
        await idle(page)
    assert refunded == [8]
