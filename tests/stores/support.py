import asyncio
import json
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

import nessi
from nessi.records import Steered
from nessi.stores import Postgres
from nessi.testing import Scripted
from tests.support import postgres

# What each program of `python` begins with.
PRELUDE = """
import asyncio, os, signal, sys, time, nessi
from nessi.testing import Scripted

place = sys.argv[1]

def connect(**options):
    return nessi.stores.Postgres(place, **options) if "://" in place else nessi.stores.SQLite(place)

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def hear():
    return sys.stdin.readline().strip()
"""


class Child:
    def __init__(self, process):
        self.process = process

    async def line(self):
        line = await self.process.stdout.readline()
        assert line, (await self.process.stderr.read()).decode()
        return line.decode().strip()

    def tell(self, line=""):
        self.process.stdin.write(f"{line}\n".encode())

    async def rest(self):
        """The lines that are left, of a program that ends well and in silence."""
        output, errors = await self.process.communicate()
        assert (self.process.returncode, errors.decode()) == (0, "")
        return output.decode().splitlines()


@asynccontextmanager
async def python(program, *arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]  # of a fork
    source = PRELUDE + textwrap.dedent(program)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *warnings, "-c", source, *arguments, **pipes
    )
    try:
        yield Child(process)
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.communicate()


@asynccontextmanager
async def opened(way, url, **options):
    async with AsyncExitStack() as stack:
        if way == "pool":
            url = await stack.enter_async_context(AsyncConnectionPool(url, min_size=2, timeout=5, open=False))
        yield await stack.enter_async_context(Postgres(url, **options))


both_ways = pytest.mark.parametrize("way", ["url", "pool"])


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


async def lapsed(store):
    async def is_free():
        return not await store.is_claimed()

    await until(is_free)


async def chat(store, text="Hi", answer="Hello"):
    return await nessi.Agent(Scripted(answer)).run(text, store=store)


async def history(store):
    """Texts, and for a tool its result or the reason of its failure."""
    return [
        message.text
        if message.role != "tool_result"
        else message.result["reason"]
        if message.is_error
        else message.result
        for message in await store.messages()
    ]


def notes(*texts):
    return [Steered(text) for text in texts]


def sql(place, statement):
    if "://" in str(place):
        return postgres.sql(place, statement)
    with closing(sqlite3.connect(place)) as connection, connection:
        return connection.execute(statement).fetchall()


POSTGRES_FORMAT_1 = """
CREATE TABLE nessi_format (version integer PRIMARY KEY);
CREATE TABLE nessi_sessions (
    id text COLLATE "C" PRIMARY KEY, length bigint NOT NULL DEFAULT 0, updated_at timestamptz NOT NULL DEFAULT now(),
    holder text COLLATE "C", held_until timestamptz
);
CREATE TABLE nessi_records (
    session text COLLATE "C" REFERENCES nessi_sessions ON DELETE CASCADE, position bigint, body text NOT NULL,
    PRIMARY KEY (session, position)
);
INSERT INTO nessi_format VALUES (1);
"""


def put_sample(place, version):
    """Makes the database from a sample, and gives the JSON of its records. Postgres gets format 1's tables."""
    is_postgres = "://" in place
    with closing(sqlite3.connect(":memory:" if is_postgres else place)) as sample:
        sample.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text("utf-8"))
        rows = sample.execute("SELECT * FROM nessi_records ORDER BY position").fetchall()
    if is_postgres:
        with psycopg.connect(place) as connection:
            connection.execute(POSTGRES_FORMAT_1)
            connection.execute(
                "INSERT INTO nessi_sessions (id, length) VALUES (%s, %s)", (rows[0][0], len(rows))
            )
            connection.cursor().executemany("INSERT INTO nessi_records VALUES (%s, %s, %s)", rows)
    return [json.loads(body) for _, _, body in rows]
