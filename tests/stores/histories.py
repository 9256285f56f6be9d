"""Seeded, random use of a conversation: a team with sub-agents, approvals, edits, steering and rewinds."""

import random

import nessi
from nessi.testing import Scripted


@nessi.tool(needs_approval=True, approver="manager", parallel=True)
async def pay(euros: int):
    return "paid"


@nessi.tool(idempotent=True)
async def confirm(ctx: nessi.ToolContext, euros: int):
    return [await ctx.request_approval("Sure?"), await ctx.request_approval("Really?")]


@nessi.tool
async def look(euros: int):
    return "x" * 300


class Actor:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.count = 0
        tools = [pay, confirm, look]
        clerk = self._agent("clerk", tools)
        office = self._agent("office", [*tools, clerk.as_tool(parallel=True)])
        billing = self._agent("billing", [*tools, office.as_tool(parallel=True)])
        self.agent = self._agent("desk", [*tools, office.as_tool(parallel=True)], team=[billing])

    def _agent(self, id, tools, **options):
        return nessi.Agent(Scripted(self._reply, repeat=True), agent_id=id, tools=tools, **options)

    def _reply(self, request):
        chance = self.chance
        if not request.tools or chance.random() < 0.45:
            return f"Reply {chance.random()}"
        names = [tool.name for tool in chance.choices(request.tools, k=chance.randint(1, 3))]
        return [Scripted.call(name, **_args_for(name)) for name in names]

    async def step(self, store):
        chance, snapshot = self.chance, await store.snapshot()
        self.count += 1
        if snapshot.loops and chance.random() < 0.1:
            await store.rewind(chance.choice(snapshot.loops[-3:]).loop_id)
            return
        if snapshot.pending and chance.random() < 0.8:
            loop = self.agent.run(store=store, on_request="pause")
            for request in chance.sample(snapshot.pending, chance.randint(1, len(snapshot.pending))):
                args = chance.choice([None, None, {"euros": 1}, {"euros": "many"}])
                loop.push(nessi.ApprovalResponse(request.call_id, chance.random() < 0.8, args=args))
        else:
            loop = self.agent.run(
                f"Input {self.count}", store=store, loop_id=f"loop-{self.count}", on_request="pause"
            )
        aborts = chance.random() < 0.1
        async for event in loop:
            if aborts and isinstance(event, nessi.ToolActionRequest):
                loop.abort()


def _args_for(name):
    if name.startswith("transfer_to"):
        return {}
    return {"task": "Do it."} if name in ("clerk", "office") else {"euros": 5}
