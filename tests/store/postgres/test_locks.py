"""A locked row delays its own callers only, and not for long."""

import asyncio

import psycopg
import pytest
from sqlalchemy import func, make_url, select, text
from temporalio import activity

from temporal_once import Declined, OutcomeUnknown, ReferenceForm, current_operation, guarded
from temporal_once._rules.operations.trust import ERASED_KEY, Caller
from temporal_once._store.maintenance import due_records
from temporal_once.inbox import Inbox
from tests.store.workers import LEASE, Shop, reached, retried, sql, worker
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def event(source, number):
    return {"source": source, "id": number, "subject": number, "version": 1, "state": "paid"}


async def outcome_of(call):
    try:
        return await call
    except (Declined, OutcomeUnknown) as error:
        return error.type


@pytest.mark.parametrize("way", ["url", "pgbouncer", "psycopg"])
async def test_calls_that_share_a_batch_with_locked_rows_go_on(stack, postgres_url, way):
    url = stack.enter_context(pgbouncer(postgres_url)) if way == "pgbouncer" else postgres_url
    shop = Shop()
    node = await worker(stack, url if way == "pgbouncer" else reached(way, url), shop.charge)
    locked = [node.start(shop.charge, f"slow {n}") for n in range(40)]
    await eventually(lambda: len(shop.started) == 40)
    with psycopg.connect(postgres_url) as holder:
        holder.execute("SELECT FROM once_operations FOR UPDATE")
        shop.finish.set()
        for round in range(3):
            orders = [f"{kind} {round} {n}" for kind in ("paid", "declined") for n in range(20)]
            found = await asyncio.gather(*(outcome_of(node.call(shop.charge, o)) for o in orders))
            assert found == orders[:20] + ["Declined"] * 20
        assert not any(call.done() for call in locked)
    assert await asyncio.gather(*locked) == [f"slow {n}" for n in range(40)]


async def test_a_caller_is_not_noted_on_a_record_that_is_erased_meanwhile(stack, postgres_url):
    shop = Shop()
    node = await worker(stack, postgres_url, shop.charge)
    await asyncio.gather(node.call(shop.charge, "paid 1"), node.call(shop.charge, "paid 2"))
    ids = [id for (id,) in sql(postgres_url, "SELECT id::text FROM once_operations")]
    erased, other = await asyncio.gather(*map(node.store.read, ids))
    caller = Caller("default", "a customer's workflow")

    with psycopg.connect(postgres_url) as eraser:
        eraser.execute("SELECT FROM once_operations WHERE id = %s FOR UPDATE", [erased.id])
        eraser.execute("UPDATE once_operations SET key = %s WHERE id = %s", [ERASED_KEY, erased.id])
        waiting = asyncio.create_task(node.store.add_caller(erased, caller))
        await node.store.add_caller(other, caller)
        assert not waiting.done()
    await waiting

    noted = "SELECT id::text FROM once_callers JOIN once_operations ON serial = operation"
    assert sql(postgres_url, noted) == [(other.id,)]


async def test_the_locks_of_a_host_that_vanished_are_released(stack, postgres_url):
    proxy, shop = await stack.enter_async_context(Proxy(postgres_url)), Shop()
    vanishing, healthy = [
        await worker(stack, url, shop.charge) for url in (proxy.url, postgres_url)
    ]
    assert await outcome_of(healthy.call(shop.charge, "lost")) == "OutcomeUnknown"
    sql(postgres_url, "UPDATE once_operations SET check_at = 0")
    proxy.silence_on = b"UPDATE once_operations SET check_at"
    sweep = asyncio.ensure_future(
        vanishing.store.database.write(due_records.take_neglected, (1, 1))
    )
    await eventually(lambda: proxy.silence_on is None)

    # The retry has to write to the locked record, to open its review.
    assert await outcome_of(retried(healthy.call, shop.charge, "lost")) == "OutcomeUnknown"
    assert sql(postgres_url, "SELECT kind FROM once_reviews") == [("no_proof",)]
    await asyncio.gather(sweep, return_exceptions=True)


async def test_a_receiver_that_vanished_holds_up_its_source_alone_and_not_for_long(
    stack, postgres_url
):
    proxy = await stack.enter_async_context(Proxy(postgres_url))
    vanishing, healthy = [
        await stack.enter_async_context(Inbox(u)) for u in (proxy.url, postgres_url)
    ]
    for inbox in (vanishing, healthy):
        await inbox.receive(event("psp", 0))
    proxy.silence_on = b"COMMIT\0"
    lost = asyncio.ensure_future(vanishing.receive(event("psp", 1)))
    await eventually(lambda: proxy.silence_on is None)

    waiting = asyncio.gather(*(healthy.receive(event("psp", n)) for n in range(1, 50)))
    assert (await healthy.receive(event("carrier", 1))).decision == "applied"
    assert not waiting.done()
    assert {receipt.decision for receipt in await waiting} == {"applied"}
    await asyncio.gather(lost, return_exceptions=True)


@pytest.mark.parametrize("way", ["url", "psycopg"])
async def test_renewals_wait_for_no_transaction_and_no_pool(stack, postgres_url, way):
    shop = Shop()
    database = reached(way, postgres_url, pool_size=2, max_overflow=0)
    node = await worker(stack, database, shop.charge, shop.reserve, shop.release)
    other = await worker(stack, postgres_url, shop.reserve)
    held = [other.start(shop.reserve, "slow 1", timeout=60)]
    held += [node.start(shop.reserve, f"slow {n}", timeout=60) for n in (2, 3)]
    charge = node.start(shop.charge, "slow charge", timeout=60)
    await eventually(lambda: len(shop.started) == 4)
    if way != "url":
        await stack.enter_async_context(database.connect())
        await stack.enter_async_context(database.connect())

    async def release(order):
        await asyncio.sleep(LEASE / 2)
        return await retried(node.call, shop.release, order)

    undos = asyncio.gather(*(release(f"slow {n}") for n in (1, 2)))
    await asyncio.sleep(LEASE)
    shop.finish.set()

    assert await charge == "slow charge"
    assert await asyncio.gather(*held) == ["slow 1", "slow 2", "slow 3"]
    assert await undos == ["released slow 1", "released slow 2"]


# A claim that notes a reference takes the general statements, and any other takes a single one.
@pytest.mark.parametrize("reference", [None, ReferenceForm.uuid4()])
@pytest.mark.parametrize("way", ["url", "asyncpg"])
async def test_a_transactional_body_has_the_users_own_limits(stack, postgres_url, way, reference):
    @guarded(key="order", transactional=True, reference=reference)
    @activity.defn
    async def limits(order: str) -> str:
        names = "lock_timeout", "statement_timeout", "jit"
        settings = select(func.concat(*map(func.current_setting, names)))
        return await current_operation().connection.scalar(settings)

    sql(postgres_url, f"ALTER DATABASE {make_url(postgres_url).database} SET lock_timeout = '9s'")
    node = await worker(stack, reached(way, postgres_url), limits)
    assert await node.call(limits, "1") == "9s0on"
    assert await node.store.database.read(lambda c: c.scalar(text("SHOW jit"))) == "off"


@pytest.mark.parametrize("way", ["url", "pgbouncer", "asyncpg"])
async def test_a_serializable_default_causes_no_error(stack, postgres_url, way):
    name = make_url(postgres_url).database
    sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    url = stack.enter_context(pgbouncer(postgres_url)) if way == "pgbouncer" else postgres_url
    shop = Shop()
    database = url if way == "pgbouncer" else reached(way, url)
    nodes = [await worker(stack, database, shop.charge) for _ in range(3)]

    async def caller(node, number):
        for round in range(10):
            order = f"{number} {round}"
            assert await node.call(shop.charge, order) == order

    await asyncio.gather(*(caller(node, n) for node in nodes for n in range(16)))
    assert len(shop.ledger) == len(set(shop.ledger)) == 160
