import asyncio

import pytest
from sqlalchemy import text
from temporalio import activity

from temporal_once import Declined, InvalidRequest, current_operation, guarded
from tests.guard.rig import Charge

TAKE = text("UPDATE stock SET units = units - 1 RETURNING units")


def finish(request, left):
    if left < 0:
        raise Declined("sold out")
    if request.trace == "crash":
        raise RuntimeError
    return left


@guarded(key="order", ignore="trace", transactional=True)
@activity.defn(name="reserve")
async def reserve_async(request: Charge) -> int:
    left = await current_operation().connection.scalar(TAKE)
    if request.trace == "rollback":
        await current_operation().connection.rollback()
    return finish(request, left)


@guarded(key="order", ignore="trace", transactional=True)
@activity.defn(name="reserve")
def reserve_sync(request: Charge) -> int:
    left = current_operation().sync_connection.scalar(TAKE)
    if request.trace == "rollback":
        current_operation().sync_connection.rollback()
    return finish(request, left)


@pytest.fixture(params=[reserve_async, reserve_sync], ids=["async", "sync"])
def reserve(request):
    return request.param


@pytest.fixture
async def node(rig, reserve):
    node = await rig.node(reserve)
    create = text("CREATE TABLE stock AS SELECT 1 AS units")
    await node.store.database.write(lambda connection: connection.execute(create).close())
    return node


async def units(node):
    return await node.store.database.read(lambda c: c.scalar(text("SELECT units FROM stock")))


async def test_duplicates_take_one_unit(rig, node, reserve):
    nodes = [node, await rig.node(reserve)] * 10
    assert await asyncio.gather(*(each.call(reserve) for each in nodes)) == [0] * 20
    assert await units(node) == 0


async def test_a_refusal_rolls_the_effect_back_and_is_stored(rig, node, reserve):
    orders = [node.call(reserve, Charge(order=order)) for order in "ab"]
    outcomes = await asyncio.gather(*orders, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Declined", "int"]
    assert await units(node) == 0
    assert {found.state for found in await rig.operator.operations()} == {"succeeded", "declined"}


@pytest.mark.parametrize(("how", "error"), [("crash", RuntimeError), ("rollback", InvalidRequest)])
async def test_a_failure_leaves_neither_effect_nor_doubt(rig, node, reserve, how, error):
    with pytest.raises(error):
        await node.call(reserve, Charge(trace=how))
    assert (await units(node), await rig.operator.operations()) == (1, [])
    assert await node.call(reserve) == 0
