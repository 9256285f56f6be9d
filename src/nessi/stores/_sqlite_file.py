"""One connection to a SQLite file: its settings, the migration, and the upkeep of the write-ahead log (WAL)."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from .. import FORMAT_VERSION, StoreError
from ._session import check_format
from ._sqlite_sql import SCHEMA

_BUSY_SECONDS = 1  # of one attempt; reads get their turn between two
_WAL_BYTES = 4 * 2**20
# On macOS only fullfsync reaches the disk. Without secure_delete, deleted text stays in the file.
_SETTINGS = f"""
PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_WAL_BYTES};
"""


class Connection(sqlite3.Connection):
    closed = False  # only its thread closes it, and then forgets it

    def __init__(self, path: str, read_only: bool) -> None:
        self._path = os.path.realpath(path)
        # Not mode=ro, which leaves the -wal and -shm files behind.
        uri = Path(self._path).as_uri() + ("?mode=rw" if read_only else "")
        super().__init__(uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        self.text_factory = bytes
        self.has_deleted = self.is_format_1 = False
        try:
            self._set_up(f"The SQLite file {path}", read_only)
        except BaseException:
            self.close()
            raise

    def _set_up(self, subject: str, read_only: bool) -> None:
        names = self._names(subject)
        if read_only and not names:
            raise StoreError(f"{subject} is empty.")
        self.executescript(_SETTINGS)
        self.is_format_1 = "nessi_pending" not in names
        if read_only:
            self.execute("PRAGMA query_only = ON")
            return
        self.execute("PRAGMA journal_mode = WAL").fetchall()
        if SCHEMA.keys() - names:
            try:
                self._complete_schema(subject)
            except sqlite3.OperationalError as error:  # a file that cannot be written is read as it is
                if not (names and error_code(error) == sqlite3.SQLITE_READONLY):
                    raise

    def _names(self, subject: str) -> set[str]:
        names = {name.decode() for (name,) in self.execute("SELECT name FROM sqlite_master")}
        if "nessi_format" in names:
            [(version,)] = self.execute("SELECT coalesce(max(version), 0) FROM nessi_format")
            check_format(version, subject)
        elif names:
            raise StoreError(f"{subject} is another program's database. Give nessi a file of its own.")
        return names

    def _complete_schema(self, subject: str) -> None:
        with self.transaction():
            names = self._names(subject)  # a rival may have come first
            for name, script in SCHEMA.items():
                for statement in () if name in names else script.split(";;"):
                    self.execute(statement)
            self.execute("INSERT OR IGNORE INTO nessi_format VALUES (?)", (FORMAT_VERSION,))
        self.is_format_1 = False

    def transaction(self, wal_bytes: int = _WAL_BYTES) -> sqlite3.Connection:
        """Begin one. Leaving the connection's `with` commits it or rolls it back."""
        self.execute("BEGIN IMMEDIATE")
        with suppress(OSError, sqlite3.OperationalError):  # on a full disk, a delete may still succeed
            if os.path.getsize(self._path + "-wal") > wal_bytes:
                self._checkpoint()
        if not self.in_transaction:
            self.execute("BEGIN IMMEDIATE")
        return self

    def empty_wal(self) -> None:
        """The WAL still holds deleted text. It stays while a reader needs an older state, or the disk is full."""
        if not self.has_deleted:  # deletes that wait at the same time share this
            return
        self.execute("PRAGMA journal_size_limit = 0")
        try:
            with self.transaction(wal_bytes=0):
                self.execute("PRAGMA user_version = 0")  # the first write after a checkpoint cuts the file
        except sqlite3.OperationalError as error:
            if error_code(error) == sqlite3.SQLITE_BUSY:
                raise
        finally:
            self.executescript(_SETTINGS)
        self.has_deleted = False

    def _checkpoint(self) -> None:
        """Move the WAL into the file while this connection keeps all writers out.

        Before SQLite 3.51.3, an automatic checkpoint that meets another process's write can lose commits.
        """
        with closing(sqlite3.connect(self._path)) as other:
            other.executescript(_SETTINGS + "PRAGMA wal_checkpoint(PASSIVE)")
        self.rollback()  # only a transaction that begins after it starts the WAL again


def error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
