from uuid import uuid4

from agents import SQLiteSession

from ..workloads import PROMPT, responses_history
from .openai_agents import Runner as Plain


class Runner(Plain):
    stored = None

    def __init__(self, setup):
        super().__init__(setup)
        self.path = f"{setup.folder}/chats.db"
        self.sessions = []  # kept open: with its last connection, SQLite would drop the WAL and start anew

    async def store(self, history):
        self.stored = "long"
        await self.prepare([])["session"].add_items(responses_history(history))

    def prepare(self, history):
        self.sessions.append(SQLiteSession(self.stored or uuid4().hex, self.path))
        return {"input": PROMPT, "session": self.sessions[-1]}
