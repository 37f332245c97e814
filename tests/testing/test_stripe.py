"""The fault kit on the Stripe activities, at localstripe, which ignores idempotency keys."""

import pytest

from temporal_once.providers.stripe import Capture
from temporal_once.testing import OnceEnvironment, assert_once
from tests.providers import conftest as localstripe
from tests.providers.rig import an_authorisation

books, proxy, rig = localstripe.books, localstripe.proxy, localstripe.rig
localstripe_url, stripe_client = localstripe.localstripe_url, localstripe.stripe_client
stay_on_loopback = localstripe.stay_on_loopback

pytestmark = pytest.mark.usefixtures("no_pause_before_the_last_trial")


def authorisation(order_id):
    return an_authorisation(reference=order_id, metadata={"order": order_id})


async def test_an_authorisation_survives_a_kill_at_its_checkpoint(rig, books):
    async def holds(order_id):
        intents = await books.all("payment_intents")
        ours = [each for each in intents if each["metadata"].get("order") == order_id]
        return sum(each["status"] == "requires_capture" for each in ours)

    report = await assert_once(rig.stripe.authorise, request=authorisation, count_effects=holds)

    assert any("checkpoint" in trial.fault for trial in report.trials)


async def test_a_refund(rig, books):
    earlier = OnceEnvironment()

    async def capture(order_id):
        hold = await earlier.run(rig.stripe.authorise, authorisation(order_id))
        return Capture(payment_intent=hold.id)

    async def refunds(order_id):
        intent = (await capture(order_id)).payment_intent
        return sum(each["payment_intent"] == intent for each in await books.all("refunds"))

    await assert_once(
        rig.stripe.refund, request=capture, original_request=capture, count_effects=refunds
    )
