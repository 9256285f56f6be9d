"""Imports a subcommand when it is used, and reports each failure in one line."""

import importlib

import click

from .. import NessiError
from ._plain import plain

_COMMANDS = ["chat", "log", "serve", "transcribe", "worker"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{cmd_name}", __package__), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            if (text := plain(error.format_message())) == error.format_message():
                raise
            raise click.ClickException(text) from error
        except BrokenPipeError:
            raise  # click ends quietly
        except (NessiError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(plain(str(error))) from error
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nessi")
def group() -> None:
    """Run agents from the terminal."""
