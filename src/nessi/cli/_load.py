"""Loads agents and tools from the Python files that a user names."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

import click

from .. import Agent
from ..ai import ResponseFormat


def load_object(spec: str, form: str = "FILE:NAME, such as app.py:agent") -> object:
    """The value that "FILE:NAME" stands for."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise click.UsageError(f"Expected {form}, not {spec!r}.")
    if not Path(file).is_file() and Path(f"{file}.py").is_file():  # as uvicorn takes it
        raise click.UsageError(f"Name the file, not the module: {file}.py:{name}")
    values = vars(load_module(Path(file)))
    if name not in values:
        agents = ", ".join(key for key, value in values.items() if isinstance(value, Agent))
        raise click.ClickException(f"{file} defines no {name!r}." + (agents and f" Its agents: {agents}."))
    return values[name]


def load_agent(spec: str) -> Agent:
    found = load_object(spec)
    if not isinstance(found, Agent):
        raise click.ClickException(f"{spec} is a {type(found).__name__}, not a nessi.Agent.")
    return found


def load_deps(spec: str | None) -> object:
    return None if spec is None else load_object(spec, "FILE:NAME, such as app.py:deps")


def load_type(spec: str) -> Any:
    """Functions are refused, since pydantic would take one as a type and call it with what the model wrote."""
    found = load_object(spec, "FILE:TYPE, such as app.py:Receipt")
    is_alias = get_origin(found) or type(found).__name__ in ("TypeAliasType", "NewType")
    if not (is_alias or isinstance(found, type | ResponseFormat)):
        raise click.ClickException(f"{spec} is not a type, but a value of the type {type(found).__name__}.")
    return found


def load_module(path: Path) -> ModuleType:
    """Run a file once. It can import the files beside it, but installed packages of the same name win."""
    file = path.absolute()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise click.ClickException(f"Cannot read {path}: {error.strerror}.") from error
    if b"\0" in source:
        raise click.ClickException(
            f"{path} is not Python source in UTF-8. If it is UTF-16, save it as UTF-8."
        )
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    name = _module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise click.ClickException(f"Cannot load {path}: {describe(error, file)}") from error
    return module


def describe(error: BaseException, file: Path | None = None) -> str:
    """An exception in a line, with the last place that it passed in `file`, or anywhere."""
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if file is None or frame.filename == str(file)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _module_name(file: Path) -> str:
    """The name that `import` finds it by, if any, so that a neighbour's import does not run it again."""
    if file.stem.isidentifier():
        if file.stem in sys.modules:
            origin = getattr(sys.modules[file.stem], "__file__", None)
        else:
            origin = getattr(importlib.util.find_spec(file.stem), "origin", None)
        if origin == str(file):
            return file.stem
    return str(file).replace(".", "_")
