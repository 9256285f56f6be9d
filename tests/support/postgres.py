"""A throwaway PostgreSQL on loopback: `with Server() as server: url = server.new_database()`."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

PASSWORD = "hunter2-of-the-tests"


def programs():
    """The folder of PostgreSQL's programs: on PATH, or where Debian puts them."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    if not initdb:
        pytest.skip("needs PostgreSQL's server programs: install it, or put `initdb` on PATH")
    return Path(initdb).resolve().parent


class Server:
    """Keywords are server settings. `user`, `password`, `host`, `port` and `url()` say how to reach it."""

    host, user, password = "127.0.0.1", "nessi", PASSWORD

    def __init__(self, **settings):
        self.settings = {"listen_addresses": self.host, "unix_socket_directories": "", **settings}
        self.programs = programs()
        self.process = None
        self._numbers = itertools.count()
        # PostgreSQL refuses to run as root.
        self._account = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="nessi-postgres-"))
        try:
            (self.folder / "password").write_text(self.password)
            if self._account:
                shutil.chown(self.folder, "nobody")
                shutil.chown(self.folder / "password", "nobody")
            options = "-D data --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync -U"
            if self._launch("initdb", *options.split(), self.user).wait():
                raise RuntimeError(f"initdb failed:\n{self.log}")
            with socket.create_server((self.host, 0)) as free:
                self.port = free.getsockname()[1]
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        sql(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self.process = self._launch("postgres", "-D", "data", "-p", str(self.port), *settings)
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                sql(self.url(), "SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log}")

    def stop(self, crash=False):
        """With `crash` it writes nothing more, and has to recover at its next start."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self.process.wait()
            self.process = None

    def _launch(self, program, *arguments):
        with open(self.folder / "log", "a") as log:
            command = [self.programs / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self._account)


@contextmanager
def pooled(server, url):
    """The URL of that database behind a PgBouncer in transaction mode, which has few connections to share."""
    program = shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if not program:
        pytest.skip("needs PgBouncer: install it, or put `pgbouncer` on PATH")
    with socket.create_server((server.host, 0)) as free:
        port = free.getsockname()[1]
    users, settings = server.folder / f"users-{port}", server.folder / f"pgbouncer-{port}.ini"
    users.write_text(f'"{server.user}" "{server.password}"\n')
    settings.write_text(
        f"[databases]\n* = host={server.host} port={server.port}\n[pgbouncer]\n"
        f"listen_addr = {server.host}\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {users}\n"
        "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )
    process, url = server._launch(program, settings), url.replace(f":{server.port}/", f":{port}/")
    try:
        while True:
            with suppress(psycopg.OperationalError):
                sql(url, "SELECT 1")
                break
            if process.poll() is not None:
                raise RuntimeError(f"PgBouncer did not start:\n{server.log}")
            time.sleep(0.02)
        yield url
    finally:
        process.kill()
        process.wait()


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.rownumber is not None else None
