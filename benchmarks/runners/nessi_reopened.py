"""One stored conversation, made of real loops. As `new` or `compacted`, the worker has never seen it."""

import nessi
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted

from .nessi import Runner as Plain

_KEPT = 40  # messages after a compaction


class Runner(Plain):
    def __init__(self, setup):
        super().__init__(setup)
        options = {"cache_bytes": 0} if setup.variant else {}
        self.compacts = setup.variant == "compacted"
        self.database = (
            Postgres(setup.postgres, **options)
            if setup.postgres
            else SQLite(f"{setup.folder}/chats.db", **options)
        )

    async def store(self, history):
        records = []
        for (
            old
        ) in history:  # before a compaction they run apart, which is quicker and leaves the same records
            store = nessi.MemoryStore() if self.compacts else self.prepare([])
            tool = nessi.tool(name=old.tool)(_returning(old.result))
            provider = Scripted(nessi.ToolCall(old.call_id, old.tool, old.args), old.answer)
            await nessi.Agent(provider, tools=[tool]).run(old.question, store=store)
            records += await store.load(0) if self.compacts else ()
        if not self.compacts:
            return None
        await self.prepare([]).append(records, 0)
        kept = min(_KEPT, 4 * len(history) - 4)
        summariser = nessi.Agent(
            Scripted(), compactor=lambda ctx: ("It was cloudy.", len(ctx.messages) - kept)
        )
        await summariser.compact(store=self.database.session("long"))
        return kept

    def prepare(self, history):
        return self.database.session("long")


def _returning(result):
    async def forecast(city: str, days: int) -> str:
        return result

    return forecast
