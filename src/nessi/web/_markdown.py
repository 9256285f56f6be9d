"""Markdown as a tree of plain data, from which the page makes elements. No HTML is read or written.

It is CommonMark with GitHub's tables, task lists and bare links, except that nothing which looks like maths or
a name in code loses a sign. A text has no tree, and stays as it is, if it is too deep, too slow to parse or would
grow out of all proportion.
"""

import asyncio
import re
import time
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin
from starlette.exceptions import HTTPException

type Node = str | list[Any]
"""A text, or `[tag, properties, *children]`."""

_REQUEST_CHARS = 250_000
_QUICK_CHARS = 1000
_SECONDS = 2
_DEPTH = 40
_MATHS_LINES = 200
_TOKENS_PER_CHAR = 4  # a table's missing cells are filled in
_LINK_CHARS_PER_CHAR = 20  # each use of a link's definition repeats its address

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_DISPLAY = re.compile(r"`[^`]*`|(\$\$|\\\[|\\begin\{[a-zA-Z]{1,20}\*?\})")
_MATHS = re.compile(
    r"""\\\( .{1,2000}? \\\)
      | (?P<display> \$\$ [^`]{1,8000}? \$\$
                   | \\\[ [^`]{1,8000}? \\\]
                   | \\begin\{(?P<name>[a-zA-Z]{1,20}\*?)\} [^`]{0,8000}? \\end\{(?P=name)\}
                   | (?:\$\$|\\\[)\n [^`]{0,8000} \Z )
      | (?<![0-9A-Za-z$]) \$ (?![\s*]) [^$`\n]{1,500} (?<![\s\\]) \$ (?![0-9A-Za-z{])  # but no prices
    """,
    re.VERBOSE | re.DOTALL,
)
_DUNDER = re.compile(r"__[A-Za-z][A-Za-z0-9_]{0,60}__")


class _TooMuch(Exception):
    pass


async def trees(texts: list[str]) -> list[dict[str, Any] | None]:
    size = sum(map(len, texts))
    if size > _REQUEST_CHARS or len(texts) > 1000:
        raise HTTPException(
            413, f"A request takes at most 1,000 texts, of {_REQUEST_CHARS:,} characters in all."
        )
    return _trees(texts) if size <= _QUICK_CHARS else await asyncio.to_thread(_trees, texts)


def _trees(texts: list[str]) -> list[dict[str, Any] | None]:
    deadline = time.thread_time() + _SECONDS
    return [_tree(text, deadline) for text in texts]


def _tree(text: str, deadline: float) -> dict[str, Any] | None:
    """More text can change only the last two blocks, so a stream is next sent from `settledLines` on."""
    try:
        tokens = _parser().parse(text, {"deadline": deadline})
        if _link_chars(tokens) > _LINK_CHARS_PER_CHAR * len(text):
            return None
        blocks = _nodes(tokens)
    except _TooMuch:
        return None
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    settled = max(len(starts) - 2, 0)
    last = tokens[-1] if tokens else None
    return {
        "blocks": blocks,
        "settledBlocks": settled,
        "settledLines": starts[settled] if settled else 0,
        "inCode": bool(last and last.type == "fence" and last.content and text.endswith(last.content)),
    }


def _link_chars(tokens: list[Token]) -> int:
    return sum(
        len(str(each.attrs.get("href") or each.attrs.get("src", ""))) + _link_chars(each.children or [])
        for each in tokens
        if each.attrs or each.children
    )


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"tasklists": True}).use(gfm_autolink_plugin)
    parser.validateLink = lambda url: bool(_LINK.match(url))  # type: ignore[method-assign]
    parser.block.ruler.before("table", "limits", _check_limits, {"alt": ["blockquote"]})  # and at each row
    parser.block.ruler.before("lheading", "maths", _maths_lines, {"alt": ["paragraph"]})
    parser.inline.ruler.before("text", "limits", _check_limits)
    parser.inline.ruler.before("escape", "maths", _maths)
    parser.inline.ruler.at("emphasis", _emphasis)
    return parser


def _check_limits(state: StateBlock | StateInline, *position: object) -> bool:
    is_bloated = len(state.tokens) > _TOKENS_PER_CHAR * len(state.src) + 100
    if is_bloated or state.level > _DEPTH or time.thread_time() > state.env["deadline"]:
        raise _TooMuch
    return False


def _maths_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keep the lines of a formula in one paragraph, so that `- 3x` begins no list and `=` makes no heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    text, closer = line(first), ""
    for found in _DISPLAY.finditer(text):
        if found[1]:
            closer = found[1].replace("[", "]").replace("\\begin", "\\end")
            is_open = text.count("$$") % 2 if closer == "$$" else closer not in text[found.end() :]
            break
    if not closer or not is_open or state.is_code_block(first):
        return False
    below = range(first + 1, min(end, first + _MATHS_LINES))
    last = next((number for number in below if closer in line(number) or "`" in line(number)), None)
    if last is None or "`" in line(last).partition(closer)[0]:
        if text.strip() != found[1]:
            return False
        last = next((number - 1 for number in below if state.isEmpty(number)), below.stop - 1)  # cut off
    elif (
        text[: found.start()] and text[found.end() :].strip() and any(map(state.isEmpty, range(first, last)))
    ):
        return False  # two mentions of the sign, in different paragraphs
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = (
            state.getLines(first, state.line, state.blkIndent, False).strip(),
            [],
        )
        state.push("paragraph_close", "p", -1)
    return True


def _maths(state: StateInline, silent: bool) -> bool:
    if not (found := _MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("maths", "span", 0)
        token.content, token.info = found[0], "maths display" if "\n" in found[0] else "maths"
    state.pos = found.end()
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """The stars of `2*3*4`, `x**2` and `src/**/*.py`, and the underscores of `__init__`, are no marks."""
    source, start = state.src, state.pos
    if not silent and (name := _DUNDER.match(source, start, state.posMax)):
        state.pending += name[0]
        state.pos = name.end()
        return True
    if not emphasis.tokenize(state, silent):
        return False
    if source[start] == "*":
        before, after = source[start - 1 : start], source[state.pos : state.pos + 1]
        is_path = before == "/" and after in ("/", ".")
        if is_path or _is_operand(before, ")]}^"):
            count = state.pos - start
            is_operator = is_path or after.isdigit() or (count == 1 and _is_operand(after, "([{"))
            for delimiter in state.delimiters[-count:]:
                delimiter.open = False
                delimiter.close = delimiter.close and not is_operator
    return True


def _is_operand(character: str, brackets: str) -> bool:
    """Latin, Greek and Cyrillic only: Chinese has emphasis in the middle of what looks like a word."""
    return bool(character) and (character in brackets or (character.isalnum() and character < "\u0530"))


def _nodes(tokens: list[Token], depth: int = 0) -> list[Node]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        if token.nesting > 0:
            stack.append(_element(token))
            if len(stack) + depth > _DEPTH:
                raise _TooMuch
        elif token.nesting < 0:
            node = stack.pop()
            stack[-1].append(["div", {"className": "table"}, node] if token.tag == "table" else node)
        else:
            stack[-1] += _leaves(token, len(stack) + depth)
    return stack[0]


def _element(token: Token) -> list[Any]:
    match token.type:
        case "heading_open":  # the page's own title is the h1
            return [f"h{min(int(token.tag[1]) + 1, 6)}", {}]
        case "link_open":
            return ["a", {"href": token.attrs["href"]}]
        case "ordered_list_open":
            return ["ol", {"start": token.attrs.get("start", 1)}]
        case "list_item_open" if "checked" in token.meta:
            box = {"type": "checkbox", "disabled": True, "checked": token.meta["checked"]}
            return ["li", {"className": "task"}, ["input", box]]
        case "th_open" | "td_open":
            return [token.tag, {"className": str(token.attrs.get("style", "")).removeprefix("text-align:")}]
    return [token.tag, {}]


def _leaves(token: Token, depth: int) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or [], depth)
        case "fence" | "code_block":
            return [["figure", {"language": token.info.strip().partition(" ")[0][:30]}, token.content]]
        case "image":  # loading it would tell its host what the model put into the address
            label = _nodes(token.children or [], depth) or [str(token.attrs["src"])]
            return [["a", {"href": token.attrs["src"]}, *label]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "maths":
            return [["span", {"className": token.info}, token.content]]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "hr":
            return [["hr", {}]]
    return [token.content] if token.content else []
