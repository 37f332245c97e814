"""An app whose one workflow does what its input says, for tests of runs that are cut short."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import Worker

from temporal_once import NotSent, OncePlugin, guarded
from temporal_once.operator import Operator
from tests.support.waiting import eventually

ONE_ATTEMPT = {
    "start_to_close_timeout": timedelta(seconds=20),
    "retry_policy": RetryPolicy(maximum_attempts=1),
}


class Bookings:
    def __init__(self):
        self.ledger, self.unreachable = Counter(), set()
        self._runs = Counter()
        self.extra = []

    @guarded(key="item")
    @activity.defn
    async def book(self, item: str) -> None:
        if item in self.unreachable:
            raise NotSent("connection refused")
        self.ledger[item] += 1

    @guarded(key="item", undoes=book)
    @activity.defn
    async def unbook(self, item: str) -> None:
        if f"undo of {item}" in self.unreachable:
            raise NotSent("connection refused")
        self.ledger[item] -= 1

    @guarded(key="item")
    @activity.defn
    async def credit(self, item: str) -> None:
        self.ledger[item] += 1

    @guarded(key="item", review_after=timedelta(seconds=1))
    @activity.defn
    async def greet(self, item: str) -> None:
        self.ledger[item] += 1

    @guarded(key="item", resend_blind=True)
    @activity.defn
    async def ping(self, item: str) -> None:
        self.ledger[item] += 1

    @activity.defn
    async def number_of_run(self, workflow_id: str) -> int:
        self._runs[workflow_id] += 1
        return self._runs[workflow_id] - 1

    @property
    def activities(self):
        effects = self.book, self.unbook, self.credit, self.greet, self.ping
        return [*effects, self.number_of_run, *self.extra]


@workflow.defn(sandboxed=False)
class Script:
    is_released = False

    @workflow.signal
    def release(self):
        self.is_released = True

    @workflow.run
    async def run(self, scripts: list[str]) -> None:
        """Each run under one id acts out the next script, and later ones the last."""
        id = workflow.info().workflow_id
        number = await workflow.execute_activity("number_of_run", id, **ONE_ATTEMPT)
        for step in scripts[min(number, len(scripts) - 1)].split(", "):
            match step.split():
                case ["wait"]:
                    await workflow.wait_condition(lambda: self.is_released)
                case ["sleep", seconds]:
                    await asyncio.sleep(float(seconds))
                case ["fail"]:
                    raise ApplicationError("out of tea")
                case ["continue"]:
                    workflow.continue_as_new(scripts)
                case ["child", *words]:
                    await workflow.execute_child_workflow(
                        Script.run, [" ".join(words)], id=f"{id} child"
                    )
                case ["try", name, item]:
                    with suppress(ActivityError):
                        await workflow.execute_activity(name, item, **ONE_ATTEMPT)
                case ["stall", name, item]:
                    await workflow.execute_activity(name, item, task_queue="nobody", **ONE_ATTEMPT)
                case [name, item]:
                    await workflow.execute_activity(name, item, **ONE_ATTEMPT)


@workflow.defn(sandboxed=False)
class Poller(Script):
    @workflow.run
    async def run(self, scripts: list[str]) -> None:
        await super().run(scripts)


class Desk:
    """A worker of that app, and a person who watches its reviews."""

    def __init__(self, client, task_queue, url, stack):
        self.client, self.task_queue, self.url, self._stack = client, task_queue, url, stack
        self.app = Bookings()

    def worker(self, **options):
        plugin = OncePlugin(self.url, **{"sweep_every": timedelta(seconds=1), **options})
        return Worker(
            self.client,
            task_queue=self.task_queue,
            workflows=[Script, Poller],
            activities=self.app.activities,
            plugins=[plugin],
        )

    async def open(self, **options):
        await self._stack.enter_async_context(self.worker(**options))
        await (await self.start("warm-up", "")).result()
        self.operator = await self._stack.enter_async_context(Operator(self.url))

    async def start(self, name, *scripts, kind=Script, **options):
        id = f"{self.task_queue} {name}"
        return await self.client.start_workflow(
            kind.run, list(scripts), id=id, task_queue=self.task_queue, **options
        )

    async def at_its_wait(self, name, *scripts, **options):
        """Start a run, and return once it has nothing left to do but wait."""
        handle = await self.start(name, *scripts, **options)
        await self.has_come_to_rest(handle)
        return handle

    async def has_come_to_rest(self, handle):
        async def rests():
            run = (await handle.describe()).raw_description
            is_busy = run.pending_activities or run.pending_children
            has_timer = "TIMER_STARTED" in str((await handle.fetch_history()).events[-1])
            return not (is_busy or has_timer or run.HasField("pending_workflow_task"))

        await eventually(rests)

    async def reviewed(self):
        """The item that each open review of abandoned effects points at."""
        reviews = await self.operator.reviews()
        return sorted(review.key["item"] for review in reviews if review.kind == "abandoned")

    async def comes_to_review(self, *items):
        async def agrees():
            return await self.reviewed() == sorted(items)

        await eventually(agrees)

    async def has_judged_everything(self, *items):
        """Cut one more run short. Once that has its review, all earlier ones have been judged."""
        await asyncio.sleep(1)
        last = f"last-{len(self.app.ledger)}"
        await (await self.at_its_wait(last, f"book {last}, wait")).terminate()

        async def is_reviewed():
            # The runs of one round are judged side by side, so the last may not be the slowest.
            return {last, *items} <= set(await self.reviewed())

        await eventually(is_reviewed)
        assert [item for item in await self.reviewed() if item != last] == sorted(items)
        await (await self.start(f"undo {last}", f"unbook {last}")).result()
