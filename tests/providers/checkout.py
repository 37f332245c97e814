"""Workflows that use the Stripe activities as docs/stripe.md does."""

from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_once.providers.stripe import Authorisation, Capture, Payment, StripeActivities
from temporal_once.workflow import Saga, watch


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, hold: Authorisation, can_ship: bool) -> Payment:
        async with Saga(start_to_close_timeout=timedelta(minutes=2)) as saga:
            held = await saga.step(StripeActivities.authorise, hold, undo=StripeActivities.cancel)
            capture = Capture(payment_intent=held.id)
            paid = await saga.step(StripeActivities.capture, capture, undo=StripeActivities.refund)
            if not can_ship:
                raise ApplicationError("out of stock")
        await (await watch("stripe", paid.id)).wait("succeeded")
        return paid
