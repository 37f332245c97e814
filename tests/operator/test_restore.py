"""What the runbook says of a database restored from a backup, the unsafe cases included."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from temporalio.worker import Worker

from temporal_once import Declined, NothingToUndo, OncePlugin
from tests.operator.scene import SIGNED
from tests.operator.workflows import Careful, Plain
from tests.support.waiting import eventually


@pytest.fixture
def back_up(scene):
    """Takes a backup, and returns the function that restores it."""
    path = scene.url.removeprefix("sqlite:///")

    def copy(source, target):
        with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
            one.backup(other)

    def take():
        copy(path, f"{path}.backup")
        return lambda: copy(f"{path}.backup", path)

    return take


async def test_what_the_backup_knew_is_not_repeated(scene, back_up):
    await scene.call("charge", "settled")
    await scene.attempt("charge", "in doubt", "lose request")
    restore = back_up()
    await scene.call("charge", "in doubt")
    restore()
    for order_id in ("settled", "in doubt"):
        await scene.call("charge", order_id)
        assert len(scene.shop.effects("charge", order_id)) == 1


async def test_a_new_call_repeats_what_was_lost_under_the_same_reference(scene, back_up, cli):
    await scene.attempt("charge", "open", "decline")
    declined = await scene.find("charge", "open")
    async with scene.operator() as operator:
        await operator.reopen(declined.id, seen=declined.revision, **SIGNED)
    restore = back_up()
    for order_id in ("no record", "open"):
        await scene.call("charge", order_id)
    restore()
    await cli("restored")
    for order_id in ("no record", "open"):
        await scene.call("charge", order_id)
        first, second = scene.shop.effects("charge", order_id)
        assert first == second


async def test_the_undo_of_a_lost_operation_reverses_nothing(scene, back_up):
    await scene.call("charge", "earlier")
    restore = back_up()
    await scene.call("charge", "1")
    restore()
    with pytest.raises(NothingToUndo):
        await scene.call("refund", "1")
    assert scene.shop.effects("charge", "1") and not scene.shop.effects("refund", "1")


async def test_a_lost_undo_or_reopening_brings_the_old_outcome_back(scene, back_up):
    receipt = await scene.call("charge", "refunded")
    await scene.attempt("charge", "reopened", "decline")
    declined = await scene.find("charge", "reopened")
    restore = back_up()
    await scene.call("refund", "refunded")
    async with scene.operator() as operator:
        await operator.reopen(declined.id, seen=declined.revision, **SIGNED)
    await scene.call("charge", "reopened")
    restore()
    assert await scene.call("charge", "refunded") == receipt
    with pytest.raises(Declined):
        await scene.call("charge", "reopened")


@pytest.mark.parametrize(
    "workflow, marked, applied",
    [(Plain, False, True), (Plain, True, True), (Plain, True, False), (Careful, True, True)],
)
async def test_a_retry_in_flight_asks_first_only_after_restored(
    scene, back_up, cli, client, task_queue, workflow, marked, applied
):
    shop, sent = scene.shop, asyncio.Event()

    async def hang():
        sent.set()
        await asyncio.Future()

    def worker():
        plugins = [OncePlugin(scene.url, sweep_every=None)]
        options = {"workflows": [workflow], "activities": [shop.charge], "max_cached_workflows": 0}
        return Worker(client, task_queue=task_queue, plugins=plugins, **options)

    await scene.call("charge", "earlier")
    restore = back_up()
    shop.faults = [hang]
    async with worker():
        handle = await client.start_workflow(
            workflow.run, args=["charge", {"order_id": "1"}], id=task_queue, task_queue=task_queue
        )
        await sent.wait()
    if not applied:
        shop.ledger.clear()
    restore()
    if marked:
        await cli("restored")
    async with worker(), scene.operator() as operator:
        if not applied:
            await eventually(lambda: shop.queries > 1)
            [review] = await operator.reviews()
            assert review.kind == "adoption" and not shop.effects("charge", "1")
            await operator.resolve(review.id, "not_applied", seen=review.revision, **SIGNED)
        await handle.result()
    assert len(shop.effects("charge", "1")) == (1 if marked else 2)
