"""An order, from acceptance to the end of its return window."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from workflows.open_order import OpenOrder

with workflow.unsafe.imports_passed_through():
    from activities.models import Card, Model
    from activities.returns import Return, ReturnClaim, Returns
    from workflows.state import MAX_CARDS, ORDER_STAGE, Fulfilment, OrderStatus, RefundStatus
    from workflows.steps import STEP, cause_of, hold_off_cancellation

ALREADY_SHIPPED = "The order has shipped and cannot be cancelled. Return the goods instead."


class NewCard(Model):
    card: Card


@workflow.defn
class FulfilOrder(OpenOrder):
    @workflow.init
    def __init__(self, fulfilment: Fulfilment) -> None:
        super().__init__(fulfilment)

    async def fulfil(self) -> None:
        await self.accept()
        await self.ship_parcels()
        await self.await_delivery()
        await self.take_returns()
        await self.close()

    async def ship_parcels(self) -> None:
        """Each is paid for and sent once it is in stock, or else called off."""
        await self.attend_while(lambda parcel: parcel.cancellable)

    async def await_delivery(self) -> None:
        await self.attend_while(lambda parcel: parcel.stage == "shipped")

    async def take_returns(self) -> None:
        """Refund what comes back, until the last parcel's return window has closed."""
        await self.attend_while(lambda parcel: parcel.sent)

    async def close(self) -> None:
        self.status.closed = True
        await workflow.wait_condition(workflow.all_handlers_finished)
        await self.refund_forgotten_returns()

    @workflow.run
    async def run(self, fulfilment: Fulfilment) -> OrderStatus:
        if self.terms.searchable:
            self._publishing = asyncio.create_task(self.publish_stage())
        await hold_off_cancellation(self.fulfil(), on_cancel=self.cancelled_through_temporal)
        if workflow.cancellation_reason() is not None and self.status.stage == "cancelled":
            raise asyncio.CancelledError
        return self.status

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

    async def publish_stage(self) -> None:
        while True:
            await workflow.wait_condition(
                lambda: (
                    workflow.info().typed_search_attributes.get(ORDER_STAGE) != self.status.stage
                )
            )
            workflow.upsert_search_attributes([ORDER_STAGE.value_set(self.status.stage)])
