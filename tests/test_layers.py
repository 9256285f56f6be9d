"""import-linter checks the layers. Its patterns cannot say "private", so that rule is here."""

import ast
import importlib
import inspect

import pytest

from tests.support.outside import ROOT

SOURCE = ROOT / "src" / "nessi"
PUBLIC = ("nessi", "nessi.ai", "nessi.stores", "nessi.records", "nessi.mcp", "nessi.web", "nessi.temporal")


def imports(path):
    package = ["nessi", *path.relative_to(SOURCE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from ((".".join([*base, *filter(None, [node.module])]), alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


@pytest.mark.parametrize("layer", ["testing", "mcp", "otel", "web", "temporal", "cli"])
def test_extras_use_only_public_names(layer):
    paths = [*SOURCE.glob(f"{layer}/**/*.py"), *SOURCE.glob(f"{layer}.py")]
    used = {each for path in paths for each in imports(path) if each[0].split(".")[0] == "nessi"}
    foreign = {(module, name) for module, name in used if not module.startswith(f"nessi.{layer}")}
    assert foreign
    for module, name in foreign:
        assert module in PUBLIC
        assert name is None or f"{module}.{name}" in PUBLIC or name in importlib.import_module(module).__all__


@pytest.mark.parametrize(
    ("files", "foreign", "allowed"),
    [
        (["_*/**/*.py", "*.py"], "nessi.ai.", ["nessi.ai._for_loops"]),
        (
            ["stores/*.py"],
            "nessi.",
            ["nessi.stores", "nessi._base", "nessi._log.for_stores", "nessi.records"],
        ),
    ],
    ids=["core", "stores"],
)
def test_private_names_cross_packages_only_from_their_shared_home(files, foreign, allowed):
    paths = [path for pattern in files for path in SOURCE.glob(pattern)]
    used = {module for path in paths for module, _ in imports(path) if module.startswith(foreign)}
    assert used
    assert [module for module in used if not module.startswith(tuple(allowed))] == []


@pytest.mark.parametrize("module", [*PUBLIC, "nessi.otel", "nessi.testing"])
def test_public_signatures_can_be_read_although_other_layers_are_imported_only_for_type_checkers(module):
    module = importlib.import_module(module)
    named = [getattr(module, name) for name in module.__all__]
    members = [each for owner in filter(inspect.isclass, named) for each in inspect.getmembers(owner)]
    methods = [method for name, method in members if name == "__init__" or not name.startswith("_")]
    assert all(inspect.signature(each) for each in filter(inspect.isfunction, named + methods))
