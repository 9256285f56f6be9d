"""A worker for the page's tests, in a process of its own: python -m tests.web.page_worker DATABASE USER [TOOL]

Its model first calls TOOL, if there is one, and then writes the pieces that come on stdin, as a JSON list a line.
It prints its URL, the texts of each request that it is dictated an answer to, and what its tools do.
"""

import asyncio
import json
import sys

import nessi
from nessi.stores import SQLite
from nessi.testing import Scripted
from tests.web.harness import Dictated, served


def tell(value):
    print(json.dumps(value), flush=True)


class Telling(Dictated):
    def send(self, request, outlet):
        if not self.unused:
            tell([message.text for message in request.messages if message.role == "user"])
        return super().send(request, outlet)


async def pay() -> str:
    tell("paid")
    await asyncio.Event().wait()


@nessi.tool(needs_approval=True)
def ship(order: int) -> str:
    return "Shipped."


@nessi.tool(needs_approval=True, approver="manager")
def refund(euros: int) -> str:
    """Pay money back."""
    tell({"refunded": euros})
    return "Refunded."


async def main(path, user, *calls):
    model = Telling(*map(Scripted.call, calls))
    clerk = nessi.Agent(model, agent_id="clerk", description="Pays refunds.", tools=[refund])
    agent = nessi.Agent(model, tools=[pay, ship, clerk.as_tool()])
    options = {"user": lambda request: user, "may_answer": lambda request, user, action: user == "kim"}
    async with SQLite(path) as database, served(agent, database, **options) as client:
        tell(client.url)
        while line := await asyncio.to_thread(sys.stdin.readline):
            model.say(*json.loads(line))


asyncio.run(main(*sys.argv[1:]))
