"""Seeded, random use of a conversation: a team with sub-agents, approvals, steering, summaries, replays and rewinds."""

import random
from functools import partial

import nessi
from nessi.testing import Scripted


async def pay(euros: int):
    return "paid"


@nessi.tool(idempotent=True)
async def confirm(ctx: nessi.ToolContext, euros: int):
    return [await ctx.request_approval("Sure?"), await ctx.request_approval("Really?")]


@nessi.tool(historical=lambda *seen: "seen")
async def look(euros: int):
    return "x" * 300


class Actor:
    """Two of one seed do the same to equal conversations if they are `in_step`, which runs no calls in parallel."""

    def __init__(self, seed, in_step=False, compacts=True):
        self.chance = random.Random(seed)
        self.count = 0
        self.requests = []
        self.in_step, self.compacts = in_step, compacts
        tools = [
            nessi.tool(needs_approval=True, approver="manager", parallel=not in_step)(pay),
            confirm,
            look,
        ]
        clerk = self._agent("clerk", tools)
        office = self._agent("office", [*tools, clerk.as_tool(parallel=not in_step)])
        tools = [*tools, office.as_tool(parallel=not in_step)]
        self.agent = self._agent("desk", tools, team=[self._agent("billing", tools)])

    def _agent(self, id, tools, **options):
        provider = Scripted(partial(self._reply, id in ("clerk", "office")), repeat=True)
        return nessi.Agent(
            provider, agent_id=id, tools=tools, compactor=self._summary, compact_at=self._is_due, **options
        )

    def _is_due(self, ctx):
        self.requests.append(ctx.tokens)
        return self.compacts and self.chance.random() < 0.12

    def _summary(self, ctx):
        return f"Summary {self.count}", self.chance.randint(ctx.new_from // 2, ctx.new_from)

    def _reply(self, is_inner, request):
        chance = self.chance
        self.requests.append([request.messages, request.new_messages, not is_inner and request.conversation])
        if any(each.role == "user" and "poison" in each.text for each in request.messages[:-1]):
            raise nessi.ai.ProviderError("Invalid message.", status=400)
        if not request.tools or chance.random() < 0.45:
            return f"Reply {chance.random()}"
        names = [tool.name for tool in chance.choices(request.tools, k=chance.randint(1, 3))]
        return [nessi.ToolCall(f"call_{chance.getrandbits(48)}", name, _args_for(name)) for name in names]

    async def step(self, store, view=None):
        chance, view = self.chance, view or await store.snapshot()
        self.count += 1
        run, roll = partial(self.agent.run, store=store, on_request="pause"), chance.random()
        if view.loops and roll < 0.12:
            return await store.rewind(chance.choice(view.loops[-chance.choice([1, 2, 6]) :]).loop_id)
        if self.compacts and view.messages and roll < 0.18:
            return await self.agent.compact(store=store, loop_id=f"compaction-{self.count}")
        if view.messages and roll < 0.28:  # a replay, a resume, or a loop without input
            loop = run(
                loop_id=chance.choice([None, f"loop-{chance.randint(1, self.count)}"])
                if view.loops
                else "first"
            )
        elif view.pending and roll < 0.8:
            loop = run()
            for request in chance.sample(view.pending, chance.randint(1, len(view.pending))):
                args = chance.choice([None, None, {"euros": 1}, {"euros": "many"}])
                loop.push(nessi.ApprovalResponse(request.call_id, chance.random() < 0.8, args=args))
        else:
            loop = run(
                f"Input {self.count}" + " poison" * (chance.random() < 0.1), loop_id=f"loop-{self.count}"
            )
            if chance.random() < 0.4:
                loop.steer("Be brief.", id=f"steer-{chance.randrange(6)}")
        aborts = chance.random() < 0.1 and not self.in_step
        async for event in loop:
            if aborts and isinstance(event, nessi.ToolActionRequest):
                loop.abort()
        return event


def _args_for(name):
    if name.startswith("transfer_to"):
        return {}
    return {"task": "Do it."} if name in ("clerk", "office") else {"euros": 5}
