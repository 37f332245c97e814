"""Statistics lag behind a table that grows. A statement must not read the whole table meanwhile."""

import asyncio

import pytest
from sqlalchemy import text

from benchmarks.operator import seed
from temporal_once._store.db.database import Database
from temporal_once._store.store import SqlStore
from temporal_once.inbox import Inbox
from tests.store.workers import sql
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import eventually

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"


def events(source, numbers):
    return [
        {"source": source, "id": n, "subject": n, "version": 1, "state": "paid"} for n in numbers
    ]


def freeze_statistics(url, table):
    sql(url, f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    sql(url, f"ANALYZE {table}")


async def rows_read(url, table):
    await eventually(lambda: not sql(url, f"SELECT 1 {OTHERS}"))  # each reports as it ends
    counts = (
        f"SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = '{table}'"
    )
    return sql(url, counts)[0][0]


async def test_a_source_that_statistics_have_not_seen_reads_only_its_own_events(postgres_url):
    async with Inbox(postgres_url) as inbox:
        await inbox.receive_many(events("old", range(1_000)))
    freeze_statistics(postgres_url, "once_marks")
    before = await rows_read(postgres_url, "once_marks")
    for start in range(0, 1_000, 250):
        async with Inbox(postgres_url) as inbox:
            await inbox.receive_many(events("new", range(start, start + 250)))
    assert await rows_read(postgres_url, "once_marks") - before < 100


async def test_a_plan_for_a_small_table_is_dropped_once_the_table_has_grown(postgres_url):
    database = Database(postgres_url)
    sql(postgres_url, "CREATE TABLE t AS SELECT 1 AS id, 0 AS n; CREATE UNIQUE INDEX ON t (id)")
    freeze_statistics(postgres_url, "t")

    def count_up(connection):
        scans = text("SELECT pg_stat_get_xact_numscans('t'::regclass)")
        before = connection.scalar(scans)
        connection.execute(text("UPDATE t SET n = n + 1 WHERE id = :id"), {"id": 1})
        return connection.scalar(scans) - before

    async def busy():
        return sum([await database.write(count_up) for _ in range(40)])

    assert await busy() == 40
    sql(postgres_url, "INSERT INTO t SELECT generate_series(2, 20000), 0")
    await asyncio.sleep(1)
    assert await busy() == 0
    await database.close()


async def test_writes_are_prepared_only_on_a_direct_connection(postgres_url):
    def prepared(connection):
        return connection.scalar(text("SELECT count(*) FROM pg_prepared_statements"))

    async def most_prepared(url):
        database = Database(url)
        found = [await database.write(prepared) for _ in range(40)]
        await database.close()
        return max(found)

    assert await most_prepared(postgres_url) > 0
    with pgbouncer(postgres_url) as url:
        assert await most_prepared(url) == 0


@pytest.mark.parametrize("only_unusual", [True, False])
async def test_finding_a_calls_steps_does_not_read_the_settled_operations(
    postgres_url, only_unusual
):
    """The planner expects a search inside `context` to match one row, and so may do that first."""
    await seed(postgres_url, 40_000)
    sql(postgres_url, "UPDATE once_operations SET recheck_at = 0 WHERE serial > 37000")
    freeze_statistics(postgres_url, "once_operations")
    before = await rows_read(postgres_url, "once_operations")

    store = SqlStore(postgres_url)
    assert await store.sent_by("default", "pay-day", "run/1/attempt-", only_unusual) == []
    await store.close()

    assert await rows_read(postgres_url, "once_operations") - before < 10_000
