"""Trouble with a provider, a codec or one operation reaches no other, and passes."""

import asyncio
import dataclasses
import os
import threading
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec
from temporalio.exceptions import ApplicationError

from temporal_once import (
    Applied,
    Declined,
    ResultUnavailable,
    StoreUnavailable,
    current_operation,
    guarded,
    status_query,
)
from temporal_once._guard import payloads
from tests.store.workers import sql
from tests.support.waiting import eventually


def losing_replies(name, query):
    @guarded(key="order")
    @activity.defn(name=name)
    async def charge(order: str) -> str:
        raise TimeoutError

    status_query(charge, absent_after=timedelta(minutes=1))(query)
    return charge


async def attempts(node, function, orders, **options):
    calls = (node.call(function, str(order), **options) for order in orders)
    return await asyncio.gather(*calls, return_exceptions=True)


async def test_hung_sync_queries_starve_nothing_else(rig):
    hung, ends = [], threading.Event()
    hanging = losing_replies("hanging", lambda order: hung.append(order) or ends.wait())
    healthy = losing_replies("healthy", lambda order: Applied("found"))
    node = await rig.node(hanging, healthy)
    try:
        await attempts(node, hanging, range(40))
        await attempts(node, hanging, range(40), attempt=2, timeout=3)
        await eventually(lambda: len(hung) >= 40)
        await attempts(node, healthy, [1])
        assert await node.call(healthy, "1", attempt=2) == "found"
        assert await asyncio.wait_for(asyncio.to_thread(str, "free"), 30) == "free"
    finally:
        ends.set()


async def test_a_providers_delay_holds_for_all_its_doubts(rig):
    asked, clock = [], asyncio.get_running_loop().time

    async def query(order):
        asked.append(clock())
        if len(asked) == 1:
            raise ApplicationError("429", next_retry_delay=timedelta(seconds=2))
        return Applied(order)

    charge = losing_replies("charge", query)
    node = await rig.node(charge)
    await attempts(node, charge, range(50))
    assert await attempts(node, charge, range(50), attempt=2) == list(map(str, range(50)))
    assert len(asked) == 51 and asked[1] >= asked[0] + 2


async def test_a_failing_provider_is_asked_about_ten_times_a_second(rig):
    asked, clock = [], asyncio.get_running_loop().time

    async def query(order):
        asked.append(clock())
        raise ConnectionError

    charge = losing_replies("charge", query)
    node = await rig.node(charge)
    await attempts(node, charge, range(100))
    await attempts(node, charge, range(100), attempt=2, timeout=2)
    assert 0 < len(asked) <= 10 + 10 * (asked[-1] - asked[0])


class KeyService(PayloadCodec):
    failures = 0
    largest = 10**6

    async def encode(self, payloads):
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        if any(len(payload.data) > self.largest for payload in payloads):
            raise ValueError
        return list(payloads)

    async def decode(self, payloads):
        return list(payloads)


@pytest.fixture
def codec(monkeypatch):
    monkeypatch.setattr(payloads, "_CODEC_PAUSES", (0, 0))
    return KeyService()


def with_codec(codec):
    return dataclasses.replace(pydantic_data_converter, payload_codec=codec)


@pytest.mark.parametrize("order", ["paid", "declined"])
async def test_an_outcome_arrives_after_the_codec_recovers(rig, codec, order):
    ledger = []

    @guarded(key="order")
    @activity.defn
    async def charge(order: str) -> str:
        ledger.append(order)
        codec.failures = 10
        if order == "declined":
            raise Declined("no funds")
        return order

    node = await rig.node(charge, converter=with_codec(codec))
    for _ in range(2):
        [outcome] = await attempts(node, charge, [order])
        assert outcome == "paid" if order == "paid" else type(outcome) is Declined
    assert ledger == [order] and await rig.review_kinds() == []


async def test_a_result_that_a_working_codec_refuses_is_no_outage(rig, codec):
    @guarded(key="order")
    @activity.defn
    async def charge(order: str) -> str:
        return "x" * 5000

    codec.largest = 4096
    with pytest.raises(ResultUnavailable):
        await (await rig.node(charge, converter=with_codec(codec))).call(charge, "1")
    assert await rig.review_kinds() == ["undeliverable"]


@guarded(key="count")
@activity.defn
async def steps(count: int, size: int, pause: float) -> int:
    operation = current_operation()
    for step in range(count):
        value = os.urandom(size // 2).hex()
        assert await operation.checkpoint(str(step), value) == value
        await asyncio.sleep(pause)
    assert await operation.checkpoint("0", "another") == operation.checkpoints["0"] != "another"
    return len(operation.checkpoints)


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_checkpoints_cost_in_proportion_to_their_number(rig):
    node, logged = await rig.node(steps), []
    for count in (10, 100):
        [(before,)] = sql(rig.url, "SELECT pg_current_wal_insert_lsn() - '0/0'")
        assert await node.call(steps, count, 100_000, 0, timeout=100) == count
        [(after,)] = sql(rig.url, "SELECT pg_current_wal_insert_lsn() - '0/0'")
        logged.append(after - before)
    assert logged[1] < 15 * logged[0]


async def test_checkpoints_keep_the_lease_when_no_renewal_gets_in(rig):
    node = await rig.node(steps, lease=3)
    write = node.store.write

    async def without_renewals(change):
        if change.event is None:
            raise StoreUnavailable("lost")
        return await write(change)

    node.guard.runtime.store.write = without_renewals
    assert await node.call(steps, 40, 10, 0.1) == 40
    assert await rig.state("steps") == "succeeded"
