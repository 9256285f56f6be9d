"""`nessi serve`."""

from pathlib import Path

import click

from ._load import load_agent, load_deps
from ._setup import deps_option


@click.command()
@click.argument("spec", metavar="FILE:NAME")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
@click.option(
    "--session",
    type=click.Path(dir_okay=False, path_type=Path),
    default="nessi.db",
    show_default=True,
    help="The SQLite file that keeps the conversations.",
)
@click.option(
    "--origin", "origins", metavar="URL", multiple=True, help="Let this site's pages call the server."
)
@deps_option
def serve(spec: str, port: int, session: Path, origins: tuple[str, ...], deps_spec: str | None) -> None:
    """Serve an agent to this machine: a chat page, SSE and AG-UI, behind a new token."""
    from nessi import web
    from nessi.stores import SQLite

    def announce(url: str, token: str) -> None:
        click.echo(f"Open {url}#token={token}")
        click.echo(f"Programs send that token as `Authorization: Bearer TOKEN`. AG-UI is at {url}ag-ui")
        click.echo(f"Conversations are kept in {click.format_filename(session)}. Ctrl-C stops the server.")

    agent, deps = load_agent(spec), load_deps(deps_spec)
    try:
        web.serve(agent, SQLite(session), deps=deps, port=port, origins=origins, on_ready=announce)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
