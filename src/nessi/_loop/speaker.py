"""An agent as it takes part in one loop. When the agent changes between turns, the loop takes a new speaker."""

from typing import Any

from .._base.callbacks import settled
from .._context import LoopContext
from .._log.conversation import Conversation
from .._log.view import View
from .._tools.definition import Toolset
from ..ai import NessiError, Options, Request, ResponseFormat
from .reporter import Reporter
from .settings import RunOptions, Settings

_NO_TOOLS = Toolset(())


class Speaker:
    def __init__(
        self, agent: Settings, conversation: Conversation, loop_id: str, options: RunOptions
    ) -> None:
        self.agent = agent
        self.view = View(
            conversation,
            loop_id,
            f"{agent.provider.name}:{agent.provider.model}",
            agent.max_tool_result_chars,
        )
        self.tools = agent.fixed_tools or _NO_TOOLS
        """This turn's: the same set gives the model its schemas and runs its calls."""
        self._conversation = conversation
        self._loop_id = loop_id
        self._options = options

    def context(self) -> LoopContext[Any]:
        loop = self._conversation.loops.get(self._loop_id)
        return LoopContext(
            agent_id=self.agent.agent_id,
            loop_id=self._loop_id,
            turn_index=len(loop.turns) if loop else 0,
            deps=self._options.get("deps"),
            credits=self._options.get("credits"),
            provider=self.agent.provider,
            messages=self.view.messages(),
            count_tokens=lambda: self.view.tokens(Options(self.agent.system_prompt, self.tools.specs)),
        )

    async def resolve_tools(self, reporter: Reporter) -> None:
        if self.agent.fixed_tools is None:
            self.tools = await reporter.consult("resolver", self._resolved)

    async def _resolved(self) -> Toolset:
        tools = self.agent.tools
        members = await settled(tools(self.context())) if callable(tools) else tools
        try:
            return Toolset(members)
        except (TypeError, ValueError) as error:  # nessi's own words, which are safe to show
            raise NessiError(str(error)) from error

    def request(self, response_format: ResponseFormat | None) -> Request:
        agent, messages = self.agent, self.view.messages()
        return Request(
            messages=messages,
            new_messages=len(messages) - self.view.new_from,
            conversation=self._conversation.key,
            system_prompt=agent.system_prompt,
            tools=self.tools.specs,
            response_format=response_format,
            temperature=agent.temperature,
            max_output_tokens=agent.max_output_tokens,
            reasoning_effort=agent.reasoning_effort,
            extra_body=agent.extra_body,
        )
