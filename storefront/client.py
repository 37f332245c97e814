"""The client through which a web site or the shop's staff submit and manage orders."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter
from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowUpdateFailedError,
)
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from activities import stock
from activities.abandoned import CUT_SHORT
from activities.attendees import store_attendees
from activities.models import AttendeeList, Goods, Identifier, Order
from activities.returns import Return
from activities.settings import Settings
from workflows.order import FulfilOrder, NewCard
from workflows.state import ORDER_STAGE, Fulfilment, OrderStatus, RefundStatus, Terms


class Refused(Exception):
    """The shop has refused a request. The message says why, in words for the caller."""


def fingerprint(order: Order) -> str:
    return hashlib.sha256(order.model_dump_json(exclude_defaults=True).encode()).hexdigest()


class Shop:
    def __init__(self, client: Client, engine: AsyncEngine, settings: Settings) -> None:
        self.client = client
        self.engine = engine
        self.settings = settings

    def handle(self, order_id: str) -> WorkflowHandle[Any, OrderStatus]:
        workflow_id = self.settings.workflow_id(order_id)
        return self.client.get_workflow_handle_for(FulfilOrder.run, workflow_id)

    async def submit(self, order: Order, terms: Terms | None = None, **options: Any) -> bool:
        """Start the order, and tell whether it is new. Submitting it again changes nothing.

        `options` are those of Temporal's `start_workflow`, such as a timeout or a retry policy.
        """
        terms = terms or Terms()
        # Set the search attribute at the start, so that Temporal refuses the order if the attribute
        # is not registered. Otherwise the workflow would get stuck when it first set the attribute.
        attributes = [SearchAttributePair(ORDER_STAGE, "accepted")] if terms.searchable else []
        try:
            await self.client.start_workflow(
                FulfilOrder.run,
                Fulfilment(order=order, terms=terms),
                id=self.settings.workflow_id(order.id),
                task_queue=self.settings.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo={"fingerprint": fingerprint(order)},
                search_attributes=TypedSearchAttributes(attributes),
                **options,
            )
        except WorkflowAlreadyStartedError:
            earlier = await self.handle(order.id).describe()
            if await earlier.memo_value("fingerprint", None) != fingerprint(order):
                raise Refused(
                    f"The order {order.id} exists with other content. Give this one a new id."
                ) from None
            return False
        return True

    async def status(self, order_id: str) -> OrderStatus:
        with self._known(order_id):
            run = await self.handle(order_id).describe()
        handle: WorkflowHandle[FulfilOrder, OrderStatus] = self.client.get_workflow_handle(
            run.id, run_id=run.run_id, result_type=OrderStatus
        )
        if run.status == WorkflowExecutionStatus.COMPLETED:
            return await handle.result()
        if run.status in CUT_SHORT:
            return OrderStatus(terminated=True)
        return await handle.query(FulfilOrder.current_status)

    async def outcome(self, order_id: str) -> OrderStatus:
        """Wait until the order's workflow ends, however it ends, and return the order's status."""
        with contextlib.suppress(WorkflowFailureError):
            return await self.handle(order_id).result()
        return await self.status(order_id)

    async def cancel(self, order_id: str) -> OrderStatus:
        try:
            with self._open(order_id):
                return await self.handle(order_id).execute_update(FulfilOrder.cancel)
        except Refused:
            status = await self.status(order_id)
            if status.stage in ("cancelled", "failed"):
                return status
            raise

    async def add_card(self, order_id: str, card: str) -> None:
        with self._open(order_id):
            await self.handle(order_id).execute_update(FulfilOrder.add_card, NewCard(card=card))

    async def return_goods(self, order_id: str, goods: Return) -> RefundStatus:
        with self._open(order_id):
            return await self.handle(order_id).execute_update(FulfilOrder.return_goods, goods)

    async def restock(self, goods: Goods) -> None:
        goods = TypeAdapter(dict[Identifier, NonNegativeInt]).validate_python(goods)
        async with self.engine.begin() as connection:
            await stock.restock(connection, goods)

    async def stock(self) -> Goods:
        async with self.engine.connect() as connection:
            return await stock.available(connection)

    async def store_attendees(self, names: list[str]) -> AttendeeList:
        async with self.engine.begin() as connection:
            return await store_attendees(connection, names, self.client)

    @contextlib.contextmanager
    def _known(self, order_id: str, problem: str = "does not exist") -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise Refused(f"The order {order_id} {problem}.") from None

    @contextlib.contextmanager
    def _open(self, order_id: str) -> Iterator[None]:
        try:
            with self._known(order_id, "is closed, or does not exist"):
                yield
        except WorkflowUpdateFailedError as error:
            raise Refused(getattr(error.cause, "message", str(error.cause))) from None
