"""Reads whatever libpq takes for a server's address, and says what of it an error may show.

libpq quotes a bad URL, and takes a piece of a password with a bare @ or / for the host, port or database.
"""

import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .. import StoreError

URL_FORM = (
    "Its form is postgresql://user:password@host:5432/database?option=value, "
    "with libpq's options only, and within a part %40 for @, %2F for / and %25 for %."
)
_IDENTITY = ("service", "host", "hostaddr", "port", "dbname", "user", "options")


class Address:
    def __init__(self, url: str) -> None:
        url = url.removeprefix("\ufeff").strip()
        self.settings = _parse(url)
        self.may_hold_password = bool(re.match(r"\w+://[^@/]*[@/][^?]*@", url))
        """An @ after the host is part of the database's name, or else ends a password that was cut up."""
        place = {"port": os.environ.get("PGPORT", 5432), **self.settings}
        self.key = hash(tuple(str(place.get(name, "")) for name in _IDENTITY))
        shown = " ".join(f"{name}={place[name]}" for name in ("host", "port", "dbname") if name in place)
        self.label = "address not shown" if self.may_hold_password else shown


def _parse(url: str) -> dict[str, Any]:
    try:
        settings = conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        pass
    else:
        hosts, ports = (str(settings.get(name, "")) for name in ("host", "port"))
        # A host that starts with / or @ is a Unix socket.
        has_odd_host = any(re.match(r"[^/@].*@", host) for host in hosts.split(","))
        if "\0" not in url and not has_odd_host and re.fullmatch(r"[\d\s,+]*", ports):
            return settings
    raise StoreError(f"Cannot read the Postgres URL. {URL_FORM}")
