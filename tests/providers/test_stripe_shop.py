"""The order app with SHOP_PAYMENTS=stripe, in real worker processes."""

import pytest

from activities.money import Money
from activities.returns import Return
from activities.stripe_payments import stripe_amount
from storefront.stack import deploy
from temporal_once import Declined
from tests.app.rig import Rig, an_order
from tests.providers.proxy import answer, lose_reply
from tests.providers.rig import API_KEY, BAD_CARD, GOOD_CARD


@pytest.fixture
async def shop(temporal_address, task_queue, tmp_path, proxy):
    stripe = {"stripe_key": API_KEY, "stripe_webhook_secrets": "whsec_test"}
    async with deploy(
        temporal_address,
        tmp_path,
        task_queue=task_queue,
        payments="stripe",
        localstripe_url=proxy.url,
        **stripe,
    ) as deployment:
        await deployment.sandbox.behave(delivery_takes=0)
        await deployment.shop.restock({"teapot": 100})
        yield Rig(deployment)


async def test_an_order_is_paid_by_its_second_card_and_partly_returned(shop, proxy, books):
    await shop.submit(an_order("order-1", card=BAD_CARD), return_window=3600)
    await shop.at("order-1", "awaiting_card")
    for step in ("confirm", "capture", "refund"):
        proxy.once(step, lose_reply)

    await shop.shop.add_card("order-1", GOOD_CARD)
    await shop.at("order-1", "delivered")
    await shop.shop.return_goods("order-1", Return(id="first", sku="teapot", quantity=1))
    await shop.until("order-1", lambda status: status.refunds["first"].paid)

    assert not proxy.unspent
    assert await books.summary() == (["succeeded"], [1999])
    assert await shop.effects("order-1") == {"label": 1, "dispatch": 1, "email": 1}

    proxy.once("refund", answer(400, type="invalid_request_error", code="charge_disputed"))
    await shop.shop.return_goods("order-1", Return(id="second", sku="teapot", quantity=1))

    assert await shop.reviews("order-1") == ["refund_return"]


async def test_one_card_pays_for_two_parcels(shop, books):
    lines = [{"sku": sku, "quantity": 1, "price": "5.00"} for sku in ("teapot", "kettle")]
    await shop.submit(an_order("order-1", card=await books.card("4242424242424242"), lines=lines))
    await shop.until("order-1", lambda status: any(parcel.sent for parcel in status.parcels))
    await shop.shop.restock({"kettle": 1})

    assert (await shop.ended("order-1")).stage == "delivered"
    # localstripe would take a second payment without a customer. Stripe would not.
    first, second = await books.all("payment_intents")
    assert first["customer"] == second["customer"] is not None
    assert await books.summary() == (["succeeded"] * 2, [])


async def test_an_order_that_cannot_be_sent_is_released_or_refunded(shop, books):
    for order, refused in (("order-1", "label"), ("order-2", "dispatch")):
        await shop.sandbox.fault("decline", refused, order)
        await shop.submit(an_order(order, card=GOOD_CARD))
        assert (await shop.ended(order)).stage == "failed"

    assert await books.summary() == (["canceled", "succeeded"], [3998])


@pytest.mark.parametrize(
    ("currency", "amount", "expected"),
    [("EUR", "19.99", 1999), ("JPY", "500", 500), ("ISK", "5", 500), ("MGA", "5.00", 5)],
)
def test_amounts_are_in_stripes_units(currency, amount, expected):
    assert stripe_amount(Money(currency=currency, amount=amount)) == expected


@pytest.mark.parametrize(("currency", "amount"), [("MGA", "5.20"), ("UGX", "500")])
def test_an_amount_is_never_rounded_or_guessed(currency, amount):
    with pytest.raises(Declined, match=currency):
        stripe_amount(Money(currency=currency, amount=amount))
