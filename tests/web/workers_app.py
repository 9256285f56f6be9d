"""What each uvicorn worker of test_workers.py serves. Its model counts for as long as the file `hold` exists."""

import asyncio
import os
from pathlib import Path

import nessi
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from nessi.web import App
from tests.web.harness import Dictated, by_header


class Counting(Dictated):
    async def send(self, request, outlet):
        counting = asyncio.create_task(self.count())
        try:
            return await super().send(request, outlet)
        finally:
            counting.cancel()

    async def count(self):
        for number in range(10**9):
            self.say(f"{number} ")
            await asyncio.sleep(0.005)
            if not Path("hold").exists():
                return self.say(end=True)
        return None


@nessi.tool(needs_approval=True)
def refund(order: int) -> str:
    with open("refunds", "a") as file:
        file.write(f"{order}\n")
    return "Refunded."


async def wipe(ctx: nessi.ToolContext) -> bool:
    return await ctx.request_approval("Really?")


def reply(request):
    first, *later = request.messages
    if later:
        return "Done."
    return (
        Scripted.call("wipe") if first.text == "Wipe" else [Scripted.call("refund", order=n) for n in (1, 2)]
    )


def delegating(name, call, tool):
    model = Scripted(lambda request: "Done." if request.messages[1:] else call, repeat=True)
    return nessi.Agent(model, agent_id=name, tools=[tool])


def agent(request, user):
    if user == "cyd":
        clerk = delegating("clerk", Scripted.call("refund", order=7), refund)
        billing = delegating("billing", Scripted.call("clerk", task="Pay."), clerk.as_tool())
        return delegating("desk", Scripted.call("billing", task="Refund."), billing.as_tool())
    return nessi.Agent(Counting() if user == "ada" else Scripted(reply, repeat=True), tools=[refund, wipe])


url = os.environ["DATABASE"]
app = App(agent, Postgres(url, lease=3) if "://" in url else SQLite(url), user=by_header)
