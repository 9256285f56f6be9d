"""Kill workers with SIGKILL in the middle of their loops, and check what the stores promise.

    python benchmarks/crash.py [--kills 1000] [--store sqlite|postgres] [--team] [--sabotage]

Four workers fight over the same conversations. Each notes in a ledger, apart from the store, every
start of its tool and every message that it was told is stored. Postgres is a throwaway server.
With --team, a loop hands over to an agent that runs two sub-agents at once, whose calls need approval.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nessi
from nessi.records import CallStarted, Compacted, LoopEnded, Nested
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted

WORKERS = 4
AT_ONCE = 6  # loops of one worker
TOOL_TURNS = 3  # with two calls each
LEASE = 0.4


class Ledger:
    """One `write` a line, to a file that is opened for appending.

    A kill can cut a write where it crosses from one page to the next. Lines have one length, which divides a
    page's, so none crosses: each is there whole or not at all.
    """

    LINE = 64

    def __init__(self, path):
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, kind, conversation, value):
        line = f"{kind} {conversation} {value}".encode().ljust(self.LINE - 1) + b"\n"
        assert len(line) == self.LINE
        os.write(self.descriptor, line)

    def read(self):
        notes = defaultdict(list)
        for kind, conversation, value in map(str.split, self.path.read_text().splitlines()):
            notes[kind].append((conversation, value))
        return notes


@dataclass
class Job:
    conversation: str
    ledger: Ledger
    is_team: bool


@nessi.tool(parallel=True)
async def pay(ctx: nessi.ToolContext[Job], receipt: str) -> str:
    """Have an effect that must not happen twice."""
    ctx.deps.ledger.note("start", ctx.deps.conversation, receipt)
    await asyncio.sleep(random.uniform(0, 0.01))
    return receipt


def model(request):
    """No two replies are alike, so one that was lost and made again shows."""
    turns = sum(message.role == "assistant" for message in request.messages)
    calls = [Scripted.call("pay", receipt=uuid.uuid4().hex) for _ in range(2 if turns < TOOL_TURNS else 0)]
    return [uuid.uuid4().hex, *calls]


@nessi.tool(parallel=True, needs_approval=True)
async def refund(ctx: nessi.ToolContext[Job], receipt: str) -> str:
    """The same, and it must not happen without its approval."""
    ctx.deps.ledger.note("refund", ctx.deps.conversation, receipt)
    ctx.deps.ledger.note("start", ctx.deps.conversation, receipt)
    await asyncio.sleep(random.uniform(0, 0.01))
    return receipt


def member(agent_id, *turns, **options):
    """Makes the calls of one of `turns` in each reply of its own, and then answers."""

    def reply(request):
        done = sum(each.role == "assistant" and each.agent_id == agent_id for each in request.messages)
        names = turns[done] if done < len(turns) else ()
        keys = {"pay": ["receipt"], "refund": ["receipt"], "clerk": ["task"]}
        calls = [Scripted.call(name, **dict.fromkeys(keys.get(name, ()), uuid.uuid4().hex)) for name in names]
        return [uuid.uuid4().hex, *calls]

    return nessi.Agent(Scripted(reply, repeat=True), agent_id=agent_id, **options)


def team():
    clerk = member("clerk", ["pay", "refund"], tools=[pay, refund])
    billing = member(
        "billing", ["clerk", "clerk"], ["transfer_to_desk"], tools=[clerk.as_tool(parallel=True)]
    )
    return member("desk", ["transfer_to_billing"], team=[billing])


def roles_of(snapshot):
    """The roles of its messages, with each sub-agent's in front of its result."""
    return [
        role
        for message in snapshot.messages
        for inner in (
            [*snapshot.sub_agents(message.call_id), None] if message.role == "tool_result" else [None]
        )
        for role in (roles_of(inner) if inner else [message.role])
    ]


def all_messages(snapshot):
    for message in snapshot.messages:
        yield message
        for inner in snapshot.sub_agents(message.call_id) if message.role == "tool_result" else ():
            yield from all_messages(inner)


ALONE = ["user", *["assistant", "tool_result", "tool_result"] * TOOL_TURNS, "assistant"]
CLERK = ["user", "assistant", "tool_result", "tool_result", "assistant", "tool_result"]
TEAM = ["user", "assistant", "tool_result", "assistant", *CLERK * 2, "assistant", "tool_result", "assistant"]


def without_start(record):
    if isinstance(record, Nested):
        return Nested(record.call_id, record.position, without_start(record.record), writer=record.writer)
    return Compacted("", writer=record.writer) if isinstance(record, CallStarted) else record


class Forgetful(nessi.Store):
    """For --sabotage: it keeps a call's start from the next process."""

    def __init__(self, store):
        self.store, self.claim = store, store.claim

    async def load(self, after):
        return list(map(without_start, await self.store.load(after)))

    async def append(self, records, expected_length):
        await self.store.append(records, expected_length)


async def converse(store, job, on_event=lambda event: None):
    """Run or resume the conversation's one loop, as a job queue would."""
    agent = team() if job.is_team else nessi.Agent(Scripted(model, repeat=True), tools=[pay])
    requests, reason = [], "paused"
    while reason == "paused":  # some requests are answered in the running loop, and some after a pause
        on_request = random.choice(["wait", "pause"])
        loop = agent.run("Pay.", store=store, loop_id="job", deps=job, on_request=on_request)
        for request in requests:
            loop.push(answer_to(request))
        async for outer in loop:
            on_event(outer)
            event = outer.event if isinstance(outer, nessi.SubAgentEvent) else outer
            match event:
                case nessi.LoopStart() if event is outer:
                    job.ledger.note("began", job.conversation, os.getpid())
                case nessi.ToolActionRequest() if on_request == "wait":
                    loop.push(answer_to(event))
                case nessi.IssueEvent(issue=issue) if issue.kind == "runtime_error":
                    is_deposed = "Another" in issue.message or "an earlier write" in issue.message
                    job.ledger.note("deposed" if is_deposed else "failed", job.conversation, 1)
                    return False
                case nessi.TurnEnd(message=message) if message:
                    job.ledger.note("stored", job.conversation, message.text)
                case nessi.ToolExecutionEnd(is_error=False, paused=False, name="pay" | "refund"):
                    job.ledger.note("stored", job.conversation, event.result)
        requests, reason = event.pending, event.reason
    return reason == "stop"


def answer_to(request):
    return nessi.ApprovalResponse(request.call_id, random.random() < 0.8)


def work(open_store, job_for, finished, live, in_loop):
    """Take up the oldest unfinished conversations, without end. `live` counts this worker's loops."""

    async def attempt(number):
        started = False

        def on_event(event):
            nonlocal started
            if isinstance(event, nessi.LoopStart) and not started:
                started = True
                live.value += 1
            elif isinstance(event, nessi.ToolExecutionStart) and not in_loop.closed:
                in_loop.send_bytes(b"")
                in_loop.close()

        with suppress(nessi.SessionBusy):
            if await converse(open_store(str(number)), job_for(str(number)), on_event):
                finished[number] = 1
        live.value -= started

    async def keep_busy(numbers):
        for number in numbers:
            if not finished[number]:
                await attempt(number)

    async def main():
        numbers = itertools.count()
        await asyncio.gather(*(keep_busy(numbers) for _ in range(AT_ONCE)))

    asyncio.run(main())


def kill_workers(open_store, job_for, kills, chance):
    """Returns how many loops were cut off. Only a kill that cut off at least one counts."""
    fork = multiprocessing.get_context("fork")
    finished = fork.RawArray("b", 1000 * (kills + 10))

    def start():
        live, (heard, in_loop) = fork.RawValue("i"), fork.Pipe(duplex=False)
        worker = fork.Process(target=work, args=(open_store, job_for, finished, live, in_loop), daemon=True)
        worker.start()
        in_loop.close()
        return worker, live, heard

    workers, cut_off = [start() for _ in range(WORKERS)], 0
    try:
        while kills:
            place = chance.randrange(WORKERS)
            worker, live, heard = workers[place]
            heard.recv_bytes()
            time.sleep(chance.uniform(0, 0.06))
            worker.kill()
            worker.join()
            heard.close()
            kills -= live.value > 0
            cut_off += live.value
            workers[place] = start()
    finally:
        for worker, _, _ in workers:
            worker.kill()
            worker.join()
    return cut_off


async def audit(database, open_store, job_for, ledger):
    """Finish what is left, then compare the store with the ledger."""
    ids = {info.id for info in await database.sessions()} | {id for id, _ in ledger.read()["began"]}
    unfinished = unknown = misplaced = 0
    listed, waiting = defaultdict(list), await database.pending()
    for each in waiting:
        listed[each.session].append(each.request)
    stored, asked, approved = set(), set(), set()
    for id in ids:
        async with asyncio.timeout(30):
            while (await database.session(id).state()).running:
                await asyncio.sleep(0.05)
        store, job = database.session(id), job_for(id)
        misplaced += listed[id] != (await store.state()).pending
        await converse(open_store(id), job)
        snapshot, last = await store.snapshot(), (await store.load(0))[-1]
        is_whole = roles_of(snapshot) == (TEAM if job.is_team else ALONE)
        unfinished += not (is_whole and isinstance(last, LoopEnded) and last.reason == "stop")
        approved.update(
            (id, each.request.args["receipt"]) for each in snapshot.approvals if each.answer.approved
        )
        for message in all_messages(snapshot):
            if message.role == "assistant":
                stored.add((id, message.text))
                asked.update((id, call.args.get("receipt")) for call in message.tool_calls)
            elif message.role == "tool_result" and message.is_error:
                unknown += message.result["reason"] == "not_returned"
            elif message.role == "tool_result" and message.name in ("pay", "refund"):
                stored.add((id, message.result))
    await database.aclose()
    notes = ledger.read()
    figures = {
        "conversations": len(ids),
        "tool starts": len(notes["start"]),
        "calls closed as not_returned": unknown,
        "approvals": len(approved),
        "loops deposed": len(notes["deposed"]),
    }
    faults = {
        "double starts": sum(count - 1 for count in Counter(notes["start"]).values()),
        "lost messages": len(set(notes["stored"]) - stored) + len(set(notes["start"]) - asked),
        "starts without approval": len(set(notes["refund"]) - approved),
        "conversations that pending() had wrong": misplaced,
        "unfinished conversations": unfinished,
        "store errors": len(notes["failed"]),
    }
    return figures, faults


def trial(kind, options):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if kind == "sqlite":
            database = SQLite(folder / "crash.db")
        else:
            sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
            from tests.support.postgres import Server

            database = Postgres(stack.enter_context(Server()).new_database(), lease=LEASE, connections=2)

        def open_store(id):
            return Forgetful(database.session(id)) if options.sabotage else database.session(id)

        # Workers are forked with everything imported, so that they live inside loops.
        asyncio.run(converse(nessi.MemoryStore(), Job("warm-up", Ledger(folder / "warm-up"), options.team)))
        ledger, began = Ledger(folder / "ledger"), time.monotonic()
        job_for = partial(Job, ledger=ledger, is_team=options.team)
        cut_off = kill_workers(open_store, job_for, options.kills, random.Random(options.seed))
        figures, faults = asyncio.run(audit(database, open_store, job_for, ledger))
    print(f"{kind}: {options.kills} kills in {time.monotonic() - began:.0f} s")
    for name, count in {"loops cut off": cut_off, **figures, **faults}.items():
        print(f"  {name}: {count}")
    return not any(faults.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--store", choices=["sqlite", "postgres"], help="default: both")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--team", action="store_true", help="with sub-agents, hand-overs and approvals")
    parser.add_argument("--sabotage", action="store_true", help="hide stored starts, to see the check fail")
    options = parser.parse_args()
    passed = [trial(kind, options) for kind in ([options.store] if options.store else ["sqlite", "postgres"])]
    sys.exit(not all(passed))
