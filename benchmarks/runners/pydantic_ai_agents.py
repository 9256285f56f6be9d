"""It has no hand-over of its own: an output tool ends one agent's run, and the next starts from its messages."""

from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    NativeOutput,
    RunContext,
    ToolOutput,
    UsageLimits,
    messages,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..workloads import HELP, KEY, MAX_TURNS, PROMPT, SYSTEM_PROMPT, Role, Script
from ._table import Table

_LIMITS = UsageLimits(request_limit=MAX_TURNS)


def _transfer() -> int:
    """Hands the conversation over."""
    return 1


class Runner:
    def __init__(self, setup):
        provider = OpenAIProvider(base_url=f"{setup.url}/v1", api_key=KEY)

        def agent(script, **options):
            return Agent(
                OpenAIChatModel(script.model, provider=provider), instructions=SYSTEM_PROMPT, **options
            )

        script, self.updates = Script.of(setup.model), 0
        if script.value_chars:
            self.agents, self.run = [agent(script, output_type=NativeOutput(Table))], self.stream_value
        elif script.role == Role.DELEGATES:
            inner = agent(script.helper)

            async def helper(ctx: RunContext, task: str) -> str:
                return (await inner.run(task, usage=ctx.usage, usage_limits=_LIMITS)).output

            helper.__doc__ = HELP
            self.agents = [agent(script, tools=[helper])]
        else:
            self.agents = [
                agent(
                    script._replace(role=role),
                    output_type=[str, ToolOutput(_transfer, name=f"transfer_to_{to}")],
                )
                for role, to in ((Role.FIRST, "second"), (Role.SECOND, "first"))
            ]

    def prepare(self, history):
        return []

    async def stream_value(self, history, on_text):
        self.updates = 0
        async with self.agents[0].run_stream(PROMPT) as result:
            async for value in result.stream_output():  # noqa: B007
                self.updates += 1
        on_text(value.model_dump_json())

    async def run(self, history, on_text):
        for turn in range(MAX_TURNS):
            agent, prompt = self.agents[turn % len(self.agents)], None if turn else PROMPT
            async with agent.run_stream_events(
                prompt, message_history=history, usage_limits=_LIMITS
            ) as events:
                async for event in events:
                    match event:
                        case messages.PartDeltaEvent(delta=messages.TextPartDelta()):
                            on_text(event.delta.content_delta)
                        case messages.PartStartEvent(part=messages.TextPart()):
                            on_text(event.part.content)
                        case AgentRunResultEvent(result=result):
                            history = result.all_messages()
            if isinstance(result.output, str):
                return
