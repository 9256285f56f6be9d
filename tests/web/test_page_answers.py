"""The page, in headless Chromium: how an answer is shown and copied."""

from pydantic import BaseModel

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.web.browser import IN_CHROMIUM, PNG, chat, click, copied, expect, idle, named, send
from tests.web.harness import Dictated

pytestmark = IN_CHROMIUM

MATHS = ["2*3*4", "3*x**2 + 2*x**3", "__init__.py", r"\(\frac{a}{b}\)", "$$\nx^2\n- 3x\n$$"]
DOCUMENT = """# Plan 😀

1. First

2. Second, as [the guide][guide] says
   - [x] done
   - [ ] open

| Shell | Means |
|---|--:|
| `a \\| b` | a pipe |

See https://example.com/wiki/Kettle_(tool) (or https://example.com/b).

    indented\tcode

```make
all:
\tcc main.c

# *no* heading
```

> The **end**.

[guide]: https://example.com/guide
"""


async def test_maths_keeps_its_signs_and_the_answer_is_copied_as_written(page, database):
    text = "\n\n".join([*MATHS, "**Bold**"])
    async with chat(page, Agent(Scripted(text)), database):
        await send(page, "Sums *please*")
        await idle(page)
        await expect(page.locator(".answer p")).to_have_text([*MATHS, "Bold"])
        assert await copied(page, named(page, "Copy answer")) == text
        assert await copied(page, named(page, "Copy message")) == "Sums *please*"


async def test_code_is_copied_exactly_while_it_streams(page, database):
    model = Dictated()
    async with chat(page, Agent(model), database):
        await send(page, "A Makefile")
        model.say("```make\nall:\n\tcc  main.c")
        await expect(page.locator("figure")).to_contain_text("main.c")
        assert await copied(page, named(page, "Copy")) == "all:\n\tcc  main.c"
        model.say("\n\n\t\tdone \n```\nThat is all.", end=True)
        await expect(page.locator(".answer > p")).to_have_text("That is all.")
        assert await copied(page, named(page, "Copy")) == "all:\n\tcc  main.c\n\n\t\tdone "


async def test_copying_works_on_plain_http(page, database):
    async with chat(page, Agent(Scripted("a\tb")), database) as client:
        await page.goto(client.url.replace("127.0.0.1", "shop.test"))
        await send(page, "Hi")
        await idle(page)
        await click(page, "Copy answer")
        await page.locator("#input").press("Control+V")
        await expect(page.locator("#input")).to_have_value("a\tb")


async def test_each_block_has_its_own_direction(page, database):
    text = "Python היא שפת תכנות\n\nThe word שלום means peace\n\n- مرحبا من nessi\n\n```\n# שלום עולם\n```"
    async with chat(page, Agent(Scripted(text)), database):
        await send(page, "מה זה Python?")
        blocks = page.locator(".user p, .answer > p, .answer ul, .answer pre")
        await expect(page.locator(".answer pre")).to_contain_text("עולם")
        directions = await blocks.evaluate_all("all => all.map(each => getComputedStyle(each).direction)")
        assert directions == ["rtl", "rtl", "ltr", "rtl", "ltr"]


async def test_markdown_is_the_same_streamed_as_stored(page, database):
    model, answer = Dictated(), page.locator(".answer")
    async with chat(page, Agent(model), database):
        await send(page, "Plan")
        for start in range(0, len(DOCUMENT), 23):
            async with page.expect_response("**/markdown"):
                model.say(DOCUMENT[start : start + 23])
        await expect(answer.locator("blockquote strong")).to_have_text("end")
        tags = await answer.evaluate("each => [...each.children].map(block => block.localName)")
        assert tags[:7] == ["h2", "ol", "div", "p", "figure", "figure", "blockquote"]
        model.say(end=True)
        await expect(answer.get_by_role("link", name="the guide")).to_be_visible()
        links = await answer.locator("a").evaluate_all("all => all.map(each => each.href)")
        assert links == [f"https://example.com/{path}" for path in ("guide", "wiki/Kettle_(tool)", "b")]
        await expect(answer.locator("td")).to_have_text(["a | b", "a pipe"])
        assert await answer.locator("input").evaluate_all("all => all.map(box => box.checked)") == [
            True,
            False,
        ]
        code = await answer.locator("pre").all_text_contents()
        assert code == ["indented\tcode\n", "all:\n\tcc main.c\n\n# *no* heading\n"]
        streamed = await answer.inner_html()
        await page.reload()
        await expect(answer.locator("blockquote")).to_be_visible()
        assert await answer.inner_html() == streamed


async def test_a_long_answer_is_not_parsed_again_and_again(page, database):
    model, sent = Dictated(), []
    page.on(
        "request", lambda request: request.url.endswith("/markdown") and sent.append(len(request.post_data))
    )
    pieces = [f"Some **bold** words in part {number}.\n\n" * 25 for number in range(25)]
    async with chat(page, Agent(model), database):
        await send(page, "Write")
        for number, piece in enumerate(pieces):
            model.say(piece)
            await expect(page.locator(".answer strong")).to_have_count(25 * (number + 1))
        model.say(end=True)
        await idle(page)
    assert sum(sent) < 3 * len("".join(pieces))


async def test_an_answer_is_shown_as_written_until_it_can_be_parsed(page, database):
    await page.route("**/markdown", lambda route: route.abort())
    async with chat(page, Agent(Scripted("It is **bold**.")), database):
        await send(page, "Hi")
        await expect(page.locator(".answer")).to_have_text("It is **bold**.")
        await page.unroute_all()
        await expect(page.locator(".answer")).to_have_text("It is bold.")


async def test_a_team_shows_who_is_speaking(page, database):
    model = Dictated()
    billing = Agent(model, agent_id="billing", description="Invoices.")
    first = Scripted(["One moment.", Scripted.call("transfer_to_billing")])
    shown = ["triage", "One moment.", "Handed over to billing.", "billing", "Here it is."]
    async with chat(page, Agent(first, agent_id="triage", team=[billing]), database):
        await send(page, "My invoice")
        model.say("Here it is.")
        await expect(page.locator(".speaker, .answer, .note")).to_have_text(shown)
        model.say(end=True)
        await idle(page)
        await page.reload()
        await expect(page.locator(".speaker, .answer, .note")).to_have_text(shown)


async def test_sources_a_vendors_steps_and_a_generated_image_are_shown(page, database):
    alps = nessi.Citation("https://example.com/alps", "The Alps", "2,962 metres")
    reply = [
        nessi.VendorBlock("web_search_call", {"query": "Zugspitze"}),
        nessi.Text("It is **2,962", [alps]),
        nessi.Text(" m** high.", [alps, nessi.Citation("javascript:alert(1)", "A trap")]),
        nessi.File.from_bytes(PNG, filename="peak.png"),
    ]
    async with chat(page, Agent(Scripted(reply)), database):
        await send(page, "How high?")
        await idle(page)
        await expect(page.locator(".answer strong")).to_have_text("2,962 m")
        await expect(page.locator(".sources li")).to_have_text(["The Alps example.com2,962 metres", "A trap"])
        await expect(page.locator(".sources a")).to_have_attribute("href", alps.url)
        await expect(page.locator(".call summary")).to_contain_text("Zugspitze")
        await expect(page.get_by_alt_text("peak.png")).to_be_visible()


class Receipt(BaseModel):
    item: str
    notes: list[str]


async def test_a_typed_answer_is_shown_as_it_forms(page, database):
    model, shown = Dictated('{"item": 5}'), page.locator(".output dt, .output p, .answer, .user")
    async with chat(page, Agent(model, output=Receipt), database):
        await send(page, "Receipt")
        model.say('{"item": "Ket')
        await expect(shown).to_have_text(["Receipt", "item", "Ket"])
        model.say('tle", "notes": ["leaks"]}', end=True)
        await idle(page)
        await page.reload()
        await expect(shown).to_have_text(["Receipt", "item", "Kettle", "notes", "leaks"])


async def test_a_submitted_result_is_shown_as_the_answer(page, database, refund):
    model = Scripted(Scripted.call("submit_result", item="Kettle", notes=[]))
    async with chat(page, Agent(model, tools=[refund], output=Receipt), database):
        await send(page, "Receipt")
        await idle(page)
        await expect(page.locator(".output dd, .call, .note")).to_have_text(["Kettle", "none"])
