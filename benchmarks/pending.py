"""Time `db.pending()` among 100,000 conversations, of which 1,000 wait: `python -m benchmarks.pending`.

They are written as nessi 0.1 wrote them, so the first call builds the index. Postgres is a throwaway server.
"""

import asyncio
import sqlite3
import time
from contextlib import closing
from statistics import median
from tempfile import TemporaryDirectory

import psycopg

import nessi
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.support.postgres import Server

CONVERSATIONS = 100_000
QUERIES = {
    "all": {},
    "the first 50": {"limit": 50},
    "one approver's": {"approver": "kim"},
    "one user's": {"prefix": "100/"},
}


async def log_of(approver):
    async def pay(): ...

    tool, store = nessi.tool(pay, needs_approval=True, approver=approver), nessi.MemoryStore()
    await nessi.Agent(Scripted(Scripted.call("pay") if approver else "Hi"), tools=[tool]).run(
        "Pay.", store=store
    )
    return list(map(nessi.to_json, await store.load(0)))


async def fill(place):
    rare, common, ended = [await log_of(approver) for approver in ("kim", "manager", None)]
    logs = {
        f"{number % 5000}/{number}": ended if number % 100 else common if number % 10_000 else rare
        for number in range(CONVERSATIONS)
    }
    sessions = [(id, len(log)) for id, log in logs.items()]
    records = [(id, position, body) for id, log in logs.items() for position, body in enumerate(log)]
    if "://" not in place:
        with closing(sqlite3.connect(place)) as connection, connection:
            connection.executemany(
                "INSERT INTO nessi_sessions (id, length, updated_at) VALUES (?, ?, 0)", sessions
            )
            connection.executemany("INSERT INTO nessi_records VALUES (?, ?, ?)", records)
        return
    with psycopg.connect(place) as connection:
        for table, rows in {"nessi_sessions (id, length)": sessions, "nessi_records": records}.items():
            with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)


async def report(db, label, options, repeats):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        found = await db.pending(**options)
        seconds.append(time.perf_counter() - started)
    print(f"  {label}: {len(found)} requests in {median(seconds) * 1e3:.1f} ms")


async def measure(kind, place):
    print(kind.__name__)
    async with kind(place) as db:
        await db.sessions()
        await fill(place)
        await report(db, "the first call", {}, 1)
        for label, options in QUERIES.items():
            await report(db, label, options, 9)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Server() as server:
        asyncio.run(measure(SQLite, f"{folder}/chats.db"))
        asyncio.run(measure(Postgres, server.new_database()))
