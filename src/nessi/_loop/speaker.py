"""The agents of one loop. The one whose turn it is speaks, with its own prompt, tools and view of the history."""

from typing import Any

from .._base.callbacks import settled
from .._context import LoopContext
from .._log.conversation import Conversation
from .._log.view import View
from .._output.goal import Goal
from .._tools.toolset import Toolset
from ..ai import NessiError, Options, Request
from ..ai._for_loops import origin_of
from .hooks import Hooks
from .loans import Loans
from .reporter import Reporter
from .settings import LoopOptions, Prompt, Settings

_NO_TOOLS = Toolset(())
_NO_LOANS = Loans()  # never used: only a request hook is lent messages


class Team:
    """The agent that the loop began with, and those that it can hand over to."""

    def __init__(
        self,
        leader: Settings,
        conversation: Conversation,
        loop_id: str,
        options: LoopOptions,
        outer: Hooks | None,
    ) -> None:
        self.leader = leader
        self.conversation = conversation
        self.loop_id = loop_id
        self.options = options
        self.hooks = outer + leader.hooks if outer else leader.hooks
        self.signs_replies = bool(outer or leader.team) or leader.agent_id != "main"
        self._speakers: dict[str, Speaker] = {}

    @property
    def speaker(self) -> Speaker:
        """Open calls stay with the agent that made them, also after it has handed over."""
        conversation = self.conversation
        return self.member(conversation.caller_id if conversation.open_calls else conversation.agent_id)

    def member(self, agent_id: str | None) -> Speaker:
        agent = self.leader.members.get(agent_id or "", self.leader)
        if agent.agent_id not in self._speakers:
            self._speakers[agent.agent_id] = Speaker(agent, self)
        return self._speakers[agent.agent_id]

    def close(self) -> None:
        """The speakers refer back to it, which would keep the conversation until a garbage collection."""
        self._speakers.clear()


class Speaker:
    def __init__(self, agent: Settings, team: Team) -> None:
        leader, options, provider = team.leader, team.options, agent.provider
        self.agent = agent
        self.team = team
        self.options = options
        self.hooks = team.hooks if agent is leader else team.hooks + agent.hooks
        self.signature = agent.agent_id if team.signs_replies else None
        self.goal = goal_of(agent if leader.output is None else leader, options)
        self.view = View(team.conversation, team.loop_id, origin_of(provider), agent.max_tool_result_chars)
        self.loans = Loans() if self.hooks.request else _NO_LOANS
        self._conversation = team.conversation
        self._loop_id = team.loop_id
        self._hand_overs = [tool for id, tool in leader.hand_overs.items() if id != agent.agent_id]
        self._prompt = agent.system_prompt if isinstance(agent.system_prompt, str) else None
        self.has_tools = agent.fixed_tools is None or bool(agent.fixed_tools.specs or self._hand_overs)
        self.tools = self._completed(agent.fixed_tools) if agent.fixed_tools else _NO_TOOLS
        """This turn's: the same set gives the model its schemas and runs its calls."""

    def context(self) -> LoopContext[Any]:
        loop = self._conversation.loops.get(self._loop_id)
        return LoopContext(
            agent_id=self.agent.agent_id,
            loop_id=self._loop_id,
            turn_index=len(loop.turns) if loop else 0,
            deps=self.options.get("deps"),
            credits=self.options.get("credits"),
            provider=self.agent.provider,
            messages=self.view.messages(),
            count_tokens=lambda: self.view.tokens(Options(self._prompt, self.tools.specs)),
        )

    async def resolve_tools(self, reporter: Reporter) -> None:
        if self.agent.fixed_tools is None:
            self.tools = await reporter.consult("resolver", self._resolved_tools)

    async def next_request(self, reporter: Reporter, *, is_first: bool) -> Request:
        agent, goal = self.agent, self.goal
        await self.resolve_tools(reporter)
        if callable(agent.system_prompt):
            self._prompt = await reporter.consult("system_prompt", self._written_prompt, agent.system_prompt)
        prompt, format, messages = self._prompt, None, self.view.messages()
        if goal:
            prompt = "\n\n".join(filter(None, (prompt, goal.instruction(with_tools=self.has_tools))))
            format = (
                goal.format if not self.has_tools and agent.provider.supports_format(goal.format) else None
            )
        return Request(
            messages=messages,
            new_messages=len(messages) - self.view.new_from,
            conversation=self._conversation.key,
            system_prompt=prompt,
            tools=self.tools.specs,
            tool_choice=self._tool_choice(reporter) if is_first else None,
            response_format=format,
            temperature=agent.temperature,
            max_output_tokens=agent.max_output_tokens,
            reasoning_effort=agent.reasoning_effort,
            extra_body=agent.extra_body,
        )

    def _tool_choice(self, reporter: Reporter) -> str | None:
        choice = self.options.get("tool_choice", self.agent.tool_choice)
        names = [spec.name for spec in self.tools.specs]
        if choice in (None, "auto", "required", "none", *names):
            return choice
        if "tool_choice" in self.options and self.agent is not self.team.leader:
            return None  # it was meant for the agent that has handed over
        text = f"it names {choice!r}, but the tools are: {', '.join(names) or 'none'}."
        raise reporter.fail(NessiError(text), "tool_choice")

    async def _written_prompt(self, write: Prompt) -> str | None:
        prompt = await settled(write(self.context()))
        if not isinstance(prompt, str | None):
            raise NessiError(f"it must return a string, not {type(prompt).__name__}.")
        return prompt

    async def _resolved_tools(self) -> Toolset:
        tools = self.agent.tools
        members = await settled(tools(self.context())) if callable(tools) else tools
        try:
            return self._completed(Toolset(members))
        except (TypeError, ValueError) as error:  # nessi's own words, which are safe to show
            raise NessiError(str(error)) from error

    def _completed(self, own: Toolset) -> Toolset:
        submit = [self.goal.submit_beside(own)] if self.goal and self.has_tools else []
        return own.plus([*self._hand_overs, *submit])


def goal_of(agent: Settings, options: LoopOptions) -> Goal | None:
    """An agent's check is for its own output, so it does not apply to another that a loop asks for."""
    output = options.get("output", agent.output)
    if output is None:
        return None
    check = options.get("check", agent.check if output == agent.output else None)
    retries = options.get("output_retries", agent.output_retries)
    return Goal(output, check, retries, options.get("output_name"), is_unattended="output_name" in options)
