"""A terminated workflow runs no more code, so others must finish or undo what it began."""

from datetime import datetime, timedelta

from temporalio import workflow

from workflows.sale import Sale

with workflow.unsafe.imports_passed_through():
    from activities.abandoned import settle_abandoned_orders
    from activities.orders import CalledOff
    from workflows.state import ORDER_STAGE, Fulfilment, OrderStatus
    from workflows.steps import hold_off_cancellation

# Temporal's list of workflows may lag, so each sweep looks back past the one before.
OVERLAP = timedelta(minutes=10)


@workflow.defn
class SweepAbandonedOrders:
    """Runs on a schedule."""

    @workflow.run
    async def run(self) -> datetime:
        began = workflow.now()
        last = workflow.get_last_completion_result(datetime)
        await workflow.execute_activity(
            settle_abandoned_orders,
            last - OVERLAP if last else None,
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(seconds=15),
        )
        return began


@workflow.defn
class SettleOrder(Sale):
    """Sends the parcels that had passed their point of no return, and calls off the others."""

    @workflow.init
    def __init__(self, fulfilment: Fulfilment) -> None:
        super().__init__(fulfilment)

    @workflow.run
    async def run(self, fulfilment: Fulfilment) -> OrderStatus:
        await hold_off_cancellation(self.settle(), on_cancel=lambda: None)
        if self.terms.searchable:
            workflow.upsert_search_attributes([ORDER_STAGE.value_set(self.status.stage)])
        return self.status

    async def settle(self) -> None:
        await self.accept()
        for parcel in self.parcels:
            if parcel.status.cancellable:
                await parcel.conclude(CalledOff(stage="cancelled", reason="it was abandoned"))
        await self.refund_forgotten_returns()
        self.status.closed = True
