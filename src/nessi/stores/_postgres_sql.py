"""The tables and statements of `Postgres`. Each statement commits by itself, and is safe to send twice."""

from .. import FORMAT_VERSION
from .._log.for_stores import INBOX
from ._mail import UNREAD_SECONDS

# In order, by the name of what each makes. A database that lacks some gets them in one transaction.
SCHEMA = {
    "nessi_format": "CREATE TABLE nessi_format (version integer PRIMARY KEY)",
    "nessi_sessions": """
        CREATE TABLE nessi_sessions (
            id text COLLATE "C" PRIMARY KEY,
            length bigint NOT NULL DEFAULT 0,
            updated_at timestamptz NOT NULL DEFAULT now(),
            holder text COLLATE "C",
            held_until timestamptz
        )""",
    "nessi_records": """
        CREATE TABLE nessi_records (
            session text COLLATE "C" REFERENCES nessi_sessions ON DELETE CASCADE,
            position bigint,
            body text NOT NULL,
            PRIMARY KEY (session, position)
        )""",
    # `is_behind` is a column because an index on `length` itself would have to be written with every append.
    "nessi_pending": """
        ALTER TABLE nessi_sessions
            ADD indexed_length bigint NOT NULL DEFAULT 0,
            ADD is_behind boolean GENERATED ALWAYS AS (indexed_length <> length) STORED,
            ADD waiting boolean NOT NULL DEFAULT false,
            ADD title text;
        CREATE INDEX nessi_unindexed ON nessi_sessions (id) WHERE is_behind;
        CREATE TABLE nessi_pending (
            session text COLLATE "C" NOT NULL REFERENCES nessi_sessions ON DELETE CASCADE,
            number bigint NOT NULL,
            since float8 NOT NULL,
            at float8 NOT NULL,
            approver text COLLATE "C",
            request text NOT NULL,
            id uuid PRIMARY KEY DEFAULT gen_random_uuid()
        );
        CREATE INDEX nessi_pending_session ON nessi_pending (session);
        CREATE INDEX nessi_pending_order ON nessi_pending (since, session, number);
        CREATE INDEX nessi_pending_approver ON nessi_pending (approver, since, session, number)""",
    "nessi_checkpoints": """
        CREATE TABLE nessi_checkpoints (
            session text COLLATE "C" PRIMARY KEY REFERENCES nessi_sessions ON DELETE CASCADE,
            length bigint NOT NULL,
            body text NOT NULL
        )""",
    # No foreign key, since a letter may come before the conversation's first record.
    "nessi_letters": """
        ALTER TABLE nessi_sessions ADD posted bigint NOT NULL DEFAULT 0;
        CREATE TABLE nessi_letters (
            session text COLLATE "C",
            box text COLLATE "C",
            id text COLLATE "C",
            number bigint GENERATED ALWAYS AS IDENTITY,
            posted_by bigint NOT NULL DEFAULT txid_current(),
            at timestamptz NOT NULL DEFAULT now(),
            body bytea NOT NULL,
            PRIMARY KEY (session, box, id)
        );
        CREATE INDEX nessi_letters_posted ON nessi_letters (posted_by)""",
}
_IS_WRITABLE = "current_setting('transaction_read_only') = 'off'"
PROBE = f"""
SELECT convert_to(array_to_string(array(SELECT n FROM unnest($1::text[]) n WHERE to_regclass(n) IS NULL), ' '), 'UTF8'),
    getdatabaseencoding() IN ('UTF8', 'SQL_ASCII'),
    (SELECT {_IS_WRITABLE} AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE')
     FROM pg_class WHERE oid = to_regclass('nessi_sessions'))
"""
# A new table goes beside the others, and is granted to those who may use them.
_STEP = """
    IF NOT EXISTS (SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = home) THEN
        {sql};
        FOR grant_ IN SELECT a.* FROM pg_class c, aclexplode(coalesce(relacl, acldefault('r', relowner))) a
            WHERE relname = 'nessi_sessions' AND relnamespace = home AND EXISTS (
                SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = home AND relkind = 'r'
                AND relowner <> a.grantee AND relname <> 'nessi_sessions'
            )
        LOOP
            EXECUTE format('GRANT %s ON {name} TO %s', grant_.privilege_type,
                CASE grant_.grantee WHEN 0 THEN 'PUBLIC' ELSE grant_.grantee::regrole::text END);
        END LOOP;
    END IF;"""
# The lock keeps out a rival that does the same. Its number spells "nessi".
TABLES = f"""
DO $$ DECLARE home oid; grant_ record; BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"nessi")});
    home := coalesce(
        (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('nessi_format')),
        (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
    );
    IF home IS NOT NULL THEN PERFORM set_config('search_path', home::regnamespace::text, true); END IF;
    {"".join(_STEP.format(name=name, sql=sql) for name, sql in SCHEMA.items())}
    INSERT INTO nessi_format VALUES ({FORMAT_VERSION}) ON CONFLICT DO NOTHING;
END $$
"""
FORMAT = "SELECT coalesce(max(version), 0) FROM nessi_format"
LOAD = """
SELECT convert_to(body, 'UTF8') FROM nessi_records WHERE session = $1 AND position >= $2 AND position < $3
ORDER BY position
"""
LOAD_LAST = """
SELECT position, convert_to(body, 'UTF8') FROM nessi_records WHERE session = $1 AND position < $2
ORDER BY position DESC LIMIT $3
"""
# The checkpoint comes first, if there is one, after its length and a space. No record begins with a digit.
LOAD_FROM_CHECKPOINT = """
SELECT convert_to(body, 'UTF8') FROM (
    SELECT -1 AS position, length || ' ' || body AS body FROM nessi_checkpoints WHERE session = $1
    UNION ALL SELECT position, body FROM nessi_records
    WHERE session = $1 AND position >= coalesce((SELECT length - 1 FROM nessi_checkpoints WHERE session = $1), 0)
) both_ ORDER BY position
"""
SAVE_CHECKPOINT = """
INSERT INTO nessi_checkpoints SELECT id, $2, convert_from($3, 'UTF8') FROM nessi_sessions WHERE id = $1 AND holder = $4
FOR KEY SHARE ON CONFLICT (session) DO UPDATE SET length = excluded.length, body = excluded.body
"""
BEGIN_SESSION = "INSERT INTO nessi_sessions (id) VALUES ($1) ON CONFLICT DO NOTHING"
SEPARATOR = b"\x1e"  # which JSON cannot hold unescaped
_SPLIT = "unnest(string_to_array(convert_from({}, 'UTF8'), chr(30))) WITH ORDINALITY AS b (body, number)"
_ADD = f"""
added AS (INSERT INTO nessi_records SELECT id, $2 + number - 1, body FROM changed, {_SPLIT.format("$5")})
"""
_REPLACE_PENDING = f"""
cleared AS (DELETE FROM nessi_pending WHERE session = $1 AND EXISTS (SELECT FROM changed)), listed AS (
    INSERT INTO nessi_pending SELECT id, number - 1, split_part(body, chr(31), 1)::float8,
        split_part(body, chr(31), 2)::float8, substr(nullif(split_part(body, chr(31), 3), ''), 2),
        split_part(body, chr(31), 4)
    FROM changed, {_SPLIT.format("{rows}")}
)
"""
_LENGTHEN = "length = length + $3, updated_at = now(), title = CASE WHEN $6 THEN $7 ELSE title END"
_IS_AS_EXPECTED = "id = $1 AND length = $2 AND ($4::text IS NULL OR holder = $4)"
APPEND = f"""
WITH changed AS (
    UPDATE nessi_sessions SET {_LENGTHEN}, indexed_length = indexed_length + $3
    WHERE {_IS_AS_EXPECTED} AND waiting = $8 RETURNING id, posted
), {_ADD} SELECT posted FROM changed
"""
# A rival may catch the index up meanwhile. This statement cannot see its rows, so it marks the index as behind again.
APPEND_AND_INDEX = f"""
WITH changed AS (
    UPDATE nessi_sessions SET {_LENGTHEN},
        waiting = $8::bytea <> '' OR (SELECT is_behind FROM nessi_sessions WHERE id = $1),
        indexed_length = (SELECT indexed_length FROM nessi_sessions WHERE id = $1) + $3
    WHERE {_IS_AS_EXPECTED} RETURNING id, posted
), {_ADD}, {_REPLACE_PENDING.format(rows="$8")} SELECT posted FROM changed
"""
CATCH_UP = f"""
WITH changed AS (
    UPDATE nessi_sessions SET indexed_length = length, waiting = $3::bytea <> '', title = NULL
    WHERE id = $1 AND length = $2 AND is_behind RETURNING id
), {_REPLACE_PENDING.format(rows="$3")} SELECT
"""
LIST = """
SELECT convert_to(id, 'UTF8'), extract(epoch FROM updated_at)::float8, convert_to({title}, 'UTF8') FROM nessi_sessions
WHERE id >= $1 AND id < $2 AND length > 0 ORDER BY updated_at DESC, id LIMIT $3
"""
RETITLE = "UPDATE nessi_sessions SET title = $3 WHERE id = $1 AND length = $2 AND title IS NULL"
PENDING = """
SELECT convert_to(session, 'UTF8'), since, at, convert_to(request, 'UTF8') FROM nessi_pending
WHERE session >= $1 AND session < $2 AND ($3::text IS NULL OR approver = $3) ORDER BY since, session, number LIMIT $4
"""
BEHIND = (
    "SELECT convert_to(id, 'UTF8'), length FROM nessi_sessions WHERE id >= $1 AND id < $2 AND {} ORDER BY id"
)
HAS_ASKED = """(
    SELECT true FROM nessi_records WHERE session = id AND strpos(body, '"asked"') > 0 AND position > coalesce((
        SELECT position FROM nessi_records WHERE session = id AND starts_with(body, '{"type":"replied","message":{')
        ORDER BY position DESC LIMIT 1
    ), -1) LIMIT 1
) IS TRUE"""
SETTLE = f"""
UPDATE nessi_sessions s SET indexed_length = s.length, title = NULL FROM (
    SELECT id, length FROM nessi_sessions
    WHERE id >= $1 AND id <= $2 AND is_behind AND NOT waiting AND NOT {HAS_ASKED} OFFSET 0
) clear WHERE s.id = clear.id AND s.length = clear.length AND s.id >= $1 AND s.id <= $2 AND s.is_behind
"""
CAN_INDEX = f"""
SELECT {_IS_WRITABLE} AND has_table_privilege('nessi_sessions', 'UPDATE')
    AND has_table_privilege('nessi_pending', 'INSERT')
"""
DELETE = """
WITH deleted AS (DELETE FROM nessi_sessions WHERE id = $1 AND holder = $2 RETURNING id),
unsent AS (DELETE FROM nessi_letters WHERE session = $1 AND EXISTS (SELECT FROM deleted))
SELECT true FROM nessi_sessions WHERE id = $1 AND holder IS DISTINCT FROM $2
"""
# A process may replace its own earlier token, which an outage kept it from giving up.
# If the log is $6 long, its last record comes too. The subquery sees the tables as they were before any wait for
# the row, so it gives nothing if the log has changed since then. A large record is left out, since the row stays
# locked until the client has read it.
CLAIM = """
INSERT INTO nessi_sessions AS s (id, holder, held_until) VALUES ($1, $2, now() + make_interval(secs => $3))
ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until
WHERE s.holder IS NULL OR ($5 AND s.held_until < now()) OR s.holder BETWEEN $4 AND excluded.holder
RETURNING (
    SELECT convert_to(body, 'UTF8') FROM nessi_records, nessi_sessions seen
    WHERE s.length = $6::bigint AND session = $1 AND position = $6 - 1 AND octet_length(body) < 4000
        AND seen.id = $1 AND seen.updated_at = s.updated_at
)
"""
RENEW = """
UPDATE nessi_sessions SET held_until = now() + make_interval(secs => $3)
WHERE id = ANY($1::text[]) AND holder = ANY($2::text[])
"""
RELEASE = """
WITH unused AS (DELETE FROM nessi_sessions WHERE id = $1 AND holder = $2 AND length = 0)
UPDATE nessi_sessions SET holder = NULL, held_until = NULL WHERE id = $1 AND holder = $2 AND length > 0
"""
CLAIMED = (
    "SELECT convert_to(id, 'UTF8') FROM nessi_sessions WHERE id = ANY($1::text[]) AND held_until >= now()"
)
# Counting locks the conversation's row, which puts the post before or after each append. Events need no flush.
# A conflict with an equal body means that the statement was sent twice, and gives the same number.
POST = f"""
WITH counted AS (UPDATE nessi_sessions SET posted = posted + 1 WHERE id = $1 AND $2 = '{INBOX}' RETURNING id)
INSERT INTO nessi_letters AS l (session, box, id, body) SELECT $1, $2, $3, $4 FROM (SELECT count(*) FROM counted) c
WHERE CASE WHEN starts_with($2, 'follower-') THEN set_config('synchronous_commit', 'off', true) = 'off' ELSE true END
ON CONFLICT (session, box, id) DO UPDATE SET at = l.at WHERE l.body = excluded.body RETURNING number
"""
LETTERS = (
    "SELECT number, body FROM nessi_letters WHERE session = $1 AND box = $2 AND number > $3 ORDER BY number"
)
POST_EVENTS = """
WITH w AS (SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::bytea[]) WITH ORDINALITY w (s, b, i, body, n)),
added AS (
    INSERT INTO nessi_letters AS l (session, box, id, body) SELECT DISTINCT ON (s, b, i) s, b, i, body FROM w
    WHERE set_config('synchronous_commit', 'off', true) = 'off' ORDER BY s, b, i, n
    ON CONFLICT (session, box, id) DO UPDATE SET at = l.at WHERE l.body = excluded.body RETURNING *
) SELECT n, number FROM w JOIN added a ON (a.session, a.box, a.id, a.body) = (s, b, i, w.body)
"""
READ_EVENTS = """
SELECT n, l.* FROM unnest($1::text[], $2::text[], $3::bigint[]) WITH ORDINALITY w (s, b, after, n),
LATERAL (SELECT number, body FROM nessi_letters WHERE session = s AND box = b AND number > after ORDER BY number) l
ORDER BY n, number
"""
REMOVE = "DELETE FROM nessi_letters WHERE session = $1 AND box = $2 AND number = ANY($3::bigint[])"
# Numbers can commit out of order, so the cursor is the oldest transaction that was still open.
POSTED = """
SELECT txid_snapshot_xmin(txid_current_snapshot()), convert_to(session, 'UTF8'), convert_to(box, 'UTF8'), number
FROM (SELECT) once LEFT JOIN nessi_letters ON posted_by >= $1::bigint
"""
ANSWERS = f"""
SELECT convert_to(session, 'UTF8'), convert_to(id, 'UTF8') FROM nessi_letters
WHERE session >= $1 AND session < $2 AND box = '{INBOX}' AND starts_with(id, 'answer-')
"""
SWEEP = f"DELETE FROM nessi_letters WHERE starts_with(box, 'follower-') AND at < now() - interval '{UNREAD_SECONDS} s'"
