"""What a live order and the settling of an abandoned one have in common."""

from temporalio import workflow
from temporalio.exceptions import ActivityError

from workflows.parcel import Parcel
from workflows.tickets import TicketParcel

with workflow.unsafe.imports_passed_through():
    from activities.orders import accept_order
    from activities.payments import PartialRefund, Payments
    from activities.returns import Return, Returns
    from temporal_once import RequestMismatch
    from temporal_once.workflow import execute, failed_with
    from workflows.state import Fulfilment, OrderStatus, ParcelStatus, RefundStatus
    from workflows.steps import STEP


class Sale:
    def __init__(self, fulfilment: Fulfilment) -> None:
        self.fulfilment = fulfilment
        self.order = fulfilment.order
        self.terms = fulfilment.terms
        self.status = fulfilment.status
        self.parcels = [self.parcel_for(status) for status in self.status.parcels]

    @workflow.query(name="status")
    def current_status(self) -> OrderStatus:
        return self.status

    def parcel_for(self, status: ParcelStatus) -> Parcel:
        if self.order.attendees:
            return TicketParcel(self.fulfilment, status, self.order.attendees)
        return Parcel(self.fulfilment, status)

    async def accept(self) -> None:
        if self.status.parcels:
            return
        try:
            plan = await workflow.execute_activity(accept_order, self.order, **STEP)
        except ActivityError as error:
            # Temporal forgets a workflow id when its retention ends. The guard does not.
            if not failed_with(error, RequestMismatch):
                raise
            self.status.refusal = "this id belongs to an earlier order with other content"
            return
        deadline = workflow.now() + self.terms.back_order_deadline
        self.status.parcels = [
            ParcelStatus(number=number, goods=goods, waits_until=deadline)
            for number, goods in enumerate(plan, start=1)
        ]
        self.parcels = [self.parcel_for(status) for status in self.status.parcels]

    def parcel_with(self, sku: str) -> ParcelStatus | None:
        return next((parcel for parcel in self.status.parcels if sku in parcel.goods), None)

    def owe_refund(self, goods: Return) -> RefundStatus:
        price = self.order.price_of({goods.sku: goods.quantity})
        return self.status.refunds.setdefault(goods.id, RefundStatus(goods=goods, price=price))

    @property
    def refunds_due(self) -> list[RefundStatus]:
        return [refund for refund in self.status.refunds.values() if not refund.paid]

    async def refund_returns(self) -> None:
        for refund in self.refunds_due:
            parcel = self.parcel_with(refund.goods.sku)
            request = PartialRefund(
                order_id=self.order.id,
                return_id=refund.goods.id,
                payment_id=(parcel and parcel.payment_id) or "",
                price=refund.price,
            )
            on_doubt = self.fulfilment.note_doubt
            await execute(Payments.refund_return, request, on_doubt=on_doubt, **STEP)
            refund.paid = True

    async def refund_forgotten_returns(self) -> None:
        """Returns that a run accepted before it was reset or terminated."""
        if any(parcel.sent for parcel in self.status.parcels):
            for goods in await workflow.execute_activity_method(
                Returns.list_returns, self.order.id, **STEP
            ):
                self.owe_refund(goods)
            await self.refund_returns()
