from datetime import timedelta

import pytest

from temporal_once import Declined, OutcomeUnknown, Undone
from temporal_once.providers.stripe import PartialRefund, StripeActivities, StripeGateway
from tests.providers.proxy import answer, lose_reply, lose_request, rewrite, script


async def refund_in_doubt(rig, proxy, loss, reference="return-1"):
    intent = (await rig.captured()).payment_intent
    request = PartialRefund(payment_intent=intent, reference=reference, amount=500)
    proxy.once("refund", loss)
    with pytest.raises(OutcomeUnknown):
        await rig.attempt(rig.stripe.refund_part, request)
    return request


async def test_a_lost_refund_is_sent_again_under_its_key_while_that_lasts(rig, proxy, books):
    request = await refund_in_doubt(rig, proxy, lose_request)
    rig.let_pass(timedelta(hours=21))

    await rig.attempt(rig.stripe.refund_part, request)

    first, second = proxy.of("refund")
    assert (first.key, first.form) == (second.key, second.form)
    assert await books.summary() == (["succeeded"], [500])


async def test_a_refund_that_outlives_its_key_is_left_to_a_person(rig, proxy, books):
    request = await refund_in_doubt(rig, proxy, lose_request)
    rig.let_pass(timedelta(hours=22))

    await rig.stays_unknown(rig.stripe.refund_part, request, until=rig.reviews)

    assert await rig.reviews() == ["no_proof"]
    [only] = proxy.of("refund")

    await only.send()
    assert (await rig.attempt(rig.stripe.refund_part, request)).amount == 500
    assert await books.summary() == (["succeeded"], [500])
    assert await rig.reviews() == []


async def test_a_refund_is_found_after_weeks_among_pages_of_others(rig, proxy, books):
    intent = (await rig.captured()).payment_intent
    for _ in range(105):
        await books.post("refunds", payment_intent=intent, amount=1)
    request = await refund_in_doubt(rig, proxy, lose_reply)
    for _ in range(105):
        await books.post("refunds", payment_intent=intent, amount=1)
    rig.let_pass(timedelta(days=30))

    assert (await rig.attempt(rig.stripe.refund_part, request)).amount == 500

    assert len(proxy.of("refund")) == 1


async def test_an_equal_refund_for_another_return_is_not_taken_for_this_one(rig, proxy, books):
    first = await refund_in_doubt(rig, proxy, lose_reply)
    second = await refund_in_doubt(rig, proxy, lose_request, "return-2")

    refunds = {await rig.attempt(rig.stripe.refund_part, each) for each in (first, second)}

    assert len(refunds) == 2
    assert await books.summary() == (["succeeded"], [500, 500])


async def test_two_refunds_for_one_operation_open_a_review(rig, proxy):
    request = await refund_in_doubt(rig, proxy, lose_reply)
    await proxy.of("refund")[0].send()

    await rig.stays_unknown(rig.stripe.refund_part, request, until=rig.reviews)

    assert await rig.reviews() == ["ambiguous"]


@pytest.mark.parametrize(("ending", "reviews"), [("succeeded", []), ("failed", ["ambiguous"])])
async def test_a_pending_refund_is_awaited_and_never_repeated(rig, proxy, ending, reviews):
    request = await refund_in_doubt(rig, proxy, rewrite(status="pending"))
    proxy.always("list", rewrite(status="pending"))
    await rig.stays_unknown(
        rig.stripe.refund_part,
        request,
        until=lambda: rig.has_heard("stripe.refund_part", "found_pending"),
    )
    proxy.always("list", rewrite(status=ending))

    if reviews:
        await rig.stays_unknown(rig.stripe.refund_part, request, until=rig.reviews)
    else:
        await rig.attempt(rig.stripe.refund_part, request)

    assert await rig.reviews() == reviews
    assert len(proxy.of("refund")) == 1


async def test_a_refused_full_refund_opens_a_review(rig, proxy):
    capture = await rig.captured()
    proxy.once("refund", answer(400, type="invalid_request_error", code="charge_disputed"))

    with pytest.raises(Declined) as refusal:
        await rig.attempt(rig.stripe.refund, capture)

    assert list(refusal.value.details) == ["charge_disputed"]
    assert await rig.reviews() == ["undo_failed"]


async def test_a_refunded_capture_no_longer_replays(rig):
    capture = await rig.captured()
    await rig.attempt(rig.stripe.refund, capture)

    with pytest.raises(Undone):
        await rig.attempt(rig.stripe.capture, capture)


DESTINATION = {"transfer_data": {"destination": "acct_1"}, "application_fee_amount": 100}


@pytest.mark.parametrize(
    ("intent", "options", "sent"),
    [
        (DESTINATION, {}, {"reverse_transfer": "true", "refund_application_fee": "true"}),
        (DESTINATION, {"reverse_transfer": False}, {"reverse_transfer": "false"}),
        ({}, {"reverse_transfer": True}, {}),
    ],
)
async def test_a_destination_charge_takes_its_refund_from_the_seller(
    rig, proxy, stripe_client, intent, options, sent
):
    capture = await rig.captured()
    part = PartialRefund(payment_intent=capture.payment_intent, reference="1", amount=500)
    shop = StripeActivities(StripeGateway(stripe_client, refund=options))
    proxy.always("read", rewrite(**intent))
    made = {"object": "refund", "id": "re_1", "amount": 1, "currency": "eur", "status": "succeeded"}
    proxy.always("refund", script(made))

    await rig.attempt(shop.refund_part, part)
    await rig.attempt(shop.refund, capture)

    forms = [exchange.form for exchange in proxy.of("refund")]
    assert [{k: v for k, v in form.items() if k.startswith("re")} for form in forms] == [sent] * 2
