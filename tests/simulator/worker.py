"""A worker process with a real guard, and the attempts that it runs."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from sqlalchemy.util import greenlet_spawn
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.testing import ActivityEnvironment

from temporal_once._guard.call import Call, Replay
from temporal_once._guard.guard import Guard
from temporal_once._guard.metrics import Metrics
from temporal_once._store.serialization import Origin
from temporal_once._worker.status import status_activity_for
from temporal_once.workflow.protocol import Verdict
from tests.simulator.activities import ORDER, current_attempt
from tests.simulator.history import Report
from tests.simulator.loop import Process, at_once
from tests.simulator.plan import ABSENT_AFTER, LEASE, STALL, WINDOW
from tests.simulator.store import Connection

_METRICS = Metrics()
_INFO = replace(ActivityEnvironment.default_info(), task_queue="orders")


class Worker(Process):
    def __init__(self, world, name):
        super().__init__(world.scheduler, epoch=world.chance.uniform(0, 1000))
        self.world = world
        self.name = name
        self.unsent = 0  # bodies that have started and have yet to send
        self._must_survive = False
        self.guard = Guard(
            Connection(world, self),
            DataConverter.default,
            lease=timedelta(seconds=LEASE),
            metrics=_METRICS,
            chance=world.chance,
        )
        self.call_soon(lambda: at_once(self.guard.declare(list(world.operations.values()))))

    def tempt_fate(self, about_to_send=None):
        world = self.world
        if self.dead:
            return
        if not self._must_survive and world.strikes("crash"):
            self.dead = True
            world.log(self.name, "is killed")
            world.replace(self)
        elif self.frozen:
            return
        elif about_to_send and world.strikes("freeze past the limit"):
            # Only a sender that lives can tell of its late request.
            self._must_survive = True
            world.history.overran.add(about_to_send)
            self._freeze(ABSENT_AFTER + world.chance.uniform(0, 1.5 * WINDOW))
        elif world.strikes("freeze"):
            self._freeze(world.up_to(STALL if self.unsent else 4 * ABSENT_AFTER))

    def _freeze(self, seconds):
        self.frozen = True
        self.world.log(self.name, "is frozen until", round(self.world.now + seconds, 3))
        self.world.after(seconds, self.thaw)


class Attempt:
    """One activity task, treated as Temporal's SDK treats it."""

    def __init__(self, worker, workflow_id, operation, timeout):
        self.worker = worker
        self._world = worker.world
        self._operation = operation
        self._origin = Origin("default", "1", operation.name, "orders", workflow_id, "Order")
        self._timeout = timeout
        self._cancelled = self._interrupted = False

    def start(self, work):
        self.task = self.worker.create_task(self._reported(work))
        return self.task

    async def send(self, number, age):
        current_attempt.set(self)
        call = Call(
            self._origin,
            [ORDER],
            self._invoke,
            self.worker.time() + self._timeout,
            number,
            age=age,
            is_cancelled=lambda: self._cancelled,
            interrupt_thread=self._interrupt,
        )
        result = await self.worker.guard.run(self._operation, call)
        return result.value() if isinstance(result, Replay) else result

    async def status(self, question, age):
        """The real status activity, as `execute` schedules it."""
        current_attempt.set(self)
        self.info = replace(
            _INFO,
            workflow_id=self._origin.workflow_id,
            started_time=_INFO.scheduled_time + timedelta(seconds=age),
        )
        status = status_activity_for(self.worker.guard, self._world.temporal, self._operation)
        return await status(question, ORDER)

    async def _reported(self, work):
        """Even what Temporal no longer waits for is judged: it could have been the last word."""
        world, report = self._world, Report(self._operation.name, self._world.now)
        who = self.worker.name, self._origin.workflow_id
        world.log(*who, "begins an attempt")
        try:
            result = await work()
        except (ApplicationError, CancelledError) as error:
            result, report.error = error, type(error).__name__
        verdict = isinstance(result, RawValue) and Verdict.within(result)
        if verdict:
            world.log(*who, "says:", verdict.next)
            return result
        if isinstance(result, RawValue):
            report.result = DataConverter.default.payload_converter.from_payload(result.payload)
        elif report.error is None:
            report.result = result
        world.log(*who, "ends with", report.error or report.result)
        world.history.reports.append(report)
        return result

    async def _invoke(self, args):
        if not self._operation.in_thread:
            return await self._operation.function(*args)
        result, error = await asyncio.shield(self.worker.create_task(self._thread(args)))
        if error:
            raise error
        return result

    async def _thread(self, args):
        if self._world.strikes("thread queued"):
            await asyncio.sleep(self._world.up_to(4 * LEASE))
        try:
            return await greenlet_spawn(self._operation.function, *args), None
        except Exception as error:
            return None, error

    def cancel(self):
        self._cancelled = True
        if self._operation.in_thread:
            self._interrupt()
        # Around a thread, only an outer interceptor's own timeout cancels the task.
        if not self._operation.in_thread or self._world.chance.random() < 0.5:
            self.task.cancel()

    def _interrupt(self):
        self._cancelled = self._interrupted = True

    def raise_if_interrupted(self):
        """A thread meets its cancellation only when a blocking call returns."""
        if self._interrupted:
            raise CancelledError


class ActivityApi:
    """Stands in for `temporalio.activity`, as far as the status activity uses it."""

    def defn(self, name):
        return lambda function: function

    def info(self):
        return current_attempt.get().info
