"""Concert tickets: paid for like any parcel, then issued instead of shipped."""

import math
from collections.abc import Callable
from typing import Any

from temporalio import workflow

from workflows.parcel import Parcel

with workflow.unsafe.imports_passed_through():
    from activities.models import AttendeeList
    from activities.orders import Paid
    from activities.tickets import BATCH_SIZE, Batch, BatchId, Tickets
    from workflows.state import Fulfilment, ParcelStatus


class TicketParcel(Parcel):
    def __init__(
        self, fulfilment: Fulfilment, status: ParcelStatus, attendees: AttendeeList
    ) -> None:
        super().__init__(fulfilment, status)
        self.attendees = attendees
        self.batches = range(1, math.ceil(attendees.count / BATCH_SIZE) + 1)

    async def buy_label(self) -> None:
        return None

    async def hand_over(self, paid: Paid) -> None:
        [sku] = self.status.goods
        # An issue that was cut off starts again from the top: finished batches replay.
        for batch in self.batches:
            request = Batch(order_id=self.order.id, batch=batch, sku=sku, attendees=self.attendees)
            await self.step(Tickets.issue_tickets, request)
        self.status.stage = "delivered"
        self.status.waits_until = workflow.now()

    def undos(self) -> list[tuple[Callable[..., Any], object]]:
        issued = self.batches if self.status.payment_id else []
        return super().undos() + [
            (Tickets.revoke_tickets, BatchId(order_id=self.order.id, batch=batch))
            for batch in issued
        ]
