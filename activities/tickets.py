"""Concert tickets, issued in batches. Each batch is an operation, so an issue can resume."""

import hashlib
import json

from pydantic import Field
from sqlalchemy import select, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from temporalio import activity

from activities.database import attendees
from activities.models import AttendeeList, Confirmation, Model, OrderId
from activities.provider import ABSENT_AFTER, Answer, Provider
from temporal_once import NotSent, current_operation, guarded, status_query

# Part of what a key means: never change it while ticket orders are open.
BATCH_SIZE = 2_000
BATCH_KEY = ("order_id", "batch")


class BatchId(Model):
    order_id: OrderId
    batch: int = Field(description="The batch's number within the order")

    @property
    def item(self) -> str:
        return f"batch-{self.batch}"


class Batch(BatchId):
    sku: str
    attendees: AttendeeList


def reference_to(names: list[str]) -> AttendeeList:
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()
    return AttendeeList(digest=digest, count=len(names))


async def store_attendees(connection: AsyncConnection, names: list[str]) -> AttendeeList:
    """Lists are stored under their digest: storing one twice is harmless, and none can change."""
    reference = reference_to(names)
    await connection.execute(
        text("INSERT INTO shop_attendees VALUES (:digest, :at, :name) ON CONFLICT DO NOTHING"),
        [{"digest": reference.digest, "at": at, "name": name} for at, name in enumerate(names)],
    )
    return reference


class Tickets:
    def __init__(self, box_office: Provider, engine: AsyncEngine) -> None:
        self._box_office = box_office
        self._engine = engine

    @guarded(key=BATCH_KEY)
    @activity.defn
    async def issue_tickets(self, request: Batch) -> Confirmation:
        names = await self._names_in(request)
        goods = {request.sku: len(names)}
        return await self._box_office.perform(
            "tickets", request.order_id, request.item, goods=goods, attendees=names
        )

    @status_query(issue_tickets, absent_after=ABSENT_AFTER)
    async def find_tickets(self, request: Batch) -> Answer:
        return await self._box_office.look_up("tickets", request.order_id)

    @guarded(key=BATCH_KEY, undoes=issue_tickets)
    @activity.defn
    async def revoke_tickets(self, request: BatchId) -> Confirmation:
        tickets = current_operation().original.result
        return await self._box_office.perform(
            "ticket_revocation", request.order_id, request.item, target=tickets.id
        )

    @status_query(revoke_tickets, absent_after=ABSENT_AFTER)
    async def find_revocation(self, request: BatchId) -> Answer:
        return await self._box_office.look_up("ticket_revocation", request.order_id)

    async def _names_in(self, request: Batch) -> list[str]:
        first = (request.batch - 1) * BATCH_SIZE
        query = (
            select(attendees.c.name)
            .filter_by(digest=request.attendees.digest)
            .where(attendees.c.position.between(first, first + BATCH_SIZE - 1))
            .order_by(attendees.c.position)
        )
        async with self._engine.connect() as connection:
            names = list(await connection.scalars(query))
        if not names:
            raise NotSent(f"the attendee list {request.attendees.digest} is not in the database")
        return names
