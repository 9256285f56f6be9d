"""Databases that keep conversations beyond the life of a process."""

from ._database import Database, PendingRequest, SessionInfo
from ._postgres import Postgres
from ._sqlite import SQLite

__all__ = ["Database", "PendingRequest", "Postgres", "SQLite", "SessionInfo"]
