"""Workflows and a provider, as a user of the inbox would write them."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from temporal_once import Applied, Pending, current_operation, guarded, status_query
from temporal_once.workflow import Saga, execute, watch

STEP = {
    "start_to_close_timeout": timedelta(seconds=30),
    "retry_policy": RetryPolicy(maximum_attempts=1),
}


@dataclass
class Plan:
    subject: str
    states: list[str] = field(default_factory=lambda: ["done"])
    source: str = "tool"
    timeout: float | None = None
    poll_every: float | None = None


def seconds(count):
    return None if count is None else timedelta(seconds=count)


@workflow.defn
class Follow:
    def __init__(self):
        self.watch = None
        self.start_over = False

    @workflow.run
    async def run(self, plan: Plan) -> list:
        self.watch = await watch(plan.source, plan.subject)
        assert await watch(plan.source, plan.subject) is self.watch
        waiting = asyncio.create_task(
            self.watch.wait(
                *plan.states, timeout=seconds(plan.timeout), poll_every=seconds(plan.poll_every)
            )
        )
        await workflow.wait_condition(lambda: waiting.done() or self.start_over)
        if self.start_over:
            workflow.continue_as_new(plan)
        try:
            found = await waiting
        except TimeoutError:
            return ["timed out"]
        return [found.state, found.version, found.data]

    @workflow.signal
    def continue_as_new(self):
        self.start_over = True

    @workflow.query
    def view(self) -> list | None:
        """The verified state, and the last known one."""
        return self.watch and [self.watch.state, self.watch.current.state]


@dataclass
class Order:
    id: str


class Provider:
    """`ledger` is what really happened. A charge's reply is held until `reply` is set."""

    def __init__(self):
        self.ledger = []
        self.reference = None
        self.reply = asyncio.Event()
        self.reply_is_lost = False
        self.shows_charge = True
        self.asked = 0

    @property
    def activities(self):
        return [self.charge, self.refund, self.take_stock]

    @guarded(key="id")
    @activity.defn
    async def charge(self, order: Order) -> str:
        self.ledger.append("charge")
        self.reference = current_operation().id
        await self.reply.wait()
        if self.reply_is_lost:
            raise ConnectionResetError
        return "receipt"

    @status_query(charge, absent_after=timedelta(hours=1))
    async def charge_status(self, order):
        self.asked += 1
        return Applied("receipt") if self.shows_charge else Pending()

    @guarded(key="id", undoes=charge)
    @activity.defn
    async def refund(self, order: Order) -> None:
        self.ledger.append("refund")

    @guarded(key="id")
    @activity.defn
    async def take_stock(self, order: Order) -> None:
        self.ledger.append("stock")


@workflow.defn
class Pay:
    @workflow.run
    async def run(self, order: Order) -> str:
        return await execute(Provider.charge, order, **STEP)


@workflow.defn
class Sell:
    """Takes stock on the provider's reply and on its webhook alike."""

    @workflow.run
    async def run(self, order: Order) -> None:
        payment = await watch("tool", order.id)

        async def then_take_stock(paid):
            await paid
            await execute(Provider.take_stock, order, **STEP)

        async with Saga(**STEP) as saga:
            await asyncio.gather(
                then_take_stock(saga.step(Provider.charge, order, undo=Provider.refund)),
                then_take_stock(payment.wait("paid")),
            )
