"""A small shop whose provider misbehaves on request, to leave things for an operator to find."""

import dataclasses
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from datetime import timedelta
from decimal import Decimal

from pydantic import BaseModel, Field
from temporalio import activity
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError

from temporal_once import (
    Applied,
    Declined,
    NeedsReview,
    NotFound,
    current_operation,
    guarded,
    status_query,
)
from temporal_once.inbox import Inbox
from temporal_once.operator import Operator
from temporal_once.testing import OnceEnvironment

CARD = "4242-SECRET-CARD"
KEY = ("tenant", "order_id")
SIGNED = {"by": "on call", "reason": "checked the provider's dashboard"}


class Order(BaseModel):
    order_id: str = Field(description="The shop's own number.")
    tenant: str = "acme"
    amount: Decimal = Decimal("12.50")
    card: str = CARD


class Receipt(BaseModel):
    id: str
    amount: Decimal


class Shop:
    """`ledger` is the provider's: the order and reference of each effect, by kind."""

    def __init__(self):
        self.ledger = defaultdict(list)
        self.faults = []
        self.fault_of = {}  # by order, for when many are sent at once
        self.answer = None
        self.queries = 0

    @property
    def activities(self):
        return [self.charge, self.refund, self.email, self.ship]

    def effects(self, kind, order_id):
        return [reference for order, reference in self.ledger[kind] if order == order_id]

    async def _send(self, kind, order):
        fault = self.faults.pop(0) if self.faults else self.fault_of.pop(order.order_id, None)
        if fault == "decline":
            raise Declined(f"card {order.card} has expired")
        if fault != "lose request":
            self.ledger[kind].append((order.order_id, current_operation().id))
        if callable(fault):
            await fault()
        elif fault:
            raise TimeoutError(f"no answer about {order.card}")
        return self._receipt(order)

    def _find(self, kind, order):
        self.queries += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        found = current_operation().id in self.effects(kind, order.order_id)
        return self.answer or (Applied(self._receipt(order)) if found else NotFound())

    def _receipt(self, order):
        return Receipt(id=f"ch_{order.order_id}", amount=order.amount)

    @guarded(key=KEY)
    @activity.defn
    async def charge(self, order: Order) -> Receipt:
        return await self._send("charge", order)

    @status_query(charge, absent_after=timedelta(0))
    async def find_charge(self, order: Order):
        return self._find("charge", order)

    @guarded(key=KEY, undoes=charge)
    @activity.defn
    async def refund(self, order: Order) -> Receipt:
        return await self._send("refund", order)

    @guarded(key=KEY, retention=timedelta(days=1))
    @activity.defn
    async def email(self, order: Order) -> Receipt:
        return await self._send("email", order)

    @guarded(key=KEY)
    @activity.defn
    async def ship(self, order: Order) -> Receipt:
        return await self._send("ship", order)

    @status_query(ship, absent_after=timedelta(hours=1))
    async def find_shipment(self, order: Order):
        return self._find("ship", order)


class Scene:
    def __init__(self, url, converter=pydantic_data_converter):
        self.url, self.converter, self.shop = url, converter, Shop()

    def operator(self):
        return Operator(self.url, data_converter=self.converter)

    def sql(self, script):
        """For what would take too long to wait for. SQLite only."""
        with closing(sqlite3.connect(self.url.removeprefix("sqlite:///"))) as database:
            database.executescript(script)

    async def call(self, name, order_id, fault=None, *, patience=30, workflow=None, **fields):
        """One attempt, as the workflow `order-<id>` would make it."""
        environment = OnceEnvironment(
            activities=self.shop.activities,
            database=self.url,
            data_converter=self.converter,
            timeout=timedelta(seconds=patience),
        )
        environment.info = dataclasses.replace(
            environment.info,
            namespace="default",
            task_queue="orders",
            workflow_id=workflow or f"order-{order_id}",
        )
        self.shop.faults = [fault] if fault else []
        return await environment.run(getattr(self.shop, name), Order(order_id=order_id, **fields))

    async def attempt(self, *args, **keywords):
        with suppress(ApplicationError):
            await self.call(*args, **keywords)

    async def find(self, name, order_id):
        async with self.operator() as operator:
            [operation] = await operator.operations(name=name, search=order_id)
        return operation

    async def unproven(self, order_id, fault="lose reply", **fields):
        """An e-mail in doubt. It has no status query, so it goes to a review."""
        await self.attempt("email", order_id, fault, **fields)
        await self.attempt("email", order_id, **fields)
        return await self._newest_review()

    async def ambiguous(self, order_id, reason, name="charge"):
        """An operation whose status query asks for a review."""
        await self.attempt(name, order_id, "lose reply")
        self.shop.answer, patience, review = NeedsReview(reason), 0.3, None
        while not (review and review.name == name and review.key["order_id"] == order_id):
            await self.attempt(name, order_id, patience=patience)
            patience, review = patience * 2, await self._newest_review()
        self.shop.answer = None
        return review

    async def notify(self, subject, id, version, state, data=None, sources=()):
        event = {"source": "carrier", "subject": subject, "id": id, "version": version}
        async with Inbox(self.url, sources=sources, data_converter=self.converter) as inbox:
            await inbox.receive(event | {"state": state, "data": data})

    async def conflict(self, subject, first="delivered", second="lost"):
        await self.notify(subject, f"{subject}:1", 4, first, {"place": "porch"})
        await self.notify(subject, f"{subject}:2", 4, second, {"place": "depot"})
        return await self._newest_review()

    async def _newest_review(self):
        async with self.operator() as operator:
            return next(reversed(await operator.reviews()), None)
