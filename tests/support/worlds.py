"""What the model-based tests share: a world that outlives a crash, a store that fails, and a tool's effect."""

import asyncio
import itertools
import random
from dataclasses import dataclass, field

import nessi
from tests.support.loops import ListStore


@dataclass
class BaseWorld:
    """All that is outside the log, and so outlives a crash."""

    random: random.Random
    chaos: float = 0.04
    rows: list = field(default_factory=list)
    commits: list = field(default_factory=list)
    """The log's length after each append."""
    starts: list = field(default_factory=list)
    """Each with the log's length at the time."""
    faults: list = field(default_factory=list)
    """An assertion in a tool, a hook or a model would only become an error result."""
    numbers: object = field(default_factory=itertools.count)

    def unlucky(self, times=1):
        return self.random.random() < self.chaos * times

    async def dawdle(self):
        for _ in range(self.random.randrange(4)):
            await asyncio.sleep(0)


class Unreliable(ListStore):
    def __init__(self, world):
        super().__init__()
        self.world, self.rows = world, world.rows

    async def append(self, records, expected_length):
        await self.world.dawdle()
        if self.world.unlucky(0.3):
            raise nessi.StoreError("before the commit")
        await super().append(records, expected_length)
        self.world.commits.append(len(self.rows))
        await self.world.dawdle()
        if self.world.unlucky():
            raise nessi.StoreError("after the commit")


async def effect(ctx: nessi.ToolContext[BaseWorld]) -> str:
    world = ctx.deps
    if any(key == ctx.idempotency_key for key, _ in world.starts):
        world.faults.append(f"{ctx.call_id} started twice")
    world.starts.append((ctx.idempotency_key, len(world.rows)))
    await world.dawdle()
    return "done"
