"""What an agent's options tell of its tools before it runs. Those that a resolver gives are not known."""

from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from nessi import Agent, Tool, ToolError


def find_tool(agent: Agent, agent_id: str | None, name: str) -> Tool[..., Any] | None:
    """Among those of the agent, its team and its sub-agents. None unless exactly one fits."""
    found: dict[object, Tool[..., Any]] = {}
    agents: list[Any] = [agent, *agent.members.values()]
    for each in agents:
        for tool in _own_tools(each):
            if (each.agent_id, tool.name) == (agent_id, name):
                found[tool.function] = tool
            if isinstance(inner := getattr(tool.function, "__self__", None), Agent) and inner not in agents:
                agents += [inner, *inner.members.values()]
    return found.popitem()[1] if len(found) == 1 else None


def _own_tools(agent: Agent) -> list[Tool[..., Any]]:
    if agent.fixed_tools:
        return list(agent.fixed_tools.by_name.values())
    entries: Any = () if callable(agent.tools) else agent.tools
    return [entry for entry in entries if isinstance(entry, Tool)]


def described(tool: Tool[..., Any]) -> dict[str, object]:
    returns = None
    if tool.is_client and tool.signature and tool.signature.output:
        with suppress(PydanticUserError):
            returns = tool.signature.output.json_schema()
    return {"description": tool.spec.description, "parameters": tool.spec.parameters, "returns": returns}


def problems_with(tool: Tool[..., Any], args: dict[str, Any]) -> str | None:
    """What the function's own validators say. The store checks only the JSON Schema."""
    if signature := tool.signature:
        try:
            signature.validate(args)
        except ToolError as error:
            return str(error)
        except Exception as error:
            return signature.explain(error, tool.name)
    return None
