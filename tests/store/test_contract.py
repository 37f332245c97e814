"""One contract, for every way of running the store."""

import asyncio
import contextlib
import uuid

import pytest
from msgspec.structs import replace
from sqlalchemy import create_engine, func, select
from sqlalchemy.ext.asyncio import create_async_engine

from temporal_once import StoreUnavailable
from temporal_once.rules.record import Change, Definition, Policy, Record, Sealed, State
from temporal_once.store import tables
from temporal_once.store.memory import MemoryStore
from temporal_once.store.sql import SqlStore
from tests.support.pgbouncer import pgbouncer

SQL = ["sqlite", "postgres", "pgbouncer", "sync engine", "async engine"]
on_sql_only = pytest.mark.parametrize("store", SQL, indirect=True)


@pytest.fixture(params=["memory", *SQL])
async def store(request):
    if request.param == "memory":
        yield MemoryStore()
        return
    async with contextlib.AsyncExitStack() as stack:
        database = request.getfixturevalue(
            "sqlite_url" if request.param == "sqlite" else "postgres_url"
        )
        if request.param == "pgbouncer":
            database = stack.enter_context(pgbouncer(database))
        elif request.param == "sync engine":
            database = create_engine(database.replace("ql:", "ql+psycopg:"))
            stack.callback(database.dispose)
        elif request.param == "async engine":
            database = create_async_engine(database.replace("ql:", "ql+psycopg:"))
            stack.push_async_callback(database.dispose)
        store = SqlStore(database)
        stack.push_async_callback(store.close)
        await store.open()
        yield store


def new_record(**fields):
    record = Record(str(uuid.uuid4()), "charge", '{"order":"1"}', "default", "orders", "w", '["d"]')
    return replace(record, **{"revision": 1, "state": State.RUNNING, "sends": 1, **fields})


def change(record, **more):
    return Change(record, "claimed", **more)


async def test_a_record_reads_back_whole(store):
    record = new_record(
        key='{"order":"Zoë \\"\\\\ \'; --"}',
        request=bytes(range(256)),
        request_size=256,
        result=b"",
        checkpoints=b"\0",
        owner=2**63 - 1,
        doubt=True,
        may_resend=False,
        review="overdue",
    )
    assert await store.read(record.id) is None
    assert await store.write(change(record, stops_in=30))
    found = await store.read(record.id)
    times = dict.fromkeys(("created_at", "updated_at", "read_at"), 0.0)
    assert replace(found, **times, claimed_at=None, stops_at=None) == record
    assert found.state is State.RUNNING and found.doubt and not found.witnessed
    assert found.stops_at == pytest.approx(found.updated_at + 30, abs=0.01)
    assert found.created_at == found.claimed_at <= found.read_at


async def test_one_of_many_writers_wins_each_revision(store):
    record = new_record()
    for revision in (1, 2):
        rivals = [replace(record, revision=revision, owner=owner) for owner in range(30)]
        won = await asyncio.gather(*(store.write(change(rival)) for rival in rivals))
        assert won.count(True) == 1
        assert (await store.read(record.id)).owner == won.index(True)


async def test_a_swap_needs_the_revision_before_it(store):
    record = new_record()
    assert not await store.write(change(replace(record, revision=2)))
    assert await store.write(change(record))
    assert not await store.write(change(replace(record, revision=3)))
    assert not await store.write(change(replace(record, owner=5)))
    assert (await store.read(record.id)).revision == 1


async def test_the_first_claim_and_the_stop_are_kept_until_changed(store):
    record = new_record()
    await store.write(change(record, stops_in=30))
    first = await store.read(record.id)
    await asyncio.sleep(0.01)
    await store.write(change(replace(record, revision=2, sends=2)))
    second = await store.read(record.id)
    assert (second.claimed_at, second.stops_at) == (first.claimed_at, first.stops_at)
    await store.write(change(replace(record, revision=3, sends=0), stops_in=0))
    third = await store.read(record.id)
    assert third.claimed_at is None and third.stops_at <= third.read_at


async def test_a_blob_commits_with_its_change_or_not_at_all(store):
    record, large = new_record(), Sealed(b"\0ref", 3, b"abc")
    assert await store.write(change(record, payloads=(large,)))
    assert not await store.write(change(record, payloads=(Sealed(b"\0ref", 3, b"xyz"),)))
    assert await store.blob(record.id, b"\0ref") == b"abc"


async def test_a_definition_keeps_its_first_key_and_takes_the_new_policy(store):
    policy = Policy(lease=1, review_after=2)
    await store.declare([Definition("charge", ("order",), policy)])
    await asyncio.sleep(0.05)
    known = await store.declare([Definition("charge", ("other",), replace(policy, lease=9))])
    assert (known["charge"].key_fields, known["charge"].policy.lease) == (("order",), 9)
    assert known["charge"].guarded_for >= 0.04


@on_sql_only
async def test_waiting_calls_share_a_commit_and_each_has_its_journal_row(store):
    commits = []
    store.on_latency = commits.append
    assert all(await asyncio.gather(*(store.write(change(new_record())) for _ in range(200))))
    assert len(commits) <= 4
    rows = select(func.count()).select_from(tables.journal)
    assert await store.database.read(lambda connection: connection.scalar(rows)) == 200


@on_sql_only
async def test_a_bad_row_or_a_cancellation_fails_no_neighbour(store):
    records = [new_record(namespace=None if n == 3 else "default") for n in range(9)]
    writes = [asyncio.ensure_future(store.write(change(record))) for record in records]
    writes[5].cancel()
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(outcomes.pop(5), asyncio.CancelledError)
    assert isinstance(outcomes.pop(3), StoreUnavailable)
    assert outcomes == [True] * 7
