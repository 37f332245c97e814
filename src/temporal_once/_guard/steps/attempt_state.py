"""What the steps of one attempt share: whether it may still send, and how it ends."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from temporal_once._guard.attempt import TIME_TO_REPORT, Attempt, Postponed
from temporal_once._guard.guard import Guard
from temporal_once._guard.steps.given_up_steps import GivenUpSteps
from temporal_once._rules.operations import callers, step_calls
from temporal_once._rules.operations.step_calls import CHECK_LASTS, CallStatus, StepCall
from temporal_once.errors import OutcomeUnknown, StoreUnavailable

# An attempt stops waiting when this share of its time is left, but at most these many seconds
# before its timeout. It needs them to take itself out of the count.
_SHARE_TO_REPORT, _MOST_TIME_TO_REPORT = 0.1, 2.0
_SHORTEST_RETRY_DELAY, _LONGEST_RETRY_DELAY = 0.05, 30.0
_LOOK_FOR_CANCELLATION_EVERY = 0.5
_MOST_REMEMBERED = 100  # A failed attempt reads this many of its applied steps, at most.


class AttemptEnded(BaseException):
    """Ends an attempt whose step has no outcome to give. `except Exception` does not catch it.

    A loop that caught it would take an unknown outcome for a failure.
    """

    failure: OutcomeUnknown | None = None  # This is set if the attempt does not count.
    error: Exception | None = None  # The workflow gets this, if a step's error is the reason.


class AttemptState:
    def __init__(
        self, guard: Guard, attempt: Attempt, started_at: float, most_attempts: int
    ) -> None:
        self.guard, self.runtime, self.attempt = guard, guard.runtime, attempt
        self.activity = attempt.origin.activity_type or ""
        self.started_at, self.most_attempts = started_at, most_attempts
        self._clock = guard.runtime.loop.time
        margin = min((attempt.deadline - self._clock()) * _SHARE_TO_REPORT, _MOST_TIME_TO_REPORT)
        self.waits_until = attempt.deadline - max(margin, TIME_TO_REPORT)
        self.is_retry = attempt.number > 1 or attempt.is_retry
        self.status = CallStatus.AWAITED
        self.counted = attempt.number
        """The attempt's number among those that count. A rerun after a wait keeps its number."""
        self.call_id = callers.step_attempt(attempt.call_id, self.counted)
        """The caller that the steps' records name."""
        self.earlier_attempts_stop_at = -math.inf
        self.has_called = self.has_sent = self.has_body_ended = self.is_over = False
        self.ending: AttemptEnded | None = None
        self.is_wait_stored = True
        self.passes = 0
        """How many steps are in the guard at this moment, and not between two tries."""
        self.unsettled = 0
        """How many steps have begun and have no outcome. Those that were cut off stay counted."""
        self.under_way: set[object] = set()
        """The calls of steps that have begun to send, and have not returned."""
        self.threads: list[asyncio.Future[Any]] = []
        """What the body awaits for each of the loop's threads that has called a step."""
        self.has_missed_result = False
        """Whether the body has stopped waiting for a step, which was then applied."""
        self.latest_applied: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self.postponed: Postponed = {}
        self.given_up = GivenUpSteps(guard, attempt.given_up)
        self._waiting = 0
        self._check_lasts_until = -math.inf
        self._checking: asyncio.Future[StepCall] | None = None
        self._storing_wait: asyncio.Task[None] | None = None

    @property
    def is_guards_business(self) -> bool:
        """Whether the attempt's failure is the guard's to explain, and not the body's alone."""
        return self.is_retry or self.has_called or self.ending is not None

    def note_begun(self, call: StepCall) -> None:
        self.counted = step_calls.counted(call, self.attempt.number - 1) + 1
        self.call_id = callers.step_attempt(self.attempt.call_id, self.counted)
        self.earlier_attempts_stop_at = self._clock() + CHECK_LASTS
        self.status = call.status

    def is_cancelled(self) -> bool:
        return self.is_over or self.attempt.is_cancelled()

    def is_past_deadline(self) -> bool:
        return self._clock() >= self.attempt.deadline

    def time_left(self) -> float:
        """Return for how many seconds the attempt may still wait."""
        return self.waits_until - self._clock()

    def is_waiting(self) -> bool:
        """Whether the guard is the one that takes the time, so that it owes Temporal heartbeats."""
        return self._waiting > 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Mark a body's run inside `waiting`. Heartbeats then would hide a body that hangs."""
        self.has_sent = True
        self._waiting -= 1
        try:
            yield
        finally:
            self._waiting += 1

    def require_running(self) -> None:
        if self.ending:
            raise self.ending
        if self.is_cancelled():
            self.end("it was cancelled.")
        if self.is_past_deadline():
            self.end("its time ran out.")

    def require_body_running(self) -> None:
        if self.has_body_ended:
            raise AttemptEnded("The activity's body has ended, and did not wait for this step.")
        self.require_running()

    async def require_steps_heard(self) -> None:
        """End the attempt if its body goes on although it has stopped waiting for a step.

        A timeout around `to_thread` or `gather` does that. The body then takes the step as failed,
        whatever became of it.
        """
        if self.has_missed_result:
            await self.end_waiting(retry_in=0.0)
        if any(awaited.cancelled() for awaited in self.threads):
            self.end("its code stopped waiting for a step in a thread. Time the step's client out.")
        self.threads = [awaited for awaited in self.threads if not awaited.done()]

    async def require_call_open(self) -> None:
        """Refuse to send once Temporal has replaced this attempt, or the call has ended.

        Call this between a claim and its body. Whoever ends the call then finds that claim.
        """
        asked_at = self._clock()
        while asked_at >= self._check_lasts_until:
            if self._checking is None or self._checking.done():
                self._checking = self.runtime.spawn(self._check(), awaited=True)
            if not step_calls.may_send(await asyncio.shield(self._checking), self.started_at):
                self.end("its call has ended, or a later attempt has taken over.")

    async def _check(self) -> StepCall:
        began = self._clock()
        call = await self.runtime.store.read_call(self.attempt.call_id)
        self.status = call.status
        if step_calls.may_send(call, self.started_at):
            self._check_lasts_until = began + CHECK_LASTS
        return call

    async def pause(self, seconds: float, retry_in: float = 0.0) -> None:
        """Sleep between two tries, or end the attempt if it has no time left for another."""
        self.require_running()
        # The test server skips no time while an activity runs, so it waits between attempts.
        if self.time_left() <= 0 or (self.runtime.temporal.skips_time and retry_in):
            await self.end_waiting(retry_in)
        until = self._clock() + min(seconds, self.time_left())
        while (left := until - self._clock()) > 0:
            await asyncio.sleep(min(left, _LOOK_FOR_CANCELLATION_EVERY))
            if self.is_cancelled() or self.ending:
                self.require_running()
        if self.time_left() <= 0:
            await self.end_waiting(retry_in)

    async def end_waiting(self, retry_in: float) -> NoReturn:
        """End the attempt so that it does not count against the retry policy."""
        if self._storing_wait is None:
            self.require_running()
            self._storing_wait = self.runtime.spawn(self._store_wait(retry_in))
        await asyncio.shield(self._storing_wait)
        self.end("it ran out of time.")

    async def _store_wait(self, retry_in: float) -> None:
        if not self.runtime.temporal.skips_time:
            retry_in = min(retry_in, _LONGEST_RETRY_DELAY)
        failure = OutcomeUnknown(
            f"{self.activity} waits for a step's outcome, and goes on when that is known.",
            next_retry_delay=timedelta(seconds=max(retry_in, _SHORTEST_RETRY_DELAY)),
        )
        failure.waited = True
        note = partial(step_calls.note_wait, number=self.attempt.number)
        try:
            async with asyncio.timeout((self.attempt.deadline - self._clock()) * 0.75):
                await self.runtime.store.change_call(self.attempt.call_id, note)
        except (StoreUnavailable, TimeoutError):
            self.is_wait_stored = False
        self.ending = self.ending or AttemptEnded("its time ran out while a step waited.")
        self.ending.failure = failure

    def end(self, because: str) -> NoReturn:
        raise self.end_quietly(because)

    def end_quietly(self, because: str) -> AttemptEnded:
        """Refuse later steps and drop the body's result, unless the body has ended already."""
        if self.has_body_ended and not self.is_cancelled() and not self.is_past_deadline():
            return self.ending or AttemptEnded(because)
        self.ending = self.ending or AttemptEnded(because)
        return self.ending
