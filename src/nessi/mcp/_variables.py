"""The `${...}` in a configuration file. One that has no value is an error, and never reaches a server."""

import os
import re
from pathlib import Path


class Variables:
    def __init__(self, path: Path, inputs: object) -> None:
        self.workspace = workspace = _workspace_of(path)
        self._known = {
            "workspaceFolder": str(workspace),
            f"workspaceFolder:{workspace.name}": str(workspace),
            "workspaceRoot": str(workspace),
            "cwd": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        for declared in inputs if isinstance(inputs, list) else ():
            match declared:
                case {"id": str(id), "default": str(default)}:
                    self._known[f"input:{id}"] = default

    def expand(self, text: str) -> str:
        return re.sub(r"\$\{([^${}]+)\}", lambda match: self._value(match[1]), text)

    def _value(self, reference: str) -> str:
        if reference.startswith("input:"):
            name = "MCP_" + re.sub(r"[^A-Z0-9]", "_", reference.upper())
            if (given := os.environ.get(name, self._known.get(reference))) is None:
                raise ValueError(f"${{{reference}}} has no value. Set the environment variable {name}")
            return given
        if reference in self._known:
            return self._known[reference]
        name, has_default, default = reference.removeprefix("env:").partition(":-")
        if ":" in name:
            raise ValueError(f"${{{reference}}} has a value only inside the editor")
        if name not in os.environ and not has_default:
            raise ValueError(f"the environment variable {name!r} is not set")
        return os.environ.get(name) or default


def _workspace_of(path: Path) -> Path:
    """The project's folder.

    For a user-wide file that is the current directory. The file's own folder would give a file server access
    to the whole home directory.
    """
    path = Path(os.path.abspath(path))
    folder = path.parent.parent if path.parent.name in (".vscode", ".cursor") else path.parent
    is_profile = path.match("User/*.json") or path.match("User/profiles/*/*.json")
    return Path.cwd() if is_profile or folder == Path(os.path.expanduser("~")) else folder
