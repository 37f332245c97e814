"""What can go wrong between a statement and its answer, on the connections that skip the pool."""

import asyncio

import psycopg
import pytest

from temporal_once import StoreUnavailable
from temporal_once._store.database import Database
from temporal_once._store.line import Line
from tests.support.waiting import eventually

ECHO = "SELECT $1::text"
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"


@pytest.fixture
async def line(postgres_url):
    line = Line(Database(postgres_url))
    yield line
    await line.close()


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


async def echo(line, text):
    [(answer,)] = line.rows(await line.run(ECHO, [text.encode()]))
    return answer


async def waiting_for_a_lock(line, admin):
    admin.execute("SELECT pg_advisory_lock(1)")
    run = asyncio.create_task(line.run("SELECT 'late' FROM pg_advisory_xact_lock(1)", []))
    await eventually(lambda: admin.execute(f"SELECT {OTHERS} AND wait_event = 'advisory'").rowcount)
    return run


async def test_more_than_a_socket_holds_goes_out_and_comes_back(line):
    text = "größe" * 3_000_000
    assert await echo(line, text) == text


async def test_rows_do_not_count_if_their_commit_fails(line, admin):
    admin.execute("CREATE TABLE t (n text UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with pytest.raises(StoreUnavailable, match="duplicate key"):
        await line.run("INSERT INTO t VALUES ($1), ($1) RETURNING n", [b"same"])
    assert await echo(line, "next") == "next"


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_connection_dropped_while_idle_is_replaced(line, admin, noticed):
    await echo(line, "first")
    admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
    if noticed:
        await asyncio.sleep(0.05)
    assert await echo(line, "second") == "second"


async def test_a_connection_dropped_while_it_waits_is_an_outage(line, admin):
    run = await waiting_for_a_lock(line, admin)
    admin.execute(f"SELECT pg_terminate_backend(pid) {OTHERS}")
    with pytest.raises(StoreUnavailable):
        await run
    assert await echo(line, "next") == "next"


async def test_the_answer_to_a_cancelled_run_is_not_given_to_the_next(line, admin):
    run = await waiting_for_a_lock(line, admin)
    run.cancel()
    await asyncio.wait([run])
    admin.execute("SELECT pg_advisory_unlock(1)")
    assert await echo(line, "next") == "next"
