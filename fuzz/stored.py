"""Checks and seeds for what a database holds: records and checkpoints, one a line."""

import asyncio
import contextlib
import sqlite3

import nessi
from nessi import ai
from nessi._log.checkpoints import due_checkpoint
from nessi._log.conversation import Conversation
from nessi.testing import Scripted
from tests.support.outside import ROOT


def check_records(data):
    """A damaged log gives nessi's own error, and any other can be shown and sent."""
    try:
        records = [nessi.from_json(line, nessi.Record) for line in data.splitlines() if line]
    except ValueError:
        return
    store = nessi.MemoryStore()

    async def read():
        await store.append(records, 0)
        with contextlib.suppress(nessi.NessiError):
            nessi.to_json([await store.state(), await store.loops(), ai.repair(await store.messages())])

    with contextlib.suppress(StopIteration):
        read().send(None)  # a store in memory never waits


def sample(format):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript((ROOT / f"tests/stores/format-{format}.sql").read_text("utf-8"))
        rows = database.execute("SELECT body FROM nessi_records ORDER BY position")
        return [body.encode() for (body,) in rows]


def record_seeds(format):
    rows = sample(format)
    return [b"\n".join(rows[:count]) for count in range(2, len(rows) + 1)]


RECORDS = [nessi.from_json(row, nessi.Record) for row in sample(2)]


def checkpoints():
    """Those that are due as the sample grows, by how many records they stand for."""
    due = (due_checkpoint(Conversation.of(RECORDS[:count])) for count in range(len(RECORDS) + 1))
    return {each.length: nessi.to_json(each).encode() for each in due if each}


CHECKPOINTS = checkpoints()


class Checkpointed(nessi.MemoryStore):
    """Holds a sound log, and a checkpoint that may be damaged."""

    checkpoint = b""

    def _take_fold(self):
        return None  # or the checkpoint would be read only once

    async def _load_from_checkpoint(self):
        return self.checkpoint, await self.load(max(CHECKPOINTS) - 1)


def check_checkpoint(data):
    """The conversation goes on, or the error is nessi's own."""
    store = Checkpointed()
    store.checkpoint = data

    async def run():
        await store.append(RECORDS, 0)
        try:
            nessi.to_json(await store.state())
            assert (await nessi.Agent(Scripted("Hello")).run("Hi", store=store)).text == "Hello"
        except nessi.NessiError as error:
            assert isinstance(error, nessi.StoreError) or isinstance(error.__cause__, nessi.StoreError)

    asyncio.run(run())


def checkpoint_seeds():
    return [CHECKPOINTS[max(CHECKPOINTS)]]
