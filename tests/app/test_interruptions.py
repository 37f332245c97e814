"""Whatever happens to an order, and whenever, money, stock and labels agree in the end."""

import asyncio
import contextlib
import signal

import pytest
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from activities.returns import Return
from storefront.client import Refused
from temporal_once.operator import Operator
from tests.app.rig import HOUR, SHIPPED_ONCE, an_order, replay, together
from tests.support.waiting import eventually

BEFORE_SHIPPING = ["stock", "card", "authorisation", "label", "capture"]
AFTER_SHIPPING = ["dispatch", "email", "delivery", "return"]
UNDOING = ["refund", "label_cancellation", "void"]


async def bring_to(rig, step):
    """Submit an order named after a step, and hold it there."""
    if step == "stock":
        await rig.submit(an_order(step, {"vase": 1}))
        await rig.at(step, "back_ordered")
    elif step == "card":
        await rig.submit(an_order(step, card="tok_declined"))
        await rig.at(step, "awaiting_card")
    elif step == "delivery":
        await rig.submit(step)
        await rig.until(step, lambda status: status.parcels and status.parcels[0].confirmation)
    elif step == "return":
        await rig.keep_in_doubt(step, "refund")
        await rig.submit(step)
        await rig.at(step, "shipped")
        await rig.shop.return_goods(step, Return(id="R1", sku="teapot", quantity=1))
        await rig.seen(step, "refund")
    else:
        if step in UNDOING:
            await rig.sandbox.fault("decline", "dispatch", step)
        await rig.keep_in_doubt(step, step, "slow_reply" if step == "email" else "reply_lost")
        await rig.submit(step)
        await rig.seen(step, step)


async def let_go(rig, step):
    await rig.sandbox.clear_faults(step)
    if step == "stock":
        await rig.shop.restock({"vase": 1})
    if step == "card":
        with contextlib.suppress(Refused):
            await rig.shop.add_card(step, "tok_visa")


async def deliver(rig, step):
    await rig.seen(step, "dispatch")
    await rig.sandbox.move(f"{step}/dispatch/parcel-1", "delivered")


async def cancel(rig, step):
    if step in AFTER_SHIPPING:
        with pytest.raises(Refused, match="has shipped"):
            await rig.shop.cancel(step)
    else:
        await rig.shop.cancel(step)


async def cancel_through_temporal(rig, step):
    await rig.shop.handle(step).cancel()
    await rig.until(step, lambda status: status.cancellation)


async def terminate(rig, step):
    await rig.shop.handle(step).terminate()


async def reset(rig, step):
    await rig.reset(step)


async def lose_reply(rig, step):
    """`bring_to` has lost it already."""


@pytest.mark.parametrize(
    ("interrupt", "database", "calls_off"),
    [
        (cancel, "sqlite_url", True),
        (cancel_through_temporal, "postgres_url", True),
        (terminate, "postgres_url", True),
        (reset, "sqlite_url", False),
        (lose_reply, "postgres_url", False),
    ],
)
async def test_an_interruption_at_every_step(open_shop, request, interrupt, database, calls_off):
    sweep_every = 2 if interrupt in (terminate, reset) else 60
    rig = await open_shop(database=request.getfixturevalue(database), sweep_every=sweep_every)
    await rig.sandbox.behave(delivery_takes=None)

    async def interrupted_at(step):
        await bring_to(rig, step)
        await interrupt(rig, step)
        await let_go(rig, step)
        if step in UNDOING:
            expected = {"failed"}
        elif step in BEFORE_SHIPPING and calls_off:
            expected = {"cancelled"}
        else:
            await deliver(rig, step)
            expected = {"shipped", "delivered"}
        assert (await rig.ended(step)).stage in expected, step

    await together(*map(interrupted_at, BEFORE_SHIPPING + AFTER_SHIPPING + UNDOING))
    if interrupt is terminate:
        await asyncio.sleep(6 * sweep_every)  # A review of abandoned effects would open meanwhile.
        await rig.until_quiet()
    accounts = await rig.assert_books_balance()
    assert len(accounts["return"].of("refund")) == 1
    assert len(accounts["capture"].of("refund")) == calls_off
    for step in rig.orders:
        await replay(await rig.shop.handle(step).fetch_history())
    if interrupt is cancel_through_temporal:
        run = await rig.shop.handle("capture").describe()
        assert run.status == WorkflowExecutionStatus.CANCELED


async def test_a_reset_run_that_is_cancelled_honours_what_the_earlier_run_did(rig):
    async def reset_then_cancel(order_id, point):
        await rig.reset(order_id, point)
        with contextlib.suppress(RPCError):  # from a late point, it may have ended already
            await rig.shop.handle(order_id).cancel()

    async def shipped(point):
        order_id = f"shipped-{point}"
        await rig.submit(order_id)
        await rig.ended(order_id)
        await reset_then_cancel(order_id, point)
        assert (await rig.ended(order_id)).stage == "delivered"
        assert await rig.effects(order_id) == SHIPPED_ONCE

    async def charged(point):
        order_id = f"charged-{point}"
        await rig.keep_in_doubt(order_id, "capture")
        await rig.submit(order_id)
        await rig.seen(order_id, "capture")
        await reset_then_cancel(order_id, point)
        await rig.until(order_id, lambda status: status.stage != "paying" and status.cancellation)
        await rig.sandbox.clear_faults(order_id)
        assert (await rig.ended(order_id)).stage == "cancelled"
        # Nor does one more reset ship the goods against the refunded payment.
        await rig.reset(order_id, point)
        assert (await rig.ended(order_id)).stage == "cancelled"
        effects = await rig.effects(order_id)
        assert (effects["capture"], effects["refund"], effects["dispatch"]) == (1, 1, 0)

    await together(*map(shipped, range(8)), *map(charged, range(4)))
    await rig.assert_books_balance()


async def test_a_cancellation_that_overtakes_the_charge_refunds_it_once(rig):
    await rig.keep_in_doubt("A", "capture", "lands_late")
    await rig.submit("A")

    async def charge_in_transit():
        return "lands_late" not in await rig.sandbox.unspent_faults("A")

    await eventually(charge_in_transit)
    await rig.shop.cancel("A")
    await rig.sandbox.clear_faults("A")

    assert (await rig.ended("A")).stage == "cancelled"
    money = [e.kind for e in await rig.sandbox.ledger("A") if e.kind in ("capture", "refund")]
    assert money == ["capture", "refund"]
    await rig.assert_books_balance()


async def test_a_cancellation_is_not_lost_when_it_arrives_together_with_a_card(rig):
    await rig.submit(an_order("A", card="tok_declined"))
    await rig.at("A", "awaiting_card")
    await rig.sandbox.fault("pending", "authorisation", "A", delay=HOUR)
    await rig.deployment.workers[0].stop()

    # With no worker, both updates wait for the same workflow task.
    updates = [asyncio.create_task(rig.shop.add_card("A", "tok_visa"))]
    await rig.shop.handle("A").describe()
    updates.append(asyncio.create_task(rig.shop.cancel("A")))
    await rig.deployment.start_worker()
    await rig.until("A", lambda status: not status.parcels[0].cancellable)
    await asyncio.gather(*updates, return_exceptions=True)


async def test_a_killed_workers_charge_is_adopted_and_a_stopped_worker_finishes(rig):
    await rig.sandbox.fault("reply_lost", "capture", "killed")
    await rig.submit("killed")
    await rig.seen("killed", "capture")
    await rig.deployment.workers[0].kill()

    worker = await rig.deployment.start_worker()
    await rig.sandbox.fault("slow_reply", "email", "stopped", delay=2)
    await rig.submit("stopped")
    await rig.seen("stopped", "email")
    worker.signal(signal.SIGINT)
    assert await worker.stop() == 0

    await rig.deployment.start_worker()
    await together(rig.ended("killed"), rig.ended("stopped"))
    assert await rig.effects("killed") == await rig.effects("stopped") == SHIPPED_ONCE
    await rig.assert_books_balance()


async def test_a_late_second_charge_whose_version_is_lower_holds_the_order_for_a_person(open_shop):
    rig = await open_shop(webhooks=True)
    await rig.sandbox.fault("lands_late", "capture", "A", delay=HOUR)
    await rig.sandbox.fault("pending", "capture", "A", delay=HOUR)
    await rig.submit("A")
    [resent] = await rig.seen("A", "capture")
    await rig.deployment.workers[0].stop()

    # The resend reaches version 2. Then the first request lands, and starts again from version 1.
    await rig.sandbox.move(resent.subject, "succeeded")
    await rig.sandbox.land()
    assert await rig.reviews("A") == [resent.subject]
    await rig.deployment.start_worker()

    async def has_been_asked_about():
        async with Operator(rig.shop.settings.database) as operator:
            log = (await operator.subject("payments", resent.subject)).log
        return any(getattr(entry, "outcome", None) == "older" for entry in log)

    await eventually(has_been_asked_about, every=0.5)
    assert resent.subject in await rig.reviews("A")
    assert (await rig.effects("A"))["dispatch"] == 0
