"""Under gevent's patch, what needs real threads is refused before it does anything."""

import subprocess
import sys

import pytest

PRELUDE = """
from gevent import monkey
monkey.patch_all({options})
import asyncio, sys, django, nessi
from django.conf import settings
from django.db import connection
from nessi.testing import Scripted

settings.configure(DATABASES=dict(default=dict(ENGINE="django.db.backends.sqlite3", NAME=":memory:")))
django.setup()

def count():
    print(connection.cursor().execute("SELECT 'So does a tool'").fetchone()[0])

agent = nessi.Agent(Scripted(Scripted.call("count"), "Hello"), tools=[count])
try:
    print({call})
except (RuntimeError, nessi.LoopError) as error:
    print(error)
print(len(agent.provider.requests), connection.cursor().execute("SELECT 'Django works'").fetchone()[0])
"""


def run(call, *arguments, options=""):
    command = [sys.executable, "-c", PRELUDE.format(call=call, options=options), *arguments]
    return subprocess.check_output(command, text=True, timeout=30).splitlines()


@pytest.mark.parametrize("options", ["", "thread=False"])
@pytest.mark.parametrize("call", ["nessi.wait(agent.run('Hi'))", "list(agent.run('Hi'))"])
def test_the_sync_api_is_refused_and_django_goes_on(call, options):
    complaint, state = run(call, options=options)
    assert "needs real threads, and gevent" in complaint
    assert state == "0 Django works"


@pytest.mark.postgres
def test_a_lease_that_could_not_be_renewed_is_not_taken(url):
    call = "asyncio.run(agent.run('Hi', store=nessi.stores.Postgres(sys.argv[1]).session('a')).result())"
    complaint, state = run(call, url)
    assert "needs real threads, and gevent" in complaint
    assert state == "0 Django works"


def test_a_patch_that_leaves_threads_alone_is_no_obstacle(place):
    database = "Postgres" if "://" in place else "SQLite"
    call = f"nessi.wait(agent.run('Hi', store=nessi.stores.{database}(sys.argv[1]).session('a'))).text"
    assert run(call, place, options="thread=False, queue=False") == [
        "So does a tool",
        "Hello",
        "2 Django works",
    ]
