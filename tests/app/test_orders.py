"""An order's life, on a real server, judged by the providers' ledger."""

import asyncio
import contextlib
from datetime import timedelta
from decimal import Decimal

import pytest
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from activities.returns import Return
from storefront.client import Refused
from temporal_once.operator import DecisionRefused, Operator
from tests.app.rig import HOUR, SHIPPED_ONCE, an_order, short_terms, together
from tests.support.waiting import eventually
from workflows.order import FulfilOrder
from workflows.state import ORDER_STAGE, Fulfilment


async def test_the_same_order_three_times_is_one_payment_and_one_email(open_shop, database_url):
    rig = await open_shop(database=database_url, workers=2)
    respelt = an_order("A", lines=[{"sku": "teapot", "quantity": "2", "price": "19.990"}])
    assert [await rig.submit("A"), await rig.submit(respelt)] == [True, False]
    assert (await rig.ended("A")).stage == "delivered"
    assert not await rig.submit("A")
    with pytest.raises(Refused, match="other content"):
        await rig.submit(an_order("A", {"teapot": 3}))
    await rig.submit("B")
    await rig.ended("B")

    assert await rig.effects("A") == await rig.effects("B") == SHIPPED_ONCE
    accounts = await rig.assert_books_balance()
    assert accounts["A"].net_charge == Decimal("39.98")


async def test_an_id_outlives_temporals_memory_of_it(rig):
    async def resubmit_unknown_to_temporal(again):
        await rig.submit(again.id)
        await rig.ended(again.id)
        return await rig.shop.client.execute_workflow(
            FulfilOrder.run,
            Fulfilment(order=again, terms=short_terms()),
            id=f"{rig.shop.handle(again.id).id}-after-retention",
            task_queue=rig.shop.settings.task_queue,
        )

    same, other = await asyncio.gather(
        resubmit_unknown_to_temporal(an_order("same")),
        resubmit_unknown_to_temporal(an_order("other", {"cup": 1})),
    )
    assert (same.stage, other.stage) == ("delivered", "refused")
    assert await rig.effects("same") == await rig.effects("other") == SHIPPED_ONCE
    await rig.assert_books_balance()


async def test_a_timeout_is_verified_with_the_provider_not_reported_as_failed(rig):
    await rig.keep_in_doubt("A", "capture")
    await rig.sandbox.fault("pending", "authorisation", "P", delay=HOUR)
    await together(rig.submit("A"), rig.submit("P"))
    await together(rig.seen("A", "capture"), rig.seen("P", "authorisation"))
    await together(rig.at("A", "verifying"), rig.at("P", "verifying"))
    await rig.sandbox.clear_faults("A")
    await rig.sandbox.move("P/authorisation/parcel-1-card-1", "succeeded")
    await together(rig.ended("A"), rig.ended("P"))

    assert "capture_payment.status" in await rig.activities("A")
    assert await rig.effects("A") == await rig.effects("P") == SHIPPED_ONCE
    await rig.assert_books_balance()


async def test_after_a_decline_another_card_pays_without_an_operator(rig):
    async def gives_another_card():
        await rig.submit(an_order("fixed", card="tok_declined"))
        await rig.at("fixed", "awaiting_card")
        await rig.shop.add_card("fixed", "tok_visa")
        assert (await rig.ended("fixed")).stage == "delivered"
        await rig.reset("fixed")
        assert (await rig.ended("fixed")).stage == "delivered"
        assert await rig.effects("fixed") == SHIPPED_ONCE

    async def misses_the_deadline():
        await rig.submit(an_order("late", card="tok_declined"), card_deadline=1)
        [parcel] = (await rig.ended("late")).parcels
        assert (parcel.stage, parcel.reason) == ("failed", "the authorisation was declined")
        with pytest.raises(Refused, match="closed"):
            await rig.shop.add_card("late", "tok_visa")

    async def runs_out_of_cards():
        await rig.submit(an_order("broke", card="tok_declined"))
        for _ in range(2):
            await rig.shop.add_card("broke", "tok_declined")
        assert (await rig.ended("broke")).stage == "failed"
        assert len(await rig.sandbox.ledger("broke", "authorisation")) == 3

    await together(gives_another_card(), misses_the_deadline(), runs_out_of_cards())
    await rig.assert_books_balance()
    assert (await rig.shop.stock())["teapot"] == 998


async def test_a_refused_step_undoes_the_ones_before_it(rig):
    async def refused_at(kind, undone):
        await rig.sandbox.fault("decline", kind, kind)
        await rig.submit(kind)
        assert (await rig.ended(kind)).stage == "failed"
        assert undone <= (await rig.effects(kind)).keys()

    async def refund_is_refused_too():
        await rig.sandbox.fault("decline", "dispatch", "stuck")
        await rig.sandbox.fault("decline", "refund", "stuck")
        await rig.submit("stuck")
        assert (await rig.ended("stuck")).stage == "under_review"

    await together(
        refused_at("label", {"void"}),
        refused_at("capture", {"void", "label_cancellation"}),
        refused_at("dispatch", {"refund", "label_cancellation"}),
        refund_is_refused_too(),
    )
    accounts = await rig.assert_books_balance(reviews={"stuck"})
    assert accounts["stuck"].reviews
    assert (await rig.shop.stock())["teapot"] == 1000


async def test_the_last_item_is_sold_once(open_shop, database_url):
    rig = await open_shop(database=database_url, workers=2)
    await rig.shop.restock({"vase": 1})
    buyers = [f"B{number}" for number in range(6)]
    await together(*(rig.submit(an_order(b, {"vase": 1}), back_order_deadline=0) for b in buyers))

    stages = sorted([(await rig.ended(buyer)).stage for buyer in buyers])
    assert stages == ["delivered"] + ["failed"] * 5
    assert len(await rig.sandbox.ledger(kind="capture")) == 1
    assert (await rig.shop.stock())["vase"] == 0
    await rig.assert_books_balance()


async def test_back_orders_ship_separately_across_continue_as_new(rig):
    await rig.submit(an_order("A", {"teapot": 1, "vase": 1, "lamp": 1}), max_history=60)
    first = rig.shop.client.get_workflow_handle(
        rig.shop.handle("A").id, run_id=(await rig.shop.handle("A").describe()).run_id
    )

    async def continued():
        return (await first.describe()).status == WorkflowExecutionStatus.CONTINUED_AS_NEW

    await eventually(continued, every=0.5)
    assert not await rig.submit(rig.orders["A"])
    await rig.shop.restock({"vase": 1})
    await rig.until("A", lambda status: status.parcels[2].sent)
    await rig.shop.cancel("A")

    parcels = [(parcel.goods, parcel.stage) for parcel in (await rig.ended("A")).parcels]
    assert parcels == [
        ({"teapot": 1}, "delivered"),
        ({"lamp": 1}, "cancelled"),
        ({"vase": 1}, "delivered"),
    ]
    assert await rig.effects("A") == dict.fromkeys(SHIPPED_ONCE, 2)
    assert (await rig.assert_books_balance())["A"].net_charge == Decimal("26.99")


async def test_a_thirty_day_order_meets_each_deadline(rig):
    day = timedelta(seconds=0.3)
    await rig.sandbox.behave(delivery_takes=(3 * day).total_seconds())
    await rig.sandbox.fault("pending", "authorisation", "A", delay=(2 * day).total_seconds())
    terms = {"back_order_deadline": 14 * day, "return_window": 30 * day, "poll_every": day}
    await rig.submit(an_order("A", {"teapot": 1, "vase": 1}), max_history=30, **terms)

    teapot, vase = (await rig.ended("A")).parcels
    assert (teapot.stage, vase.stage, vase.reason) == ("delivered", "failed", "out of stock")
    accepted_at = vase.waits_until - 14 * day
    last_run = await rig.shop.handle("A").describe()
    assert last_run.close_time >= teapot.waits_until >= accepted_at + 35 * day
    with pytest.raises(Refused, match="closed"):
        await rig.shop.return_goods("A", Return(id="R1", sku="teapot", quantity=1))
    assert (await rig.assert_books_balance())["A"].net_charge == Decimal("19.99")


async def test_a_shipped_order_takes_returns_up_to_what_was_paid(open_shop, database_url):
    rig = await open_shop(database=database_url, workers=2)
    await rig.sandbox.fault("error_after", "refund", "A")
    await rig.submit(an_order("A", {"cup": 3, "teapot": 1}), return_window=HOUR)
    await rig.at("A", "delivered")
    with pytest.raises(Refused, match="Return the goods instead"):
        await rig.shop.cancel("A")
    with pytest.raises(Refused, match="No vase"):
        await rig.shop.return_goods("A", Return(id="R0", sku="vase", quantity=1))
    for _ in range(2):
        await rig.shop.return_goods("A", Return(id="R1", sku="cup", quantity=1))

    refusals = []

    async def send_back(return_id):
        try:
            await rig.shop.return_goods("A", Return(id=return_id, sku="cup", quantity=2))
        except Refused as refusal:
            refusals.append(str(refusal))

    await together(*map(send_back, ["R2", "R3", "R4"]))
    assert refusals == ["The return is refused: only 0 of cup can still be returned"] * 2
    await rig.until("A", lambda status: all(refund.paid for refund in status.refunds.values()))

    # A reset run has forgotten the returns; the database has not.
    await rig.reset("A")
    await rig.at("A", "delivered")
    await send_back("R5")
    assert len(refusals) == 3
    assert (await rig.assert_books_balance())["A"].net_charge == Decimal("19.99")


async def test_what_a_provider_cannot_settle_goes_to_a_review(rig):
    await rig.sandbox.fault("reply_lost", "email", "mail")
    await rig.sandbox.fault("error_before", "email", "busy")
    await rig.sandbox.fault("decline", "refund", "owed")
    await together(rig.submit("mail"), rig.submit("busy"), rig.submit("owed", return_window=HOUR))
    await rig.at("owed", "delivered")
    await rig.shop.return_goods("owed", Return(id="R1", sku="teapot", quantity=1))

    assert (await rig.ended("mail")).parcels[0].confirmation == "under_review"
    assert (await rig.ended("busy")).parcels[0].confirmation == "sent"
    assert await rig.effects("mail") == await rig.effects("busy") == SHIPPED_ONCE
    assert await rig.reviews("mail") == ["send_confirmation"]
    assert await rig.reviews("owed") == ["refund_return"]


async def test_a_reviewer_can_have_an_email_sent_again(rig):
    await rig.sandbox.fault("reply_lost", "email", "A")
    await rig.submit("A", return_window=HOUR)
    await rig.reviews("A")
    async with Operator(rig.shop.settings.database) as operator:

        async def resolved():
            [review] = await operator.reviews()
            with contextlib.suppress(DecisionRefused):  # until the last sender is surely gone
                return await operator.resolve(
                    review.id, "not_applied", seen=review.revision, by="ada", reason="It bounced"
                )

        await eventually(resolved, every=0.5)
    await rig.until("A", lambda status: status.parcels[0].confirmation == "sent")
    assert (await rig.effects("A"))["email"] == 2


async def test_orders_can_be_found_by_stage_on_request(rig):
    with pytest.raises(RPCError, match=ORDER_STAGE.name):
        await rig.submit("A", searchable=True)
    keyword = {ORDER_STAGE.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
    await rig.shop.client.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace="default", search_attributes=keyword)
    )
    await rig.submit("A", searchable=True)
    await rig.submit(an_order("B", card="tok_declined"), searchable=True)

    async def listed_by_stage():
        found = {
            stage: [run.id async for run in rig.shop.client.list_workflows(f"OrderStage='{stage}'")]
            for stage in ("delivered", "awaiting_card")
        }
        a, b = (rig.shop.handle(order_id).id for order_id in "AB")
        return found == {"delivered": [a], "awaiting_card": [b]}

    await eventually(listed_by_stage, every=0.5)
