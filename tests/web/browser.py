"""Headless Chromium, and what a user does on the page."""

import base64
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.outside import program
from tests.web.harness import served

expect.set_options(timeout=30_000)

HOSTS = "MAP shop.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
OFFLINE = ["--disable-background-networking", "--no-proxy-server", f"--host-resolver-rules={HOSTS}"]
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
IN_CHROMIUM = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="module")]  # a module shares one browser


@asynccontextmanager
async def chromium():
    executable = program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=OFFLINE)
        yield browser
        await browser.close()


@asynccontextmanager
async def first_tab(browser):
    """Of a new profile. An uncaught error or a breach of the Content Security Policy, in any tab, fails the test."""
    context, errors = await browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.on("weberror", lambda failure: errors.append(failure.error.stack))
    context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    yield await context.new_page()
    await context.close()
    assert errors == []


@asynccontextmanager
async def chat(page, agent, database, **options):
    async with served(agent, database, **{"user": lambda request: "ada"} | options) as client:
        await page.goto(client.url)
        yield client


async def second_tab(page, client):
    """What `page` shows, from the worker of `client`."""
    tab = await page.context.new_page()
    await tab.goto(f"{client.url}#{urlsplit(page.url).fragment}")
    return tab


async def send(page, text):
    await page.locator("#input").fill(text)
    await page.keyboard.press("Enter")


def named(place, name):
    return place.get_by_role("button", name=name, exact=True)


async def click(place, name):
    await named(place, name).click()


async def idle(page):
    await expect(named(page, "Regenerate")).to_be_visible()


async def copied(page, button):
    element = await button.element_handle()
    await element.click()
    await page.wait_for_function("button => button.textContent === 'Copied'", arg=element)
    return await page.evaluate("navigator.clipboard.readText()")
