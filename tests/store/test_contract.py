"""One contract, for every way of running the store."""

import asyncio
import contextlib
import json
import uuid

import pytest
from msgspec.structs import replace
from sqlalchemy import create_engine, event, select
from sqlalchemy.ext.asyncio import create_async_engine

from temporal_once import StoreUnavailable
from temporal_once._rules.operations import sending
from temporal_once._rules.operations.callers import first_context
from temporal_once._rules.operations.record import Change, Definition, Policy, Record, Serialized
from temporal_once._rules.operations.trust import Caller
from temporal_once._rules.states import State
from temporal_once._store.memory import MemoryStore
from temporal_once._store.queries import operation_views
from temporal_once._store.schema import record_rows, tables
from temporal_once._store.store import SqlStore
from tests.support.pgbouncer import pgbouncer

SQL = ["sqlite", "postgres", "pgbouncer", "sync engine", "async engine", "asyncpg"]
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
        elif request.param in ("async engine", "asyncpg"):
            dbapi = "asyncpg" if request.param == "asyncpg" else "psycopg"
            database = create_async_engine(database.replace("ql:", f"ql+{dbapi}:"))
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


async def journal_of(store, record):
    def read(connection):
        serial = select(tables.operations.c.serial).where(tables.operations.c.id == record.id)
        return operation_views.journal_of(connection, connection.scalar(serial))

    rows = await store.database.read(read)
    return [(r.revision, r.event, r.state, r.detail and json.loads(r.detail)) for r in rows]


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
        before = (await store.read(record.id) or record).owner
        rivals = [replace(record, revision=revision, owner=owner) for owner in range(30)]
        won = await asyncio.gather(*(store.write(change(r, owner_before=before)) for r in rivals))
        assert won.count(True) == 1
        assert (await store.read(record.id)).owner == won.index(True)


async def test_a_swap_needs_the_revision_before_it(store):
    record = new_record()
    assert not await store.write(change(replace(record, revision=2)))
    assert await store.write(change(record))
    assert not await store.write(change(replace(record, revision=3)))
    assert not await store.write(change(replace(record, owner=5)))
    assert (await store.read(record.id)).revision == 1


@pytest.mark.parametrize("wakes", [False, True], ids=["alone", "in a transaction"])
async def test_a_swap_tells_another_record_at_the_same_revision(store, wakes):
    await store.write(change(record := new_record(owner=7)))
    stored = replace(await store.read(record.id), revision=2)
    lost = replace(stored, created_at=stored.created_at - 1)

    assert not await store.write(change(lost, owner_before=7, wakes=wakes))
    assert not await store.write(change(stored, owner_before=8, wakes=wakes))
    assert not await store.write(change(stored, wakes=wakes))
    was = {"owner_before": 7, "wakes": wakes}
    assert not await store.write(change(stored, updated_before=stored.updated_at - 1, **was))
    assert await store.write(change(stored, updated_before=stored.updated_at, **was))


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
    record, large = new_record(), Serialized(b"\0ref", 3, b"abc")
    assert await store.write(change(record, payloads=(large,)))
    assert not await store.write(change(record, payloads=(Serialized(b"\0ref", 3, b"xyz"),)))
    assert await store.blob(record.id, b"\0ref") == b"abc"


async def test_a_definition_keeps_its_first_key_and_takes_the_new_policy(store):
    policy = Policy(lease=1, review_after=2)
    await store.declare([Definition("charge", ("order",), policy)])
    await asyncio.sleep(0.05)
    known = await store.declare([Definition("charge", ("other",), replace(policy, lease=9))])
    assert (known["charge"].key_fields, known["charge"].policy.lease) == (("order",), 9)
    assert known["charge"].guarded_for >= 0.04


async def test_new_changed_and_unchanged_definitions_are_declared_together(store):
    policy = Policy(lease=1, review_after=2)
    await store.declare([Definition(name, ("order",), policy) for name in ("kept", "changed", "x")])
    leases = {"new": 3, "kept": 1, "changed": 9}
    known = await store.declare(
        [Definition(name, ("order",), replace(policy, lease=n)) for name, n in leases.items()]
    )
    assert {name: each.policy.lease for name, each in known.items()} == {**leases, "x": 1}


def call_without_a_fault(n, size):
    """Return the claim and the success that the rules make for a call that meets no fault."""
    policy = Policy(lease=30 + n, review_after=60, retention=3600 if n % 2 else None)
    blank = new_record(
        revision=0,
        sends=0,
        state=State.OPEN,
        key=json.dumps({"order": f'{n} Zoë "\\ {{,}} NULL'}, ensure_ascii=False),
        workflow_id=None if n % 3 == 1 else f"größe {n}",
        request=bytes([n]) * size,
        request_size=size,
    )
    claim = sending.claim(blank, policy, 2**63 - 1 - n, blank, {"attempt": n}, ())
    outcome = sending.Outcome(sending.OutcomeKind.SUCCEEDED, Serialized(b"\0" * n, n))
    return claim, sending.finish(claim.record, policy, claim.record, outcome)


@on_sql_only
@pytest.mark.parametrize(("callers", "size"), [(1, 0), (60, 200_000)])
async def test_the_fast_writes_store_what_any_other_would(store, callers, size):
    claims, successes = zip(*(call_without_a_fault(n, size) for n in range(callers)), strict=True)
    assert set(map(record_rows.kind_of, claims)) == {record_rows.WriteKind.FIRST_CLAIM}
    assert set(map(record_rows.kind_of, successes)) == {record_rows.WriteKind.PROMPT_SUCCESS}
    times = ("created_at", "updated_at", "claimed_at", "stops_at", "check_at", "purge_at")
    query = select(tables.operations.c["id", *times])
    for changes in (claims, successes):
        assert all(await asyncio.gather(*map(store.write, changes)))
        assert not any(await asyncio.gather(*map(store.write, changes)))
        rows = {row.id: row for row in await store.database.read(lambda c: c.execute(query).all())}
        for claim, written in zip(claims, changes, strict=True):
            found, row = await store.read(written.record.id), rows[written.record.id]
            untimed = replace(found, created_at=0, updated_at=0, read_at=0)
            assert replace(untimed, claimed_at=None, stops_at=None) == written.record
            assert row.claimed_at == row.created_at <= row.updated_at
            assert row.stops_at == pytest.approx(row.created_at + claim.stops_in, abs=0.01)
            for at, wait in ((row.check_at, written.check_in), (row.purge_at, written.purge_in)):
                assert at == (wait and pytest.approx(row.updated_at + wait, abs=0.01))
    for n, success in enumerate(successes):
        third = replace(success.record, revision=3)
        await store.write(Change(third, "undo_began", owner_before=third.owner))
        assert await journal_of(store, success.record) == [
            (1, "claimed", "running", {"attempt": n}),
            (2, "succeeded", "succeeded", None),
            (3, "undo_began", "succeeded", None),
        ]


def test_a_fast_write_is_chosen_only_if_it_drops_no_field():
    """A field that is added to `Record` or `Change` fails this until the fast writes handle it."""
    claim, success = call_without_a_fault(1, 1)
    set_by_the_store = {"created_at", "updated_at", "claimed_at", "stops_at", "read_at"}
    never_stored = {"owner_before", "updated_before", "signature"}
    set_by_the_store |= {"reference"}  # It has a table of its own, whichever row is written.
    set_by_the_claim = {"name", "key", "request", "request_size", "context"}
    set_by_the_claim |= {"namespace", "task_queue", "workflow_id"}
    others = {"detail": {"other": 1}, "payloads": (Serialized(b"\0ref", 3, b"abc"),)}

    def ignored_fields(change, row_of):
        def written(change):
            return record_rows.kind_of(change), row_of(change)

        amended = {
            name: replace(change, **{name: others.get(name, "other")})
            for name in Change.__struct_fields__
            if name != "record"
        } | {
            name: replace(change, record=replace(change.record, **{name: "other"}))
            for name in Record.__struct_fields__
        }
        return {name for name, other in amended.items() if written(other) == written(change)}

    assert ignored_fields(claim, record_rows.claim_row) == set_by_the_store | never_stored
    assert ignored_fields(success, record_rows.success_row) == (
        set_by_the_store | never_stored | set_by_the_claim
    )


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("callers", [1, 5])
async def test_a_success_does_not_pass_for_that_of_another_claim(store, callers):
    claims, successes = zip(*(call_without_a_fault(n, 1) for n in range(callers)), strict=True)
    for claim in claims:
        assert await store.write(replace(claim, record=replace(claim.record, owner=7)))
    assert not any(await asyncio.gather(*map(store.write, successes)))


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"], indirect=True)
async def test_claims_that_lose_together_return_the_stored_records(store):
    claims, successes = zip(*(call_without_a_fault(n, 1) for n in range(5)), strict=True)
    for changes in (claims, successes):
        assert all(await asyncio.gather(*map(store.write, changes)))
    for claim, lost in zip(claims, await asyncio.gather(*map(store.write, claims)), strict=True):
        stored = await store.read(claim.record.id)
        assert stored.updated_at <= lost.record.read_at <= stored.read_at
        assert not lost and replace(lost.record, read_at=stored.read_at) == stored


@on_sql_only
@pytest.mark.parametrize("detail", [{}, {"attempt": 2}, {"run_id": None}, {"workflow_id": "other"}])
async def test_a_first_claims_detail_outlives_a_change_of_workflow(store, detail):
    origin = "default", "1", "charge", "orders", "w", "Order", False
    record, policy = (
        new_record(context=first_context(origin, "run/1", "")),
        Policy(lease=1, review_after=1),
    )
    detail = {"workflow_id": "w", "run_id": "run", "attempt": 1} | detail
    assert await store.write(change(record, detail=detail))
    assert (await journal_of(store, record))[0][3] == detail
    assert await store.write(sending.claim(record, policy, 1, new_record(workflow_id="v"), {}, ()))
    assert (await journal_of(store, record))[0][3] == detail


async def test_each_write_of_a_mixed_batch_learns_its_own_fate(store):
    calls = [call_without_a_fault(n, 1) for n in range(12)]
    for step in range(2):
        changes = [call[step] for call in calls]
        assert all(await asyncio.gather(*map(store.write, changes[::3])))
        written = await asyncio.gather(*map(store.write, changes))
        assert list(map(bool, written)) == [False, True, True] * 4


@on_sql_only
async def test_waiting_calls_share_a_commit_and_each_has_its_journal_entry(store):
    commits = []
    store.on_latency = commits.append
    records = [new_record() for _ in range(200)]
    claims = (store.write(change(record, detail={"attempt": 1})) for record in records)
    assert all(await asyncio.gather(*claims))
    assert len(commits) <= 4
    for record in records:
        assert await journal_of(store, record) == [(1, "claimed", "running", {"attempt": 1})]


@on_sql_only
async def test_a_bad_row_or_a_cancellation_fails_no_neighbour(store):
    records = [new_record(namespace=None if n == 3 else "default") for n in range(9)]
    writes = [asyncio.ensure_future(store.write(change(record))) for record in records]
    writes[5].cancel()
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(outcomes.pop(5), asyncio.CancelledError)
    assert isinstance(outcomes.pop(3), StoreUnavailable)
    assert outcomes == [True] * 7


@on_sql_only
async def test_callers_that_are_noted_together_share_a_commit(store):
    records, commits = [new_record() for _ in range(50)], []
    assert all(await asyncio.gather(*(store.write(change(record)) for record in records)))
    event.listen(store.database.engine(sync=store.database.is_sync), "commit", commits.append)
    callers = [Caller("default", None, "a\0'", id) for id in ("earlier id", "id")]

    await store.add_caller(records[0], callers[0])
    noted = [(record, caller) for record in (*records, new_record()) for caller in callers]
    await asyncio.gather(*(store.add_caller(*pair) for pair in noted))

    assert 2 <= len(commits) <= 3
    rows = await store.database.read(lambda c: c.execute(select(tables.callers)).all())
    assert [(json.loads(row.caller), row.namespace_id) for row in rows] == 50 * [
        (["default", None, "a\0'"], "id")
    ]
