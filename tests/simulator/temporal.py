"""Temporal: it hands out attempts, times them out, and runs workflows that never crash."""

import asyncio
from collections import defaultdict
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio import exceptions
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter

from temporal_once._rules.messages import WAKE_SIGNAL
from temporal_once.workflow import execute
from temporal_once.workflow.protocol import status_activity
from tests.simulator.activities import ORDER
from tests.simulator.loop import answer
from tests.simulator.plan import ABSENT_AFTER
from tests.simulator.worker import Attempt

_WORKER_CANCELS_AFTER = 5.0  # past the timeout, as the SDK does
_STATUS_TIMEOUT = 20.0
_running = ContextVar("workflow")


class Temporal:
    def __init__(self, world):
        self._world = world
        self._watchers = defaultdict(dict)
        self.workflows = {}

    def start(self, operation):
        id = f"{operation}-workflow-{len(self.workflows) + 1}"
        self.workflows[id] = Workflow(self._world, id, operation)

    async def is_gone(self, workflow_id):
        gone = self.workflows[workflow_id].task.done()
        await asyncio.sleep(self._world.moment())
        return gone

    async def watch(self, record, namespace, workflow_id):
        if self._world.database.records[record.id].revision != record.revision:
            return False
        self._watchers[record.id][workflow_id] = None
        return True

    def wake(self, operation):
        for id in self._watchers.pop(operation, ()):
            self._world.after(self._world.moment(), self.workflows[id].signal, operation)


class Workflow:
    """Calls one activity, with `execute` or with Temporal's own retries."""

    def __init__(self, world, id, operation):
        self._world = world
        self._id = id
        self.operation = operation
        self.handlers = {}
        self.signalled = asyncio.Event()
        self._timeout = world.chance.choice((1, 4, 12))
        self.task = world.outside.create_task(self._run())
        if world.strikes("workflow terminated"):
            world.after(world.chance.uniform(0, 2 * ABSENT_AFTER), self.task.cancel)

    async def _run(self):
        _running.set(self)
        chance = self._world.chance
        try:
            if chance.random() < 0.5:
                await self.retry(chance.choice((1, 3, 8)), self._timeout)
            else:
                retries = RetryPolicy(
                    maximum_attempts=chance.choice((0, 0, 1, 2)),
                    maximum_interval=timedelta(seconds=8),
                )
                await execute(self.operation, ORDER, retry_policy=retries)
        except exceptions.ActivityError as error:
            self._world.log(self._id, "fails with", type(error.cause).__name__)

    async def run_activity(self, name, args):
        if name == status_activity(self.operation):
            return await self.retry(0, _STATUS_TIMEOUT, args[0])
        return await self.retry(1, self._timeout)

    async def retry(self, attempts, timeout, question=None):
        world, scheduled_at, number = self._world, self._world.now, 0
        while True:
            number += 1
            worker = await world.any_worker()
            attempt = Attempt(worker, self._id, world.operations[self.operation], timeout)
            if question:
                work = partial(attempt.status, question, world.now - scheduled_at)
            else:
                work = partial(attempt.send, number, world.now - scheduled_at)
            outcome = await self._outcome(attempt, work, timeout)
            if not isinstance(outcome, Exception):
                return outcome
            if number == attempts or getattr(outcome, "non_retryable", False):
                raise _activity_error(self.operation) from outcome
            await asyncio.sleep(min(2 ** (number - 1), 8))

    async def _outcome(self, attempt, work, timeout):
        world, worker = self._world, attempt.worker
        ended = world.outside.create_future()

        def report(task):
            failed = task.cancelled() or task.exception()
            outcome = None if failed else task.result()
            # A cancellation that the workflow did not ask for reaches it as a failure.
            if failed or isinstance(outcome, exceptions.CancelledError):
                outcome = exceptions.ApplicationError("the worker gave the attempt up")
            answer(ended, [outcome])

        attempt.start(work).add_done_callback(report)
        timed_out = exceptions.TimeoutError("timed out", type=None, last_heartbeat_details=[])
        world.after(timeout, answer, ended, [timed_out])
        cancel_after = timeout + _WORKER_CANCELS_AFTER
        if world.strikes("attempt cancelled"):
            cancel_after = world.chance.choice((5 * world.moment(), world.up_to(timeout)))
        worker.call_later(cancel_after, attempt.cancel)
        return (await ended)[0]

    def signal(self, operation):
        if handler := self.handlers.get(WAKE_SIGNAL):
            handler(operation)
            self.signalled.set()


class WorkflowApi:
    """Stands in for `temporalio.workflow`, as far as `execute` uses it."""

    async def execute_activity(self, name, *, args, **_):
        return await _running.get().run_activity(name, args)

    async def sleep(self, duration, **_):
        await asyncio.sleep(duration.total_seconds())

    async def wait_condition(self, condition, *, timeout, **_):
        signalled = _running.get().signalled
        async with asyncio.timeout(timeout):
            while not condition():
                signalled.clear()
                await signalled.wait()

    def now(self):
        return datetime.fromtimestamp(asyncio.get_running_loop().time(), UTC)

    def payload_converter(self):
        return DataConverter.default.payload_converter

    def get_signal_handler(self, name):
        return _running.get().handlers.get(name)

    def set_signal_handler(self, name, handler):
        _running.get().handlers[name] = handler


def _activity_error(name):
    return exceptions.ActivityError(
        "Activity task failed",
        scheduled_event_id=0,
        started_event_id=0,
        identity="",
        activity_type=name,
        activity_id="1",
        retry_state=None,
    )
