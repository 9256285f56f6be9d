"""A ticket is a loop's place in its conversation's queue, kept in Postgres so that Temporal's history holds no content.

It carries what a worker needs to begin. From then on the loop is controlled and followed through its store.
Each run leaves its events behind for those who come too late. Both are swept away some minutes after the loop's end,
or at once by a trigger when the conversation is deleted.
Every change to a ticket is conditional on its version, which settles each race with the loop's end.
If the reply to a change is lost, it can be stored and still report a conflict. So each must be safe to make twice.
"""

import logging
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct

from .. import (
    Answer,
    EndReason,
    Event,
    LoopEnd,
    Mailbox,
    Steer,
    UserMessage,
    from_json,
    to_json,
)
from ..ai import ResponseFormat
from ..stores import Postgres
from ._replay import packed, unpacked

FINAL = ("stop", "max_turns", "aborted")

logger = logging.getLogger("nessi.temporal")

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
), told AS (
    INSERT INTO nessi_temporal_events SELECT session, loop_id, $8::bigint, 1, 'open', $9::text
    FROM changed WHERE $9 IS NOT NULL ON CONFLICT DO NOTHING
), ended AS (
    INSERT INTO nessi_temporal_events SELECT session, loop_id, $8, 2, state, $10 FROM changed WHERE $10 IS NOT NULL
)
SELECT true FROM changed
"""
_BATCHES = """
SELECT run, position, state, convert_to(events, 'UTF8') FROM nessi_temporal_events
WHERE session = $1 AND loop_id = $2 AND (run, position) > ($3::bigint, $4::bigint) AND (state <> 'open' OR run > $5)
ORDER BY run, position
"""
# A loop that can go on keeps its ticket if that knows its output.
_SWEEP = f"""
WITH gone AS (
    DELETE FROM nessi_temporal_tickets WHERE expires_at < now() AND state <> 'waiting'
        AND (state IN {FINAL} OR strpos(ticket, '"output":{{') = 0)
)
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
    """How often workers have taken it since it last ended or paused."""
    input_hash: str | None = None
    if_pending: Literal["close", "raise"] = "close"
    output: ResponseFormat | None = None
    is_native: bool = False
    """The worker's provider holds the reply to the output's schema."""
    answers: list[Answer] = []
    """For calls that had not asked yet."""
    steering: list[Steer] = []
    """For a loop that had not begun."""
    pause: bool = False
    abort: bool = False
    has_news: bool = False
    """Something has come since a worker took it."""

    @property
    def is_taken(self) -> bool:
        return self.state == "open" and self.run >= self.since

    def open(self) -> None:
        self.has_news = True
        if self.state != "open":
            self.state, self.since = "open", self.version + 1


class Batch(NamedTuple):
    """Unless `state` is "open", it ends its run with a `LoopEnd`."""

    run: int
    position: int
    state: State
    events: Sequence[Event]


class Tickets:
    def __init__(self, db: Postgres) -> None:
        self.db = db
        self._query = partial(db.query, idempotent=True)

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
        events: Sequence[Event] = (),
        end: LoopEnd | None = None,
    ) -> bool:
        """Store a ticket as changed, with the `events` and `end` of its run. False if another changed it first."""
        ticket.version += 1
        values = (*key, ticket.version, ticket.state, to_json(ticket), input)
        if ticket.version == 1:
            return bool(await self._query(_CREATE, *values, key.session.encode("unicode_escape").decode()))
        told = packed(events) if events else None, packed([end]) if end else None
        return bool(await self._query(_CHANGE, *values, keep_input, ticket.run, *told))

    async def batches(self, key: Key, after: tuple[int, int], ends_until: int) -> list[Batch]:
        """The batches after a run and position. Of the runs up to `ends_until`, it gives only the ends."""
        rows = await self._query(_BATCHES, *key, *after, ends_until)
        events = await unpacked([body for *_, body in rows], self.db.session(key.session))
        return [
            Batch(run, place, state, own) for (run, place, state, _), own in zip(rows, events, strict=True)
        ]

    def bell(self, session: str) -> Mailbox:
        """It rings when a run begins or ends."""
        return self.db.session(session).mailbox("follower-temporal")

    async def ring(self, session: str) -> None:
        await self.bell(session).post(uuid.uuid4().hex, b"")

    async def sweep(self) -> None:
        await self._query(_SWEEP)


def state_after(end: LoopEnd) -> State:
    return "waiting" if end.reason == "paused" and end.pending else end.reason
