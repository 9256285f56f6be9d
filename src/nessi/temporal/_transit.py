"""What travels between clients and workers, kept in Postgres so that Temporal's history holds none of it.

A ticket carries a loop's input, answers and steering to its worker; batches carry its events back.
Neither is a record of the conversation, and both are swept away some minutes after the loop's end,
or at once by a trigger when the conversation is deleted.
Every change to a ticket is conditional on its version, which settles each race with the loop's end.
A change can land and yet report a conflict, where its reply was lost, so each must be safe to make twice.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct

from .. import Answer, EndReason, Event, LoopEnd, Steer, UserMessage, from_json, to_json
from ..stores import Postgres
from ._poller import Poller

TICK = 0.05
FINAL = ("stop", "max_turns", "aborted")

_KEEP = "10 minutes"
_HAS_TABLES = "SELECT true WHERE to_regclass('nessi_temporal_events') IS NOT NULL"
_TABLES = """
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('nessi_temporal'));
    CREATE TABLE IF NOT EXISTS nessi_temporal_agents (name text PRIMARY KEY, heartbeat_timeout float8 NOT NULL);
    CREATE TABLE IF NOT EXISTS nessi_temporal_tickets (
        session text, loop_id text, version bigint NOT NULL, state text NOT NULL, ticket text NOT NULL,
        input text, created_at timestamptz NOT NULL DEFAULT now(), expires_at timestamptz,
        stored_as text COLLATE "C" NOT NULL, -- the session's id as nessi_sessions has it
        PRIMARY KEY (session, loop_id)
    );
    CREATE INDEX IF NOT EXISTS nessi_temporal_stored_as ON nessi_temporal_tickets (stored_as);
    CREATE TABLE IF NOT EXISTS nessi_temporal_events (
        session text, loop_id text, run bigint, position bigint, state text NOT NULL, events text NOT NULL,
        PRIMARY KEY (session, loop_id, run, position)
    );
    CREATE OR REPLACE FUNCTION nessi_temporal_forget() RETURNS trigger
    LANGUAGE plpgsql SET search_path FROM CURRENT AS $forget$ BEGIN
        WITH gone AS (DELETE FROM nessi_temporal_tickets WHERE stored_as = OLD.id RETURNING session)
        DELETE FROM nessi_temporal_events WHERE session IN (SELECT session FROM gone);
        RETURN NULL;
    END $forget$;
    BEGIN
        CREATE TRIGGER nessi_temporal_forget AFTER DELETE ON nessi_sessions
        FOR EACH ROW WHEN (OLD.length > 0) EXECUTE FUNCTION nessi_temporal_forget();
    EXCEPTION WHEN duplicate_object THEN NULL;
    END;
END $$
"""
_CREATE = """
INSERT INTO nessi_temporal_tickets (session, loop_id, version, state, ticket, input, stored_as, expires_at)
VALUES ($1, $2, $3, $4::text, $5, $6, $7, CASE WHEN $4 <> 'open' THEN now() END) -- which has no events to keep
ON CONFLICT DO NOTHING RETURNING true
"""
_CHANGE = f"""
WITH changed AS (
    UPDATE nessi_temporal_tickets SET version = $3::bigint, state = $4::text, ticket = $5,
        input = CASE WHEN $7 THEN input ELSE $6 END,
        expires_at = CASE WHEN $10::text IS NOT NULL THEN now() + interval '{_KEEP}'
            WHEN $4 <> 'open' THEN expires_at END
    WHERE session = $1 AND loop_id = $2 AND version = $3 - 1 RETURNING session, loop_id, state
), ended AS (
    INSERT INTO nessi_temporal_events SELECT session, loop_id, $8, $9, state, $10::text
    FROM changed WHERE $10 IS NOT NULL
)
SELECT true FROM changed
"""
_NEW_TICKETS = """
SELECT n, ticket FROM unnest($1::text[], $2::text[], $3::bigint[]) WITH ORDINALITY AS w (session, loop_id, seen, n)
JOIN nessi_temporal_tickets USING (session, loop_id) WHERE version > seen
"""
_NEW_BATCHES = """
SELECT n, e.* FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[], $5::bool[])
    WITH ORDINALITY AS w (session, loop_id, run, position, ends_only, n),
LATERAL (
    SELECT run, position, state, events FROM nessi_temporal_events
    WHERE session = w.session AND loop_id = w.loop_id AND (run, position) > (w.run, w.position)
        AND (state <> 'open' OR NOT ends_only)
    ORDER BY run, position LIMIT 500
) e ORDER BY n, e.run, e.position
"""
_PUBLISH = """
INSERT INTO nessi_temporal_events (session, loop_id, run, position, events, state)
SELECT *, 'open' FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[], $5::text[]) ON CONFLICT DO NOTHING
"""
_SWEEP = """
WITH gone AS (DELETE FROM nessi_temporal_tickets WHERE expires_at < now() AND state <> 'waiting')
DELETE FROM nessi_temporal_events e WHERE NOT EXISTS (
    SELECT FROM nessi_temporal_tickets t
    WHERE t.session = e.session AND t.loop_id = e.loop_id AND (expires_at IS NULL OR expires_at >= now()))
"""

State = Literal["open", "waiting"] | EndReason
"""Queued or running; paused for an answer; or how it ended."""


class Key(NamedTuple):
    session: str
    loop_id: str


class Ticket(Struct):
    state: State
    version: int = 0
    since: int = 0
    """The version that last opened it. Followers start there."""
    run: int = 0
    """The version at which a worker last took it. That worker alone may end it."""
    tries: int = 0
    input_hash: str | None = None
    if_pending: Literal["close", "raise"] = "close"
    answers: list[Answer] = []
    steering: list[Steer] = []
    pause: bool = False
    abort: bool = False

    def open(self) -> None:
        if self.state != "open":
            self.state, self.since = "open", self.version + 1


class Batch(NamedTuple):
    """Unless `state` is "open", it ends its run with a `LoopEnd`."""

    run: int
    position: int
    state: State
    events: Sequence[Event]


class Transit:
    def __init__(self, db: Postgres) -> None:
        self.db = db
        self._query = partial(db.query, idempotent=True)
        self._tickets = Poller(db, _NEW_TICKETS, 2 * TICK)
        self._batches = Poller(db, _NEW_BATCHES, TICK)
        self._outbox: dict[tuple[Key, int], list[Event]] = {}
        self._flushing = asyncio.Lock()
        self._unsent: list[tuple[str, str, int, int, str]] = []
        self._position = 0

    async def register(self, agent: str, heartbeat_timeout: float) -> None:
        if not await self._query(_HAS_TABLES):  # the role may have no right to create tables
            await self._query(_TABLES)
        await self._query(
            "INSERT INTO nessi_temporal_agents VALUES ($1, $2) "
            "ON CONFLICT (name) DO UPDATE SET heartbeat_timeout = excluded.heartbeat_timeout",
            agent,
            heartbeat_timeout,
        )

    async def agents(self) -> dict[str, float]:
        """The heartbeat timeout of each agent that a worker has ever registered."""
        if not await self._query(_HAS_TABLES):
            return {}
        return dict(await self._query("SELECT name, heartbeat_timeout FROM nessi_temporal_agents"))

    async def read(self, key: Key, *, unexpired: bool = False) -> Ticket | None:
        rows = await self._query(
            "SELECT ticket FROM nessi_temporal_tickets WHERE session = $1 AND loop_id = $2 "
            "AND NOT ($3 AND coalesce(expires_at < now(), false))",
            *key,
            unexpired,
        )
        return from_json(rows[0][0], Ticket) if rows else None

    async def read_work(self, key: Key) -> tuple[Ticket, UserMessage | None] | None:
        """An open ticket with its input."""
        rows = await self._query(
            "SELECT ticket, coalesce(input, 'null') FROM nessi_temporal_tickets "
            "WHERE session = $1 AND loop_id = $2 AND state = 'open'",
            *key,
        )
        return (from_json(rows[0][0], Ticket), from_json(rows[0][1], UserMessage | None)) if rows else None

    async def keys(self, session: str, state: State) -> list[Key]:
        """Oldest first."""
        rows = await self._query(
            "SELECT session, loop_id FROM nessi_temporal_tickets WHERE session = $1 AND state = $2 ORDER BY created_at",
            session,
            state,
        )
        return [Key(*row) for row in rows]

    async def write(
        self,
        key: Key,
        ticket: Ticket,
        *,
        input: str | None = None,
        keep_input: bool = True,
        end: Event | None = None,
    ) -> bool:
        """Store a ticket as changed, and with it the `end` of its run. False if someone else changed it first."""
        if end:
            await self.flush()
        ticket.version += 1
        self._position += 1
        values = (*key, ticket.version, ticket.state, to_json(ticket), input)
        if ticket.version == 1:
            return bool(await self._query(_CREATE, *values, key.session.encode("unicode_escape").decode()))
        last_batch = (ticket.run, self._position, to_json([end]) if end else None)
        return bool(await self._query(_CHANGE, *values, keep_input, *last_batch))

    async def changed(self, key: Key, version: int) -> Ticket:
        """Wait for a later version."""
        return from_json((await self._tickets.wait(*key, version))[0][0], Ticket)

    async def batches(self, key: Key, after: tuple[int, int], ends_only: bool) -> list[Batch]:
        """Wait for those that follow this run and position."""
        rows = await self._batches.wait(*key, *after, ends_only)
        return [
            Batch(run, position, state, from_json(events, list[Event]))
            for run, position, state, events in rows
        ]

    def publish(self, key: Key, run: int, event: Event) -> None:
        """It leaves with the next `flush`, in one statement with the events of all other loops."""
        self._outbox.setdefault((key, run), []).append(event)

    async def flush(self) -> None:
        async with self._flushing:
            for (key, run), events in self._outbox.items():
                self._position += 1
                self._unsent.append((*key, run, self._position, to_json(events)))
            self._outbox.clear()
            if self._unsent:
                await self._query(_PUBLISH, *map(list, zip(*self._unsent, strict=True)))
                self._unsent.clear()

    async def sweep(self) -> None:
        await self._query(_SWEEP)


def state_after(end: LoopEnd) -> State:
    return "waiting" if end.reason == "paused" and end.pending else end.reason
