"""Build the docs site into build/site, and fail on anything that a reader would miss or trip over.

Zensical checks the links between Markdown pages. The rest is checked here, in the HTML that it wrote.
"""

import subprocess
import sys
import tomllib
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import griffe

ROOT = Path(__file__).resolve().parent.parent
CONFIG = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]
SITE = ROOT / CONFIG["site_dir"]
MODULES = ["nessi"] + [
    f"nessi.{name}" for name in ("ai", "records", "stores", "web", "temporal", "mcp", "otel", "testing")
]


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str] = set()
        self.addresses: set[tuple[str, str]] = set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if value and name == "id":
                self.ids.add(value)
            elif value and name in ("href", "src"):
                self.addresses.add((tag, value))


def link_faults(pages: dict[Path, Page]) -> Iterator[str]:
    for path, page in pages.items():
        where = path.relative_to(SITE).with_suffix(".md")
        for tag, address in page.addresses:
            url = urlsplit(address)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            target = target / "index.html" if target.is_dir() else target
            if url.scheme or url.netloc:
                if url.netloc and tag != "a":
                    yield f"{where}: loads {address} from another host"
            elif not (target.is_file() and target.is_relative_to(SITE)):
                yield f"{where}: the link {address} leads to nothing in the site"
            elif url.fragment and target in pages and unquote(url.fragment) not in pages[target].ids:
                yield f"{where}: the anchor of {address} does not exist"


def navigation_faults() -> Iterator[str]:
    def listed(entry: str | list | dict) -> Iterator[str]:
        if isinstance(entry, str):
            yield entry
        else:
            for each in entry.values() if isinstance(entry, dict) else entry:
                yield from listed(each)

    written = {path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")}
    for page in written - set(listed(CONFIG["nav"])):
        yield f"{page}: is not in the nav of zensical.toml"


def _definition(name: griffe.Object | griffe.Alias) -> griffe.Object:
    return name.final_target if name.is_alias else name


def reference_faults(anchors: set[str]) -> Iterator[str]:
    """A name that two modules export needs one entry. A method may inherit its docstring."""
    package = griffe.load(
        "nessi", search_paths=[ROOT / "src"], extensions=griffe.load_extensions("griffe_inherited_docstrings")
    )
    exports: dict[griffe.Object, list[str]] = {}
    for module in (package.modules_collection[name] for name in MODULES):
        for name in module.exports:
            exports.setdefault(_definition(module[name]), []).append(f"{module.path}.{name}")
    for exported, paths in exports.items():
        parts = {"": exported}
        for name, member in exported.all_members.items() if exported.is_class else ():
            if not name.startswith("_") and (member.is_function or "property" in member.labels):
                parts[f".{name}"] = _definition(member)
        for suffix, part in parts.items():
            where = f"{part.filepath.relative_to(ROOT)}:{part.lineno}"
            if not part.has_docstring:
                yield f"{where}: {part.parent.name + suffix if suffix else paths[0]} has no docstring"
            elif not any(path + suffix in anchors for path in paths):
                yield f"{where}: {paths[0]}{suffix} is missing from docs/reference"


def main() -> int:
    build = subprocess.run([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT)
    pages = {path: Page(path) for path in SITE.rglob("*.html") if path.name != "404.html"}
    anchors = {each for page in pages.values() for each in page.ids}
    faults = sorted({*link_faults(pages), *navigation_faults(), *reference_faults(anchors)})
    print(*faults, f"Faults in the site: {len(faults)}", sep="\n")
    return bool(build.returncode or faults)


if __name__ == "__main__":
    sys.exit(main())
