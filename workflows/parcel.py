"""One parcel's life: paid for and sent, or called off with everything undone."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from workflows.confirmation import ConfirmationMail

with workflow.unsafe.imports_passed_through():
    from activities.mail import Receipt
    from activities.models import Confirmation, ParcelId
    from activities.notifications import CARRIER, PAYMENTS
    from activities.orders import CalledOff, Paid, ShippingDecision, decide_to_ship_or_cancel
    from activities.payments import AttemptId, Authorisation, Capture, Payments
    from activities.shipping import Dispatch, Label, Shipping
    from activities.stock import OUT_OF_STOCK, Reservation, release_stock, reserve_stock
    from temporal_once import Declined, Undone, Voided
    from temporal_once.workflow import Saga, Watch, execute, failed_with, watch
    from workflows.state import MAX_CARDS, Fulfilment, ParcelStatus
    from workflows.steps import STEP, cause_of, stop


class Parcel:
    def __init__(self, fulfilment: Fulfilment, status: ParcelStatus) -> None:
        self.fulfilment = fulfilment
        self.order = fulfilment.order
        self.terms = fulfilment.terms
        self.status = status
        self.id = ParcelId(order_id=self.order.id, parcel=status.number)
        self.key: dict[str, Any] = dict(self.id)
        self.price = self.order.price_of(status.goods)
        self.confirmation = ConfirmationMail(
            Receipt(**self.key, email=self.order.email, goods=status.goods, price=self.price),
            status,
        )
        self.carrier: Watch | None = None

    async def fulfil(self) -> None:
        """Send the parcel or call it off. Leave it on back-order while it may wait for stock."""
        if proposal := await self.prepare_unless_cancelled():
            await self.conclude(proposal)

    async def prepare(self) -> Paid | CalledOff | None:
        if not await self.reserve_stock():
            overdue = workflow.now() >= self.status.waits_until
            return CalledOff(stage="failed", reason="out of stock") if overdue else None
        authorisation_id = await self.authorise_payment()
        label_id = await self.buy_label()
        payment = await self.capture_payment(authorisation_id)
        if not await self.is_confirmed(payment):
            return CalledOff(stage="failed", reason="the payment failed")
        return Paid(payment_id=payment.id, label_id=label_id)

    async def conclude(self, proposal: Paid | CalledOff) -> None:
        # A run before a reset may have sent this parcel, or called it off. Its decision stands.
        decision = await workflow.execute_activity(
            decide_to_ship_or_cancel, ShippingDecision(**self.key, outcome=proposal), **STEP
        )
        if isinstance(decision.outcome, CalledOff):
            return await self.call_off(decision.outcome)
        self.status.stage, self.status.reason = "shipping", None
        self.status.payment_id = decision.outcome.payment_id
        try:
            await self.hand_over(decision.outcome)
        except ActivityError as error:
            if not failed_with(error, Declined, Voided, Undone):
                raise  # only those prove that the goods are still here
            return await self.call_off(CalledOff(stage="failed", reason=cause_of(error).message))
        return await self.confirmation.send()

    async def reserve_stock(self) -> bool:
        try:
            request = Reservation(**self.key, goods=self.status.goods)
            await workflow.execute_activity(reserve_stock, request, **STEP)
        except ActivityError as error:
            if cause_of(error).type != OUT_OF_STOCK:
                raise
            self.status.stage = "back_ordered"
            return False
        return True

    async def authorise_payment(self) -> str:
        """Try each of the order's cards. After the last one's decline, wait for another."""
        attempt = 1
        while True:
            self.status.stage = "paying"
            card = self.fulfilment.cards[attempt - 1]
            request = Authorisation(**self.key, attempt=attempt, card=card, price=self.price)
            try:
                return (await self.step(Payments.authorise_payment, request)).id
            except ActivityError as error:
                self.status.reason = cause_of(error).message
                if not (failed_with(error, Declined) and await self.another_card(attempt)):
                    raise
            attempt += 1

    async def another_card(self, tried: int) -> bool:
        if tried < MAX_CARDS:
            self.status.stage = "awaiting_card"
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: len(self.fulfilment.cards) > tried, timeout=self.terms.card_deadline
                )
        return len(self.fulfilment.cards) > tried

    async def buy_label(self) -> str | None:
        request = Label(**self.key, address=self.order.address)
        return (await self.step(Shipping.buy_label, request)).id

    async def capture_payment(self, authorisation_id: str) -> Confirmation:
        request = Capture(**self.key, authorisation_id=authorisation_id, price=self.price)
        return await self.step(Payments.capture_payment, request)

    async def is_confirmed(self, payment: Confirmation) -> bool:
        """Nothing goes out while the provider's own notifications dispute the payment."""
        news = await watch(PAYMENTS, payment.subject)
        if news.state != "succeeded":
            await news.poll()
        self.fulfilment.note_doubt(news.state not in ("succeeded", "failed"))
        settled = await news.wait("succeeded", "failed", poll_every=self.terms.poll_every)
        self.fulfilment.note_doubt(False)
        return settled.state == "succeeded"

    async def hand_over(self, paid: Paid) -> None:
        request = Dispatch(**self.key, label_id=paid.label_id, goods=self.status.goods)
        self.status.tracking = (await self.step(Shipping.dispatch_parcel, request)).subject
        self.status.stage = "shipped"
        self.status.waits_until = workflow.now() + self.terms.delivery_deadline

    async def track(self) -> None:
        if self.status.stage == "shipped" and self.status.tracking:
            self.carrier = await watch(CARRIER, self.status.tracking)
        if self.has_just_arrived:
            self.status.stage = "delivered"
            self.status.waits_until = workflow.now() + self.terms.return_window

    @property
    def has_just_arrived(self) -> bool:
        said = self.carrier and self.carrier.state
        return self.status.stage == "shipped" and said == "delivered"

    async def ask_the_carrier(self) -> None:
        if self.carrier and self.status.stage == "shipped":
            await self.carrier.poll()

    async def call_off(self, ending: CalledOff) -> None:
        self.status.stage, self.status.reason = "undoing", ending.reason
        try:
            async with Saga(**STEP, on_doubt=self.fulfilment.note_doubt) as saga:
                for undo, request in self.undos():
                    saga.add_undo(undo, request)
                await saga.compensate()
            self.status.stage, self.status.payment_id = ending.stage, None
        except ActivityError as error:
            self.status.stage, self.status.reason = "under_review", cause_of(error).message

    def undos(self) -> list[tuple[Callable[..., Any], object]]:
        """An undo for every step, taken or not, in the order of the steps.

        A run before a reset may have got further than this one. Undoing a step that never ran
        only closes it, so that it never will.
        """
        attempts = [AttemptId(**self.key, attempt=n + 1) for n in range(MAX_CARDS)]
        return [
            (release_stock, self.id),
            *[(Payments.void_authorisation, attempt) for attempt in attempts],
            (Shipping.cancel_label, self.id),
            (Payments.refund_payment, self.id),
        ]

    async def prepare_unless_cancelled(self) -> Paid | CalledOff | None:
        status = self.fulfilment.status
        if not status.cancellation:
            preparing = asyncio.create_task(self.prepare_or_fail())
            await workflow.wait_condition(lambda: preparing.done() or bool(status.cancellation))
            # A step in flight may still take effect. Its undo finds out, and waits if it must.
            await stop(preparing)
            status.verifying = False
            if not status.cancellation:
                return preparing.result()
        return CalledOff(stage="cancelled", reason=status.cancellation or "")

    async def prepare_or_fail(self) -> Paid | CalledOff | None:
        try:
            return await self.prepare()
        except ActivityError as error:
            closed = failed_with(error, Undone) or failed_with(error, Voided)
            reason = "an earlier run called it off" if closed else cause_of(error).message
            return CalledOff(stage="failed", reason=reason)

    async def step(self, activity: Callable[..., Any], request: object) -> Confirmation:
        """Run a provider's operation until its outcome is known."""
        done: Confirmation = await execute(
            activity, request, on_doubt=self.fulfilment.note_doubt, **STEP
        )
        return done
