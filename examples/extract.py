"""Turn each line of a file into a typed record, several at a time, with a progress bar.

    pip install ".[cli]"
    python examples/extract.py ollama:llama3.1 messages.txt > tickets.jsonl

Each record is printed as soon as it is ready, with its line number. A line that fails does not stop the others.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from rich.console import Console
from rich.progress import Progress

import nessi

PROMPT = "Turn the customer's message into a support ticket. Invent nothing."


class Ticket(BaseModel):
    summary: str = Field(description="One sentence.")
    topic: Literal["billing", "delivery", "product", "other"]
    urgent: bool
    order_number: str | None = None


def make_agent(model: nessi.ai.Provider | str) -> nessi.Agent:
    return nessi.Agent(model, system_prompt=PROMPT, temperature=0, max_output_tokens=1000)


async def extract_all(
    agent: nessi.Agent,
    lines: Sequence[tuple[int, str]],
    emit: Callable[[dict[str, object]], None],
    workers: int,
) -> nessi.Usage:
    waiting = iter(lines)
    usage = nessi.Usage()

    async def work() -> None:
        nonlocal usage
        for number, text in waiting:
            try:
                result = await agent.structured(text, output=Ticket)
            except nessi.StructuredOutputError as error:
                usage += error.aggregate.usage
                emit({"line": number, "error": error.code, "message": str(error)})
            else:
                usage += result.aggregate.usage
                emit({"line": number, "ticket": result.output.model_dump()})

    await asyncio.gather(*(work() for _ in range(workers)))
    return usage


def main() -> int:
    parser = argparse.ArgumentParser(description="Turn each line of a file into a support ticket.")
    parser.add_argument("model", help="such as ollama:llama3.1")
    parser.add_argument("file", type=Path, help="UTF-8 text, one message a line")
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        agent = make_agent(options.model)
        text = options.file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    failed = 0

    with Progress(console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as progress:
        bar = progress.add_task("Extracting", total=len(lines))

        def emit(record: dict[str, object]) -> None:
            nonlocal failed
            failed += "error" in record
            print(json.dumps(record), flush=True)
            progress.advance(bar)

        usage = asyncio.run(extract_all(agent, lines, emit, options.workers))
    print(f"{len(lines) - failed} extracted, {failed} failed, {usage.total} tokens", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
