"""An order, from acceptance to the end of its return window."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from workflows.sale import Sale

with workflow.unsafe.imports_passed_through():
    from activities.models import Card, Model
    from activities.returns import Return, ReturnClaim, Returns
    from workflows.state import MAX_CARDS, ORDER_STAGE, Fulfilment, OrderStatus, RefundStatus
    from workflows.steps import STEP, cause_of, hold_off_cancellation

ALREADY_SHIPPED = "The order has shipped and cannot be cancelled. Return the goods instead."


class NewCard(Model):
    card: Card


@workflow.defn
class FulfilOrder(Sale):
    @workflow.init
    def __init__(self, fulfilment: Fulfilment) -> None:
        super().__init__(fulfilment)

    @workflow.run
    async def run(self, fulfilment: Fulfilment) -> OrderStatus:
        if self.terms.searchable:
            self._publishing = asyncio.create_task(self.publish_stage())
        await hold_off_cancellation(self.fulfil(), on_cancel=self.cancelled_through_temporal)
        if workflow.cancellation_reason() is not None and self.status.stage == "cancelled":
            raise asyncio.CancelledError
        return self.status

    async def fulfil(self) -> None:
        await self.accept()
        while self.is_open():
            for parcel in self.parcels:
                if parcel.status.cancellable:
                    await parcel.fulfil()
                await parcel.track()
                parcel.confirmation.follow_review()
            await self.refund_returns()
            await self.wait_for_news()
            await self.continue_as_new_if_long()
        self.status.closed = True
        await workflow.wait_condition(workflow.all_handlers_finished)
        await self.refund_forgotten_returns()

    @workflow.update
    async def cancel(self) -> OrderStatus:
        """Call off every parcel that has not passed its point of no return."""
        waiting = [parcel for parcel in self.status.parcels if parcel.cancellable]
        self.status.cancellation = self.status.cancellation or "cancelled by the customer"
        await workflow.wait_condition(self.all_decided)
        decided = waiting or self.status.parcels
        if decided and all(parcel.going_out for parcel in decided):
            raise ApplicationError(ALREADY_SHIPPED, type="AlreadyShipped")
        return self.status

    @cancel.validator
    def can_cancel(self) -> None:
        if self.status.parcels and all(parcel.going_out for parcel in self.status.parcels):
            raise ApplicationError(ALREADY_SHIPPED, type="AlreadyShipped")

    @workflow.update
    def add_card(self, new: NewCard) -> None:
        self.fulfilment.other_cards.append(new.card)

    @add_card.validator
    def can_add_card(self, new: NewCard) -> None:
        if self.all_decided():
            raise ApplicationError("The order has nothing left to pay for.")
        if len(self.fulfilment.cards) >= MAX_CARDS:
            raise ApplicationError(f"An order takes at most {MAX_CARDS} cards.")

    @workflow.update
    async def return_goods(self, goods: Return) -> RefundStatus:
        shipped = next(line.quantity for line in self.order.lines if line.sku == goods.sku)
        claim = ReturnClaim(**dict(goods), order_id=self.order.id, shipped=shipped)
        try:
            await workflow.execute_activity_method(Returns.accept_return, claim, **STEP)
        except ActivityError as error:
            raise ApplicationError(f"The return is refused: {cause_of(error).message}") from error
        return self.owe_refund(goods)

    @return_goods.validator
    def can_return(self, goods: Return) -> None:
        parcel = self.parcel_with(goods.sku)
        if self.order.attendees:
            raise ApplicationError("Tickets cannot be returned.")
        if not (parcel and parcel.sent):
            raise ApplicationError(f"No {goods.sku} has been shipped on this order.")
        if self.status.closed or workflow.now() >= parcel.waits_until:
            raise ApplicationError(f"The return window for {goods.sku} has closed.")

    def cancelled_through_temporal(self) -> None:
        self.status.cancellation = self.status.cancellation or "cancelled through Temporal"

    def all_decided(self) -> bool:
        parcels = self.status.parcels
        return bool(parcels or self.status.refusal) and not any(p.cancellable for p in parcels)

    def is_open(self) -> bool:
        return self.has_news() or any(
            parcel.cancellable or (parcel.sent and workflow.now() < parcel.waits_until)
            for parcel in self.status.parcels
        )

    async def wait_for_news(self) -> None:
        now = workflow.now()
        waiting = [parcel for parcel in self.status.parcels if parcel.cancellable or parcel.sent]
        pauses = [parcel.waits_until - now for parcel in waiting if parcel.waits_until > now]
        if any(parcel.stage != "delivered" for parcel in waiting):
            pauses.append(self.terms.poll_every)
        if not (self.is_open() and pauses):
            return
        try:
            await workflow.wait_condition(self.has_news, timeout=min(pauses))
        except TimeoutError:
            # Webhooks get lost, so silence is no news.
            for parcel in self.parcels:
                await parcel.ask_the_carrier()

    def has_news(self) -> bool:
        cancelled = self.status.cancellation and not self.all_decided()
        arrived = any(parcel.has_just_arrived for parcel in self.parcels)
        return bool(cancelled or arrived or self.refunds_due)

    async def continue_as_new_if_long(self) -> None:
        """Between rounds no parcel is half-way, so the fulfilment is all there is to carry."""
        info = workflow.info()
        long = info.get_current_history_length() > self.terms.max_history
        if (long or info.is_continue_as_new_suggested()) and not self.has_news():
            await workflow.wait_condition(
                lambda: workflow.all_handlers_finished() or self.has_news()
            )
            if self.is_open() and not self.has_news():
                workflow.continue_as_new(self.fulfilment)

    async def publish_stage(self) -> None:
        while True:
            await workflow.wait_condition(
                lambda: (
                    workflow.info().typed_search_attributes.get(ORDER_STAGE) != self.status.stage
                )
            )
            workflow.upsert_search_attributes([ORDER_STAGE.value_set(self.status.stage)])
