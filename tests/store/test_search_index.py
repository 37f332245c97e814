import asyncio
import json
import sys

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from temporal_once._rules.record import Definition, Policy
from temporal_once._rules.states import State
from temporal_once._store import indexer, purging, search_index, tables
from temporal_once._store.store import SqlStore
from tests.store.test_contract import change, new_record
from tests.support.waiting import eventually


@pytest.fixture
async def store(database_url):
    store = SqlStore(database_url)
    await store.open()
    yield store
    await store.close()


def order(id, workflow="flow", activity_id="1", **fields):
    context = json.dumps(["default", activity_id, "charge", "orders", workflow, "Order", False])
    key = json.dumps({"tenant": "acme", "order": id})
    return new_record(key=key, context=context, **{"workflow_id": workflow, **fields})


async def terms_in(store):
    query = select(tables.terms.c.operation, tables.terms.c.term)
    found = {}
    for serial, term in await store.database.read(lambda c: c.execute(query).all()):
        found.setdefault(serial, set()).add(term)
    return [found[serial] for serial in sorted(found)]


async def test_claims_are_indexed_by_themselves(store, monkeypatch):
    monkeypatch.setattr(indexer, "PAUSE_SECONDS", 0.01)
    assert await store.write(change(order("1")))
    await eventually(lambda: terms_in(store))
    assert await terms_in(store) == [{"charge", "acme", "1", "flow"}]
    assert await store.database.read(search_index.first_unindexed) is None


@pytest.mark.parametrize("bound", ["_ENTRIES_AT_A_TIME", "_RECORDS_AT_A_TIME"])
async def test_a_backlog_is_indexed_in_several_steps(store, monkeypatch, bound):
    monkeypatch.setattr(search_index, bound, 2)
    for _ in range(5):
        assert all(await asyncio.gather(*(store.write(change(order(id))) for id in "123")))
    await store.indexer.drain()
    assert len(await terms_in(store)) == 15


@pytest.mark.parametrize("fields", [{}, {"sends": 2, "workflow_id": "took over"}])
async def test_no_text_can_block_the_index(store, fields):
    long = "".join(chr(0x20000 + n * 37) for n in range(900))
    for record in (
        order("acme", workflow="charge", **fields),
        order("1", workflow=None, activity_id="a\0b", **fields),
        order('"', workflow="\\u0000", **fields),
        order(long, workflow=f"{long}!", **fields),
    ):
        assert await store.write(change(record))
    await store.indexer.drain()
    expected = [set(), {"1"}, {'"', "\\u0000"}, {long[:500]}]
    assert await terms_in(store) == [more | {"charge", "acme"} for more in expected]


async def test_a_record_is_not_purged_before_it_is_indexed(store, monkeypatch):
    monkeypatch.setattr(indexer, "PAUSE_SECONDS", 600)
    monkeypatch.setattr(search_index, "_ENTRIES_AT_A_TIME", 1)
    await store.declare([Definition("charge", (), Policy(lease=1, review_after=1, retention=-1))])
    for record in map(order, "123"):
        assert await store.write(change(record))
        settled = replace(record, revision=2, state=State.DECLINED)
        assert await store.write(change(settled, purge_in=-1))
    for purged in (0, 1, 1, 1, 0):
        expired = [record.serial for record in await store.database.read(purging.expired)]
        assert await store.database.write(purging.purge, expired) == purged
        await store.database.write(search_index.index_some)
    assert await terms_in(store) == []


async def test_what_a_killed_process_left_is_still_in_the_queue(store, database_url):
    program = (
        "import asyncio, os, sys; from tests.store.test_search_index import *\n"
        "async def main(store):\n"
        "    await asyncio.gather(*(store.write(change(order(str(n)))) for n in range(70)))\n"
        "    os.kill(os.getpid(), 9)\n"
        "indexer.PAUSE_SECONDS = 600; asyncio.run(main(SqlStore(sys.argv[1])))"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, database_url)
    assert await process.wait() == -9
    assert await terms_in(store) == []
    await asyncio.gather(*(store.database.write(search_index.index_some) for _ in range(3)))
    found = [terms - {"charge", "acme", "flow"} for terms in await terms_in(store)]
    assert sorted(found, key=lambda terms: int(*terms)) == [{str(n)} for n in range(70)]
