"""A docstring as a tool's description and its notes on parameters.

No text is lost: a note is cut out of the docstring only where it is found word for word, and all the rest
is the description. docstring_parser's own description would lack whatever it does not understand.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

_HEADINGS = ("Args", "Arguments", "Parameters", "Params", "Keyword Args", "Keyword Arguments")
_MARKUP = re.compile(rf"^(?:(?:{'|'.join(_HEADINGS)}):\s*$|---|[:@]\w)", re.M)
_CUT = "\ufdd0"  # a noncharacter, which marks where a note was
_EMPTIED_SECTION = re.compile(
    rf"^(?:{'|'.join(_HEADINGS)})(?::|\n-+) *\n(?:\s*{_CUT}\n)+(?=\s*\Z|\n+\S|.*:\n)", re.M
)
_DASH = r" +[-\u2013\u2014]+ "
_PLAIN_TYPE = re.compile(r"(?:\W|\b(?:str|int|float|bool|list|dict|tuple|set|None|optional|of|or)\b)*", re.I)


def read_docstring(text: str, names: Collection[str], typed: Collection[str]) -> tuple[str, dict[str, str]]:
    """The description, and the notes on `names`. For those in `typed`, the schema already tells a plain type."""
    if not names or not _MARKUP.search(text):
        return text, {}
    notes: dict[str, str] = {}
    text += "\n"
    for name, words in _entries(text):
        if name not in names or name in notes:
            continue
        entry = re.compile(
            rf"^ *(?:[:@](?:param|parameter|arg|argument|key|keyword) +(?P<before>[^:\n]* )?|[-*] )?{re.escape(name)}"
            rf"(?P<after> *\(.*?\)(?=:|{_DASH})| *:.*(?=\n))??(?: *:|{_DASH}|(?=\n))\s*"
            + r"\s+".join(map(re.escape, words))
            + r" *\n",
            re.M,
        )
        if found := entry.search(text):
            kind = f"{found['before'] or ''}{found['after'] or ''}".strip(" :")
            if not kind or (name in typed and _PLAIN_TYPE.fullmatch(kind)):
                notes[name] = " ".join(words)
            else:
                notes[name] = " ".join([kind if kind.startswith("(") else f"({kind})", *words])
            text = f"{text[: found.start()]}{_CUT}\n{text[found.end() :]}"
    text = _EMPTIED_SECTION.sub("", text).replace(f"{_CUT}\n", "")
    return re.sub(r"\n{3,}", "\n\n", text).strip(), notes


def _entries(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each parameter's name and note, in any style."""
    from docstring_parser import Docstring, ParseError, epydoc, google, numpydoc, rest

    # Told of no other sections, the parser does not give up over a mistake in one of them.
    sections = [google.Section(heading, "param", google.SectionType.MULTIPLE) for heading in _HEADINGS]

    def parse_google(text: str) -> Docstring:
        with_colons = re.sub(rf"^( +)(?:[-*] )?(\w+(?: *\(.*?\))?)(?::|{_DASH})", r"\1\2: ", text, flags=re.M)
        return google.GoogleParser(sections).parse(f"\n{with_colons}")

    parsers: list[Callable[[str], Docstring]] = [parse_google, numpydoc.parse, rest.parse, epydoc.parse]
    for parse in parsers:
        with suppress(ParseError, IndexError):  # it raises the second for a field without a name
            for entry in parse(text).params:
                if words := (entry.description or "").split():
                    yield entry.arg_name.strip(), words
