"""The orders of a run, and what their customers and operators do to them."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta

from temporalio.client import (
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode

from activities.attendees import reference_to
from activities.models import Order
from activities.provider import ABSENT_AFTER
from sandbox.providers import BARRED_ATTENDEE, DECLINED_CARD
from storefront.client import Refused
from tests.app.rig import Rig, an_order
from workflows.state import OrderStatus

SKUS = [f"sku-{number}" for number in range(20)]
TERMS = {"poll_every": 5, "card_deadline": 1}
MEDDLING = {
    (): 82,
    ("reset",): 7,
    ("cancel",): 4,
    ("cancel_workflow",): 3,
    ("cancel", "reset"): 2,
    ("terminate",): 2,
}
DECLINE_RATE = 0.03
REFUSAL_RATE = 0.05
LATE_EVERY = 25
TICKETS_EVERY, COPIES_EVERY = 7, 4
TIMEOUT_EVERY = 11
RUN_TIMEOUT = (2, 20)  # In seconds. Most of these runs are cut short.
BARRED_RATE = 0.3  # This share of the ticket orders has one ticket refused and refunded.
# Seconds after its sender gave up. By then most have been sent again, or undone.
LATENESS = (ABSENT_AFTER.total_seconds() + 1, 5 * ABSENT_AFTER.total_seconds())


@dataclass(frozen=True)
class Story:
    order: Order
    meddling: tuple[str, ...] = ()
    pause: float = 0  # before each piece of meddling
    reset_to: float = 0  # as a share of the history so far
    carrier_refuses: bool = False  # after the capture, so that there is a refund
    late: str | None = None  # the kind of its request that lands later than `absent_after`
    lateness: float = 0
    attendees: tuple[str, ...] = ()
    run_timeout: float | None = None
    attempts: int = 1  # The workflow's retry policy allows this many runs.

    @property
    def start_options(self):
        if not self.run_timeout:
            return {}
        retries = RetryPolicy(maximum_attempts=self.attempts) if self.attempts > 1 else None
        return {"run_timeout": timedelta(seconds=self.run_timeout), "retry_policy": retries}

    @property
    def endings(self):
        """The stages at which the order may come to rest."""
        doomed = self.carrier_refuses or self.order.card == DECLINED_CARD
        paid = "failed" if doomed else "delivered"
        if "terminate" in self.meddling or self.run_timeout:
            return {paid, "cancelled", "shipped"}  # settling an order does not track its parcel
        return {paid, "cancelled"} if set(self.meddling) - {"reset"} else {paid}


def stories(count, seed):
    dice = random.Random(f"orders {seed}")
    meddling = dice.choices(list(MEDDLING), list(MEDDLING.values()), k=count)
    meddling[: len(MEDDLING)] = list(MEDDLING)[:count]  # a small run has each kind too
    for number in range(count):
        goods = {sku: dice.randint(1, 3) for sku in dice.sample(SKUS, dice.randint(1, 2))}
        card = DECLINED_CARD if dice.random() < DECLINE_RATE else "tok_visa"
        order = an_order(f"order-{number + 1}", goods, card=card)
        pause, reset_to = 6 * dice.random() ** 2, dice.random()
        refuses = dice.random() < REFUSAL_RATE
        story = Story(order, meddling[number], pause, reset_to, refuses)
        if number % LATE_EVERY == len(MEDDLING):
            kinds = ["authorisation", "label", "capture", "refund" if refuses else "dispatch"]
            story = replace(story, late=dice.choice(kinds), lateness=dice.uniform(*LATENESS))
        elif number % TICKETS_EVERY == 1:
            story = for_tickets(story, random.Random(f"tickets {seed} {number}"))
        if number % COPIES_EVERY == 1:
            copy_to = [f"copy-{each}@example.com" for each in range(3)]
            story = replace(story, order=story.order.model_copy(update={"copy_to": copy_to}))
        if number % TIMEOUT_EVERY == 0 and not story.meddling:
            own = random.Random(f"timeouts {seed} {number}")
            story = replace(
                story, run_timeout=own.uniform(*RUN_TIMEOUT), attempts=own.randint(1, 3)
            )
        yield story


def for_tickets(story, dice):
    names = [f"Guest {number}" for number in range(dice.randint(2, 6))]
    if dice.random() < BARRED_RATE:
        names[dice.randrange(len(names))] = BARRED_ATTENDEE
    goods, fields = {dice.choice(SKUS): len(names)}, {"card": story.order.card, "address": None}
    order = an_order(story.order.id, goods, attendees=reference_to(names), **fields)
    return replace(story, order=order, attendees=tuple(names), carrier_refuses=False)


class Customers:
    def __init__(self, deployment, stories):
        self.stories = stories
        self._rig = Rig(deployment)
        self._shop = deployment.shop
        self.guarded = deployment.guarded
        self.meddled = Counter()
        self.submitted = 0
        self.statuses = {}

    async def live(self, story):
        """Place the order, meddle, and wait for its end."""
        order = story.order.id
        self.submitted += 1
        if story.carrier_refuses:
            await self._rig.sandbox.fault("decline", "dispatch", order)
        if story.late:
            await self._rig.sandbox.fault("lands_late", story.late, order, delay=story.lateness)
        await through_outages(self._rig.submit, story.order, options=story.start_options, **TERMS)
        for act in story.meddling:
            await asyncio.sleep(story.pause)
            if await through_outages(self._meddle, act, story):
                self.meddled[act] += 1
        self.statuses[order] = await through_outages(self._ending, order)
        if story.run_timeout and self.guarded:
            last_run = await through_outages(self._first_event, order)
            self.meddled["retry"] += last_run.attempt > 1
            self.meddled["timeout"] += last_run.workflow_type.name == "SettleOrder"

    @contextlib.asynccontextmanager
    async def captures_in_doubt(self):
        """Those of the latest orders, and of the next few."""
        near = self.stories[max(self.submitted - 10, 0) : self.submitted + 3]
        orders = [story.order.id for story in near if not (story.carrier_refuses or story.late)]
        for order in orders:
            await self._rig.keep_in_doubt(order, "capture")
        yield
        for order in orders:
            await self._rig.sandbox.clear_faults(order)

    async def _meddle(self, act, story):
        """Whether it took: the order may have ended first."""
        order = story.order.id
        handle = self._shop.handle(order)
        try:
            if act == "reset":
                while not (points := await self._rig.reset_points(order)):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
                await self._rig.reset(order, int(story.reset_to * len(points)))
            elif act == "cancel":
                await self._shop.cancel(order)
            elif act == "cancel_workflow":
                await handle.cancel()
            else:
                await handle.terminate()
        except Refused:
            return False
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True

    async def _first_event(self, order):
        event = await anext(self._shop.handle(order).fetch_history_events(page_size=1))
        return event.workflow_execution_started_event_attributes

    async def _ending(self, order):
        handle = self._shop.handle(order)
        while True:
            with contextlib.suppress(WorkflowFailureError):
                return await handle.result()
            if not self.guarded:
                return OrderStatus(terminated=True)  # nothing will come to settle it
            if (await handle.describe()).status is WorkflowExecutionStatus.CANCELED:
                return await self._shop.status(order)
            await asyncio.sleep(2)


async def through_outages(call, *arguments, **options):
    while True:
        try:
            return await call(*arguments, **options)
        except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError):
            if asyncio.current_task().cancelling():  # which the SDK reports as the second of these
                raise asyncio.CancelledError from None
            await asyncio.sleep(1)
