"""Typed output, middleware, sub-agents and teams. The script says which, and the variant adds to it.

The variant's words are `middleware`, and `sync`, `chat`, `sqlite` or `web` for the way in.
"""

import sys
from pathlib import Path
from uuid import uuid4

import nessi

from ..workloads import HELP, KEY, MAX_TURNS, PROMPT, SYSTEM_PROMPT, Role, Script
from .nessi import Runner as Plain

AGENTS = []  # for the file that --agent loads


class Unchanged(nessi.Middleware):
    async def input(self, ctx, message):
        return message

    async def request(self, ctx, request):
        return request

    async def reply(self, ctx, message):
        return message

    async def call(self, ctx, call, next):
        return await next()


class Runner(Plain):
    def __init__(self, setup):
        def agent(script, **options):
            provider = nessi.ai.openai_compatible(script.model, base_url=f"{setup.url}/v1", api_key=KEY)
            return nessi.Agent(provider, system_prompt=SYSTEM_PROMPT, max_turns=MAX_TURNS, **options)

        script, self.words, self.updates = Script.of(setup.model), setup.variant.split(), 0
        if script.value_chars:
            from ._table import Table

            self.agent = agent(script, output=Table)
        elif script.role == Role.DELEGATES:
            helper = agent(script.helper, agent_id="helper", description=HELP)
            self.agent = agent(script, tools=[helper.as_tool(parallel=True)])
        elif script.role == Role.FIRST:
            second = agent(script._replace(role=Role.SECOND), agent_id="second")
            self.agent = agent(script, agent_id="first", team=[second])
        else:
            middleware = [Unchanged() for _ in range(5)] if "middleware" in self.words else []
            self.agent = agent(script, tools=setup.tools, middleware=middleware)
        if "chat" in self.words:
            from .nessi_cli import Runner as Command

            AGENTS.append(self.agent)
            file = Path(setup.folder, "bot.py")
            file.write_text(f"from {__name__} import AGENTS\nagent = AGENTS[-1]\n")
            self.run = Command(setup).run
            sys.argv = ["nessi", "chat", "--agent", f"{file}:agent", PROMPT]
        elif "sqlite" in self.words or "web" in self.words:
            database = nessi.stores.SQLite(Path(setup.folder, "nessi.db"))
            self.prepare = lambda history: database.session(uuid4().hex)
            if "web" in self.words:
                self.app = nessi.web.App(self.agent, database, user=lambda request: "ada")
                self.run = self._post

    async def _post(self, store, on_text):
        from ._web import post

        self.updates = await post(self.app, store.id, bool(self.agent.output), on_text)

    async def run(self, store, on_text):
        loop, is_typed, self.updates = self.agent.run(PROMPT, store=store), bool(self.agent.output), 0

        def take(event):
            if isinstance(event, nessi.BlockDelta):
                if not is_typed and event.kind == "text":
                    on_text(event.delta)
            elif isinstance(event, nessi.OutputDelta):
                self.updates += 1
            elif is_typed and isinstance(event, nessi.LoopEnd):
                on_text(event.output.model_dump_json())

        if "sync" in self.words:
            for event in loop:
                take(event)
        else:
            async for event in loop:
                take(event)
