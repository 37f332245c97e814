"""Drives a deployment's orders, and reads what the providers saw."""

import asyncio
import uuid
from collections import Counter

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

from activities.models import Order
from storefront.audit import audit, open_reviews
from temporal_once import OncePlugin
from tests.support.waiting import eventually
from worker import WORKFLOWS
from workflows.state import Terms

PRICES = {"teapot": "19.99", "cup": "0.10"}
SHIPPED_ONCE = {"authorisation": 1, "label": 1, "capture": 1, "dispatch": 1, "email": 1}
HOUR = 3600


def an_order(order_id, goods=None, **fields):
    lines = [
        {"sku": sku, "quantity": quantity, "price": PRICES.get(sku, "7.00")}
        for sku, quantity in (goods or {"teapot": 2}).items()
    ]
    usual = {"email": "ada@example.com", "card": "tok_visa", "currency": "EUR"}
    return Order(**{"id": order_id, "lines": lines, "address": "1 Quay", **usual, **fields})


def short_terms(**terms):
    return Terms(**{"poll_every": 1, "return_window": 0, **terms})


async def attendees_served(sandbox, order_id):
    """Return the name on each ticket that stands in the ledger, by the tickets' numbers."""
    tickets = [entry for entry in await sandbox.ledger(order_id) if entry.attendees]
    tickets.sort(key=lambda entry: int(entry.item.split("-")[1]))
    return [name for entry in tickets if entry.stands for name in entry.attendees]


async def together(*scenarios):
    async with asyncio.TaskGroup() as group:
        for scenario in scenarios:
            group.create_task(scenario)


async def replay(history):
    plugin = OncePlugin("sqlite:///unused.db")  # A replay never opens the store.
    replayer = Replayer(
        workflows=WORKFLOWS, data_converter=pydantic_data_converter, plugins=[plugin]
    )
    await replayer.replay_workflow(history)


class Rig:
    def __init__(self, deployment):
        self.deployment = deployment
        self.shop = deployment.shop
        self.sandbox = deployment.sandbox
        self.orders = {}

    async def submit(self, order, *, options=None, **terms):
        order = an_order(order) if isinstance(order, str) else order
        new = await self.shop.submit(order, short_terms(**terms), **options or {})
        self.orders[order.id] = order
        return new

    async def submit_tickets(self, order_id, names, card="tok_visa", **terms):
        await self.shop.restock({"seat": len(names)})
        fields = {"attendees": await self.shop.store_attendees(names), "card": card}
        await self.submit(an_order(order_id, {"seat": len(names)}, address=None, **fields), **terms)

    async def until(self, order_id, condition):
        async def reached():
            status = await self.shop.status(order_id)
            return condition(status) and status

        return await eventually(reached, timeout=120, every=0.5)

    async def at(self, order_id, stage):
        return await self.until(order_id, lambda status: status.stage == stage)

    async def ended(self, order_id):
        async def closed():
            status = await self.shop.outcome(order_id)
            return status.closed and status

        return await eventually(closed, timeout=120, every=0.5)

    async def effects(self, order_id):
        return Counter(entry.kind for entry in await self.sandbox.ledger(order_id) if entry.stands)

    async def seen(self, order_id, kind):
        return await eventually(lambda: self.sandbox.ledger(order_id, kind), 120, every=0.2)

    async def keep_in_doubt(self, order_id, kind, fault="reply_lost"):
        """The next such call goes unanswered, as do look-ups until the faults are cleared."""
        await self.sandbox.fault(fault, kind, order_id)
        await self.sandbox.fault("look_up_error", kind, order_id, times=10_000)

    async def activities(self, order_id):
        history = await self.shop.handle(order_id).fetch_history()
        scheduled = (event.activity_task_scheduled_event_attributes for event in history.events)
        return [each.activity_type.name for each in scheduled if each.activity_type.name]

    async def reset_points(self, order_id):
        history = await self.shop.handle(order_id).fetch_history()
        completed = "workflow_task_completed_event_attributes"
        return [event.event_id for event in history.events if event.HasField(completed)]

    async def reset(self, order_id, point=0):
        handle = self.shop.handle(order_id)
        await self.shop.client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=self.shop.client.namespace,
                workflow_execution=WorkflowExecution(workflow_id=handle.id),
                workflow_task_finish_event_id=(await self.reset_points(order_id))[point],
                request_id=str(uuid.uuid4()),
            )
        )

    async def reviews(self, order_id):
        """Wait until the order has an open review, and name what each is about."""

        async def opened():
            return (await open_reviews(self.deployment))[order_id]

        return await eventually(opened, every=0.5)

    async def until_quiet(self):
        """Wait until every webhook has arrived, and status queries have closed their reviews."""

        async def quiet():
            in_flight = (await self.sandbox.counts())["in_flight"]
            return not in_flight and not await open_reviews(self.deployment)

        await eventually(quiet, every=0.5)

    async def audit(self):
        statuses = {order_id: await self.shop.status(order_id) for order_id in self.orders}
        return await audit(self.deployment, self.orders.values(), statuses)

    async def assert_books_balance(self, reviews=()):
        """Nothing is doubled, lost or unpaid, and only the orders in `reviews` may have one."""
        result = await self.audit()
        assert result.findings == []
        open_reviews = {name: a.reviews for name, a in result.accounts.items() if a.reviews}
        unexpected = {name: what for name, what in open_reviews.items() if name not in reviews}
        assert unexpected == {}, unexpected
        return result.accounts
