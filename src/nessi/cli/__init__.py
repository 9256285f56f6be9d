"""The `nessi` command. Each subcommand is the click command of the same name in the module of that name."""

import sys

from ..ai import needs_extra

__all__ = ["main"]


def main() -> None:
    """Run the `nessi` command with the arguments of this process, and exit with its status."""
    try:
        with needs_extra("cli"):
            from ._group import group
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    group(prog_name="nessi")
