"""Makes one trial's attempts through the real guard, as Temporal and a workflow would."""

import asyncio
import dataclasses
import inspect
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from temporal_once import _sdk
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.declarations.with_steps import StepsByDeclaration
from temporal_once._guard.payloads import Replay
from temporal_once._guard.status_queries.reconcile import ReconcileResult
from temporal_once._guard.steps.fixed_arguments import FixedArguments
from temporal_once._worker.activity_interceptor import current_attempt, origin_of, steps_attempt
from temporal_once.errors import NotSent, OutcomeUnknown
from temporal_once.testing.killing import KillableStore, Killed
from temporal_once.testing.probe import Probe, ProbedGuard
from temporal_once.testing.step_swapping import is_async, swapping_steps

T = TypeVar("T")
_MOST_SENDS = 3
PAUSE = 0.1
_POLL = 0.005


@dataclass(frozen=True)
class Worker:
    """What the fault kit uses in place of a Temporal worker."""

    guard: ProbedGuard
    store: KillableStore
    converter: DataConverter
    client: Client | None
    timeout: timedelta
    lag: float


class Attempts(ABC):
    """Makes all the attempts of one trial. `id` is the trial's, and also its workflow's id."""

    def __init__(self, worker: Worker, name: str, id: str, request: Callable[[str], Any]) -> None:
        self._worker, self._name, self.id, self.request = worker, name, id, request
        self._attempts = 0
        self.probe = Probe(worker.store, worker.lag)

    def take_over_worker(self) -> None:
        """Start a new worker, which reports to this trial's probe."""
        worker, probe = self._worker, self.probe
        worker.guard.probe = probe
        worker.store.on_kill, worker.store.on_review = probe.end_attempts, probe.note_review
        worker.store.restart()

    @abstractmethod
    async def complete(self) -> None:
        """Make a call, and go on after each fault until it succeeds or can get no further."""

    @abstractmethod
    async def recover(self) -> None:
        """Go on with the call whose worker was killed."""

    def environment(self) -> ActivityEnvironment:
        """Return the context of a new attempt, which has a new run id, as after a reset."""
        worker = self._worker
        self._attempts += 1
        environment = ActivityEnvironment(worker.client)
        environment.payload_converter = worker.converter.payload_converter
        environment.info = dataclasses.replace(
            environment.info,
            activity_id=str(self._attempts),
            activity_type=self._name,
            attempt=self._attempts,
            task_token=uuid.uuid4().bytes,
            workflow_id=self.id,
            workflow_run_id=str(uuid.uuid4()),
            start_to_close_timeout=worker.timeout,
            schedule_to_close_timeout=None,
        )
        return environment

    async def _arguments(self, request: Callable[[str], Any]) -> Sequence[Any]:
        """Build the request afresh, so that a key with a clock or a random value in it differs."""
        built = await resolved(request(self.id))
        return built if type(built) is tuple else (built,)


class OperationAttempts(Attempts):
    """Runs a guarded activity, or a step by itself."""

    def __init__(
        self, worker: Worker, guarded: GuardedActivity, id: str, request: Callable[[str], Any]
    ) -> None:
        super().__init__(worker, guarded.activity_name, id, request)
        self._guarded = guarded
        self.has_succeeded = False

    async def complete(self) -> None:
        for _ in range(_MOST_SENDS):
            try:
                return await self._attempt(self._send)
            except (OutcomeUnknown, NotSent):
                if not await self._may_send_again():
                    return None
        return None

    async def recover(self) -> None:
        if await self._may_send_again():
            await self.complete()

    async def _may_send_again(self) -> bool:
        """Ask until there is a result, a resend is allowed, a review opens or time runs out."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + self._worker.timeout.total_seconds()
        while found := await self._attempt(self._ask):
            if not found.must_wait or found.record.review or clock() >= give_up:
                return not found.must_wait
            await asyncio.sleep(PAUSE)
        self.has_succeeded = True
        return False

    async def _ask(self, args: Sequence[Any]) -> ReconcileResult | None:
        origin = origin_of(activity.info())
        found = await self._worker.guard.check(
            self._guarded, Attempt.for_status(origin, args, may_send=True)
        )
        if isinstance(found, Replay):
            # Decoding raises if the status query's result does not fit the activity's return type.
            found.value()
            return None
        return found

    async def _send(self, args: Sequence[Any]) -> None:
        guarded, guard = self._guarded, self._worker.guard

        async def invoke(args: Sequence[Any]) -> Any:
            with self.probe.around_body():
                return await call(guarded.function, args)

        attempt = current_attempt(args, invoke)
        if _sdk.activity_name(guarded.function) is None:
            # A step refuses arguments that would change when they are stored.
            whole = guarded.parameters.with_defaults(args)
            FixedArguments.of(guard.runtime.payloads, guarded, attempt.origin, whole)
        await guard.run(guarded, attempt)
        if guarded.declaration.transactional:
            self._worker.store.reach("after the commit")
        self.has_succeeded = True

    async def _attempt(self, work: Callable[[Sequence[Any]], Awaitable[T]]) -> T:
        args = await self._arguments(self.request)

        async def attempt() -> T:
            return await work(args)

        return await self.environment().run(attempt)


@dataclass
class _StepsCall:
    """What Temporal keeps between the attempts of one call."""

    request: Callable[[str], Any]
    id: str = field(default_factory=lambda: f"{uuid.uuid4()}/1")
    attempts: int = 0
    heartbeat_details: Sequence[Any] = ()

    def note_heartbeat(self, *details: Any) -> None:
        self.heartbeat_details = list(details)


class StepsAttempts(Attempts):
    """Runs an activity with steps."""

    def __init__(
        self,
        worker: Worker,
        name: str,
        function: Callable[..., Any],
        steps: StepsByDeclaration,
        id: str,
        request: Callable[[str], Any],
    ) -> None:
        super().__init__(worker, name, id, request)
        self._function, self._steps = function, steps

    async def complete(self, request: Callable[[str], Any] | None = None) -> None:
        """`request` replaces the trial's own for this call."""
        self._latest = _StepsCall(request or self.request)
        await self._retry(self._latest)

    async def recover(self) -> None:
        self._latest.request = self.request
        await self._retry(self._latest)

    async def _retry(self, steps_call: _StepsCall) -> None:
        for tries_left in reversed(range(_MOST_SENDS)):
            try:
                return await self._attempt(steps_call)
            except OutcomeUnknown as failure:
                if self._worker.store.killed:
                    raise Killed from None
                if failure.waited or self.probe.review or self.probe.mistake:
                    return None
                error = failure.__cause__ if isinstance(failure.__cause__, Exception) else failure
            if not tries_left or (isinstance(error, ApplicationError) and error.non_retryable):
                raise error
        return None

    async def _attempt(self, steps_call: _StepsCall) -> None:
        args, environment = await self._arguments(steps_call.request), self.environment()
        steps_call.attempts += 1
        environment.on_heartbeat = steps_call.note_heartbeat
        environment.info = dataclasses.replace(
            environment.info,
            attempt=steps_call.attempts,
            heartbeat_details=steps_call.heartbeat_details,
        )
        await environment.run(self._run, steps_call, args)

    async def _run(self, steps_call: _StepsCall, args: Sequence[Any]) -> None:
        async def invoke(args: Sequence[Any]) -> Any:
            # A retry gives earlier attempts some time to stop. Here they have all stopped already.
            running.state.earlier_attempts_stop_at = -math.inf
            with swapping_steps(self.probe.watch_step):
                return await call(self._function, args)

        attempt = current_attempt(args, invoke)
        attempt.call_id = steps_call.id
        running = steps_attempt(self._worker.guard, self._steps, attempt)
        self.probe.attempts.append(running.state)
        try:
            await running.run()
        finally:
            # Steps that ran beside a killed one must not live to see the next worker.
            while running.state.passes:  # noqa: ASYNC110 (No event tells of their end.)
                await asyncio.sleep(_POLL)
            self.probe.attempts.remove(running.state)


async def call(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call an activity as a worker would: on the event loop if it is async, or in a thread."""
    return await (function(*args) if is_async(function) else asyncio.to_thread(function, *args))


async def resolved(value: T | Awaitable[T]) -> T:
    """Await the value if it is awaitable, so that a user's function may be sync or async."""
    return await value if inspect.isawaitable(value) else value
