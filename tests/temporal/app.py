"""The agent of the worker processes. It notes what it does in the folder SCENE, and waits there for files."""

import asyncio
import os
import threading
from pathlib import Path

import nessi
from nessi.ai import WritingProvider
from nessi.testing import Scripted


def scene():
    return Path(os.environ["SCENE"])


async def hold(what):
    with open(scene() / "notes", "a") as notes:
        print(what, file=notes)
    while not (scene() / f"{what}-may-end").exists():
        await asyncio.sleep(0.02)


async def work(ctx: nessi.ToolContext) -> str:
    """Take a while."""
    await hold("tool")
    return f"worked for {ctx.deps}"


async def block() -> str:
    """Block the event loop for good."""
    await hold("block")
    threading.Event().wait()


class Model(WritingProvider):
    """Calls the tool that the input names, or else answers, with a break halfway for the input "stream"."""

    name = model = "model"

    async def send(self, request, outlet):
        reply = outlet.begin(self, request)
        messages = request.messages
        first, reply.sent = messages[0].text, True
        if first != "stream" and len(messages) == 1:
            reply.write(draft := reply.start("tool_call", "c1", first), "{}")
        else:
            reply.write(draft := reply.start("text"), "Half")
            await outlet.flush()
            if first == "stream":
                await hold("stream")
            reply.write(draft, " and half")
        reply.end(draft)
        reply.finish_reason = "stop"
        return outlet.finish()


def deps(session):
    return session


pay = nessi.tool(name="pay", needs_approval=True)(work)


def delegating(name, tool, **args):
    def reply(request):
        return "Done" if len(request.messages) > 1 else Scripted.call(tool.name, **args)

    return nessi.Agent(Scripted(reply, repeat=True), agent_id=name, tools=[tool])


async def delegate(ctx: nessi.ToolContext) -> str:
    """Have the payment made two levels down."""
    return (await ctx.run(delegating("middle", delegating("inner", pay).as_tool(), task="Pay"), "Pay")).text


agent = nessi.Agent(Model(), tools=[work, block, pay, nessi.tool(idempotent=True)(delegate)])
