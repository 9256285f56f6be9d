"""The last step of docs/tutorial.md, as its reader does it in a browser."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager

from tests.support.outside import ROOT
from tests.support.pages import save_files
from tests.web.browser import IN_CHROMIUM, click, expect, idle, named, send
from tests.web.harness import process

pytestmark = IN_CHROMIUM

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


@asynccontextmanager
async def uvicorn(folder, port):
    """The tutorial's command, which is killed at the end."""
    command = re.search(r"^uvicorn .*", TUTORIAL, re.M)[0].split()
    options = {"cwd": folder, "stderr": asyncio.subprocess.STDOUT}
    async with process(sys.executable, "-u", "-m", *command, "--port", port, **options) as child:
        log = await child.stdout.readuntil(b"CTRL+C")
        yield re.search(r"http://\S+", log.decode())[0], child


async def window(browser, name, password):
    context = await browser.new_context(http_credentials={"username": name, "password": password})
    return await context.new_page()


async def test_a_refund_is_approved_after_the_server_was_killed(browser, tmp_path):
    save_files(TUTORIAL, tmp_path)
    ada, kim = await window(browser, "ada", "kettle"), await window(browser, "kim", "manager")

    async with uvicorn(tmp_path, "0") as (url, _):
        await ada.goto(url)
        for typed, answer in [("hi", "Please name an order"), ("Where is A7?", "was delivered on Monday.")]:
            await send(ada, typed)
            await expect(ada.locator(".answer:visible").last).to_contain_text(answer)
            await idle(ada)
        await send(ada, "It leaks. Please refund it.")
        await expect(ada.locator(".request")).to_contain_text("refund needs approval by manager")
        await expect(named(ada, "Approve")).to_have_count(0)

    async with uvicorn(tmp_path, url.rpartition(":")[2]) as (_, server):
        await kim.goto(url)
        await kim.get_by_role("link", name="Approvals").click()
        await click(kim, "Approve")
        await expect(ada.locator(".answer:visible").last).to_have_text("Refunded 49 euros for order A7.")
        await idle(ada)
        await send(ada, "And where is B2?")
        await expect(ada.locator(".answer:visible").last).to_have_text("Sorry. You have no order B2.")
        server.kill()
        assert (await server.stdout.read()).count(b"[the bank pays 49 euros to ada]") == 1
