"""`durability="sync"` stores a step before the next one starts, as nessi does. The default does not wait."""

from contextlib import AsyncExitStack
from uuid import uuid4

import aiosqlite
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from .langchain import Runner as Plain


class Runner(Plain):
    stored = None

    async def open(self):
        self.stack = AsyncExitStack()
        if self.setup.postgres:
            saver = await self.stack.enter_async_context(
                AsyncPostgresSaver.from_conn_string(self.setup.postgres)
            )
        else:
            # The worker reads this connection's settings from its own thread.
            connection = aiosqlite.connect(f"{self.setup.folder}/chats.db", check_same_thread=False)
            saver = AsyncSqliteSaver(await connection)
        await saver.setup()
        await super().open(saver)

    async def store(self, history):
        self.stored = "long"
        config = {"configurable": {"thread_id": self.stored}}
        await self.graph.aupdate_state(config, {"messages": self.prepare(history)}, as_node="model")

    async def run(self, messages, on_text):
        await super().run(messages, on_text, durability="sync", thread_id=self.stored or uuid4().hex)
