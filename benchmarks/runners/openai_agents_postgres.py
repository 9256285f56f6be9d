from agents.extensions.memory import SQLAlchemySession
from sqlalchemy.ext.asyncio import create_async_engine

from ..workloads import PROMPT, responses_history
from .openai_agents import Runner as Plain


class Runner(Plain):
    def __init__(self, setup):
        super().__init__(setup)
        self.postgres = setup.postgres

    async def store(self, history):
        self.engine = create_async_engine(self.postgres.replace("postgresql:", "postgresql+asyncpg:"))
        session = SQLAlchemySession("long", engine=self.engine, create_tables=True)
        await session.add_items(responses_history(history))

    def prepare(self, history):
        return {"input": PROMPT, "session": SQLAlchemySession("long", engine=self.engine)}
