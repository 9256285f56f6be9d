"""A request's tools and its tool choice, in forms that a vendor cannot refuse."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ._errors import ProviderError
from ._request import CommonTool, Options, VendorTool


def vendor_tools(options: Options, forms: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The definitions to send. `forms` has this vendor's "web_search" and "code_execution", if any."""
    definitions = []
    for tool in options.tools:
        if isinstance(tool, CommonTool) and tool.name not in forms:
            raise no_such_tool(tool)
        if isinstance(tool, VendorTool):
            definitions.append(dict(forms[tool.name] if isinstance(tool, CommonTool) else tool.definition))
    return definitions


def no_such_tool(tool: VendorTool) -> ProviderError:
    text = f"this provider has no {tool.name} tool of its own. Leave it out, or use another provider."
    return ProviderError(text, reason="unsupported_tool")


def with_usable_choice[O: Options](options: O, *, can_force: bool = True) -> O:
    """Afterwards `tool_choice` is None, or there are tools and it is "none", "required" or a function's name."""
    choice = options.tool_choice
    if choice is None:
        return options
    if choice == "none" and options.tools:
        return options
    if can_force and any(choice in ("required", tool.name) for tool in options.functions):
        return options
    return asked_in_prompt(options)


def asked_in_prompt[O: Options](options: O) -> O:
    """For a model that cannot be forced: it gets only the tools that it may call, and is asked to call one."""
    choice, tools, wish = options.tool_choice, options.tools, None
    if choice == "none":
        tools = ()
    elif choice == "required" and tools:
        wish = "Begin your reply by calling one of your tools."
    elif choice != "auto" and (named := [tool for tool in tools if tool.name == choice]):
        tools, wish = named, f"Begin your reply by calling the tool {choice}."
    prompt = "\n\n".join(filter(None, (options.system_prompt, wish))) or None
    return replace(options, tool_choice=None, tools=tools, system_prompt=prompt)
