import agents
from openai import AsyncOpenAI

from ..workloads import HELP, KEY, SYSTEM_PROMPT, Role, Script
from .openai_agents import Runner as Plain


class Runner(Plain):
    def __init__(self, setup):
        agents.set_tracing_disabled(True)
        client, script = AsyncOpenAI(base_url=f"{setup.url}/v1", api_key=KEY), Script.of(setup.model)

        def agent(name, script, **options):
            model = agents.OpenAIChatCompletionsModel(script.model, client)
            return agents.Agent(name=name, model=model, instructions=SYSTEM_PROMPT, **options)

        if script.role == Role.DELEGATES:
            helper = agent("helper", script.helper).as_tool("helper", HELP)
            self.agent = agent("main", script._replace(role=Role.DELEGATES_AS_INPUT), tools=[helper])
        else:
            self.agent = agent("first", script)
            self.agent.handoffs = [agent("second", script._replace(role=Role.SECOND), handoffs=[self.agent])]
