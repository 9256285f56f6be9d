"""`nessi worker`: runs an agent's loops for Temporal."""

import asyncio
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ._load import load_agent, load_object
from ._setup import mistakes

if TYPE_CHECKING:
    from temporalio.client import Client


@click.command()
@click.argument("spec", metavar="FILE:NAME")
@click.option(
    "--postgres",
    envvar="NESSI_POSTGRES",
    show_envvar=True,
    required=True,
    metavar="URL",
    help="The database of the conversations.",
)
@click.option(
    "--temporal",
    metavar="HOST:PORT",
    help="Temporal's address. Default: TEMPORAL_ADDRESS, or Temporal's configuration file.",
)
@click.option("--name", help="What clients call the agent. Default: NAME.")
@click.option("--deps", metavar="FILE:NAME", help="A function from a conversation's id to its deps.")
@click.option("--credits", metavar="FILE:NAME", help="A function from a conversation's id to its credits.")
@click.option(
    "--max-loops", type=click.IntRange(1), default=100, show_default=True, help="Loops that run at once."
)
@click.option(
    "--heartbeat-timeout",
    type=click.FloatRange(1),
    default=15,
    show_default=True,
    help="Seconds until a silent worker counts as lost.",
)
@click.option(
    "--lease",
    type=click.FloatRange(1),
    default=12,
    show_default=True,
    help="Seconds until a lost worker's claims lapse.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=25,
    show_default=True,
    help="Seconds for running requests and calls at a shutdown.",
)
def worker(
    spec: str,
    postgres: str,
    temporal: str | None,
    name: str | None,
    deps: str | None,
    credits: str | None,
    max_loops: int,
    heartbeat_timeout: float,
    lease: float,
    grace: float,
) -> None:
    """Run an agent as a Temporal worker, until SIGTERM or Ctrl-C."""
    from ..stores import Postgres
    from ..temporal import Worker

    agent, make_deps, make_credits = load_agent(spec), _load_function(deps), _load_function(credits)

    async def serve() -> None:
        stop, event_loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int, frame: object) -> None:
            signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
            event_loop.call_soon_threadsafe(stop.set)

        async with (
            Postgres(postgres, lease=lease) as db,
            Worker(
                agent,
                name=name or spec.rpartition(":")[2],
                client=await _connect(temporal),
                db=db,
                deps=make_deps,
                credits=make_credits,
                max_loops=max_loops,
                heartbeat_timeout=heartbeat_timeout,
                grace=grace,
            ) as running,
        ):
            signal.signal(signal.SIGTERM, on_signal)
            signal.signal(signal.SIGINT, on_signal)
            click.echo(f"Running the agent {running.name!r}.", err=True)
            await stop.wait()
            click.echo("Handing the running loops to other workers.", err=True)

    with mistakes():
        asyncio.run(serve())


def _load_function(spec: str | None) -> Callable[[str], Any] | None:
    if spec is None:
        return None
    if not callable(found := load_object(spec)):
        raise click.ClickException(
            f"{spec} is a {type(found).__name__}, not a function of a conversation's id."
        )
    return found


async def _connect(address: str | None) -> Client:
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    config = ClientConfig.load_client_connect_config()
    if not (address := address or config.get("target_host")):
        raise click.UsageError("Name Temporal's address with --temporal or TEMPORAL_ADDRESS.")
    config["target_host"] = address
    try:
        client = await Client.connect(**config)
    except RuntimeError as error:
        raise click.ClickException(f"Cannot reach Temporal at {address}: {error}") from error
    return client
