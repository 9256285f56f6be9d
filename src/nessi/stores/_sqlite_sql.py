"""The tables and statements of `SQLite`."""

from .._log.for_stores import INBOX

# In order, by the name of what each makes. A file that lacks some gets them in one transaction.
# Two semicolons separate statements, since a trigger has single ones inside.
SCHEMA = {
    "nessi_format": "CREATE TABLE nessi_format (version INTEGER PRIMARY KEY)",
    "nessi_sessions": """
        CREATE TABLE nessi_sessions (
            id TEXT PRIMARY KEY, length INTEGER NOT NULL, updated_at REAL NOT NULL
        ) WITHOUT ROWID""",
    "nessi_records": """
        CREATE TABLE nessi_records (
            session TEXT NOT NULL, position INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (session, position)
        )""",
    "nessi_pending": """
        ALTER TABLE nessi_sessions ADD indexed_length INTEGER NOT NULL DEFAULT 0;;
        ALTER TABLE nessi_sessions ADD waiting INTEGER NOT NULL DEFAULT 0;;
        ALTER TABLE nessi_sessions ADD title TEXT;;
        CREATE INDEX nessi_unindexed ON nessi_sessions (id) WHERE indexed_length <> length;;
        CREATE TABLE nessi_pending (
            session TEXT NOT NULL, number INTEGER NOT NULL, since REAL NOT NULL, at REAL NOT NULL,
            approver TEXT, request TEXT NOT NULL, PRIMARY KEY (session, number)
        );;
        CREATE INDEX nessi_pending_order ON nessi_pending (since, session, number);;
        CREATE INDEX nessi_pending_approver ON nessi_pending (approver, since, session, number);;
        CREATE TRIGGER nessi_forget_pending AFTER DELETE ON nessi_sessions
        BEGIN DELETE FROM nessi_pending WHERE session = old.id; END""",
    "nessi_checkpoints": """
        CREATE TABLE nessi_checkpoints (session TEXT PRIMARY KEY, length INTEGER NOT NULL, body TEXT NOT NULL);;
        CREATE TRIGGER nessi_forget_checkpoint AFTER DELETE ON nessi_sessions
        BEGIN DELETE FROM nessi_checkpoints WHERE session = old.id; END""",
    "nessi_letters": """
        ALTER TABLE nessi_sessions ADD posted INTEGER NOT NULL DEFAULT 0;;
        CREATE TABLE nessi_letters (
            number INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, box TEXT NOT NULL, id TEXT NOT NULL,
            at REAL NOT NULL, body BLOB NOT NULL, UNIQUE (session, box, id)
        )""",
}
LOAD = "SELECT body FROM nessi_records WHERE session = ? AND position >= ? AND position < ? ORDER BY position"
LOAD_LAST = """
SELECT position, body FROM nessi_records WHERE session = ? AND position < ? ORDER BY position DESC LIMIT ?
"""
LOAD_CHECKPOINT = "SELECT length - 1, body FROM nessi_checkpoints WHERE session = ?"
SAVE_CHECKPOINT = """
INSERT OR REPLACE INTO nessi_checkpoints SELECT id, ?2, CAST(?3 AS TEXT) FROM nessi_sessions WHERE id = ?1
"""
# A letter may come before the conversation's first record.
BEGIN_SESSION = f"""
INSERT OR IGNORE INTO nessi_sessions (id, length, updated_at, posted)
SELECT ?1, 0, 0, count(*) FROM nessi_letters WHERE session = ?1 AND box = '{INBOX}'
"""
LENGTHEN = """
UPDATE nessi_sessions SET length = length + ?1, indexed_length = indexed_length + ?1, updated_at = ?2
WHERE id = ?3 AND length = ?4 AND waiting = coalesce(?5, waiting)
"""
INSERT = "INSERT INTO nessi_records VALUES (?, ?, CAST(? AS TEXT))"
LIST = """
SELECT id, updated_at, {title} FROM nessi_sessions WHERE id >= ? AND id < ? AND length > 0
ORDER BY updated_at DESC, id LIMIT ?
"""
RETITLE = "UPDATE nessi_sessions SET title = ? WHERE id = ? AND length = ?"
PENDING = "SELECT session, since, at, request FROM nessi_pending WHERE {} ORDER BY since, session, number LIMIT :limit"
BEHIND = "id >= ?1 AND id < ?2 AND indexed_length <> length"
HAS_ASKED = """EXISTS (
    SELECT 1 FROM nessi_records WHERE session = id AND instr(body, '"asked"') AND position > coalesce((
        SELECT position FROM nessi_records WHERE session = id AND body GLOB '{"type":"replied","message":{*'
        ORDER BY position DESC LIMIT 1
    ), -1)
)"""
SETTLE = f"""
UPDATE nessi_sessions SET indexed_length = length, title = NULL
WHERE {BEHIND} AND NOT waiting AND NOT {HAS_ASKED}
"""
CATCH_UP = """
UPDATE nessi_sessions SET indexed_length = length, title = NULL WHERE id = ? AND length = ? AND indexed_length <> length
"""
POST = "INSERT OR IGNORE INTO nessi_letters (session, box, id, at, body) VALUES (?, ?, ?, ?, ?)"
LETTERS = (
    "SELECT number, body FROM nessi_letters WHERE session = ? AND box = ? AND number > ? ORDER BY number"
)
REMOVE = "DELETE FROM nessi_letters WHERE session = ? AND box = ? AND number = ?"
POSTED = "SELECT session, box, number FROM nessi_letters WHERE number > ? ORDER BY number"
ANSWERS = f"""
SELECT session, id FROM nessi_letters WHERE session >= ? AND session < ? AND box = '{INBOX}' AND id GLOB 'answer-*'
"""
SWEEP = "DELETE FROM nessi_letters WHERE box GLOB 'follower-*' AND at < ?"
