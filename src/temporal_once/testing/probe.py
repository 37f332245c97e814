"""Watches the operations of one trial, and puts the trial's faults around their bodies."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from temporal_once._guard.attempt import Attempt
from temporal_once._guard.body import current_operation
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.guard import Guard
from temporal_once._guard.payloads import Replay, Request
from temporal_once._guard.steps.attempt_state import AttemptEnded, AttemptState
from temporal_once._rules.answers import Applied
from temporal_once.errors import RequestMismatch
from temporal_once.testing.killing import AFTER_THE_EFFECT, BEFORE_THE_EFFECT, KillableStore
from temporal_once.testing.step_swapping import StepInvocation, is_async


class SendFault(StrEnum):
    """A way in which one run of a step's function fails, while its worker lives on."""

    REQUEST_DROPPED = "request dropped"
    REPLY_LOST = "reply lost"
    PARTLY_TAKEN = "batch partly taken"


class Probe:
    """What the kit has seen of one trial. `lag` is how long an effect takes to show."""

    def __init__(self, store: KillableStore, lag: float) -> None:
        self._store, self._lag = store, lag
        self.fault: tuple[SendFault, int] | None = None
        """The fault to cause, and the number of the run of a step's function that it strikes."""
        self.has_struck = False
        self.requests: dict[str, Request] = {}
        """The request of each operation that any attempt asked for, by the operation's id."""
        self.order: list[str] = []
        """The ids of the operations, in the order in which the guard was given them."""
        self.runs = self.running = 0
        self.batch_runs: list[int] = []
        """The numbers of the runs that were a batch's, with several items."""
        self.sends: Counter[str] = Counter()
        """How often a body has run for each reference."""
        self.made: dict[str, int] = {}
        """The references whose effect has surely happened, each with its `sends` at that time."""
        self.review: str | None = None
        self.mistake: Exception | None = None
        """An error that fails the trial even if the activity catches it."""
        self.body_error: Exception | None = None
        self.attempts: list[AttemptState] = []

    def end_attempts(self) -> None:
        """End the running attempts of an activity with steps, which would otherwise wait on."""
        for state in self.attempts:
            state.ending = state.ending or AttemptEnded("the fault kit has ended it.")

    def note_review(self, kind: str) -> None:
        self.review = self.review or kind
        self.end_attempts()

    def note_made(self, reference: str) -> None:
        self.made.setdefault(reference, self.sends[reference])

    @contextmanager
    def around_body(self, batch: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Surround one run of a body with its kill points, and count it."""
        operation = current_operation()
        self._store.reach(BEFORE_THE_EFFECT)
        self.running += 1
        try:
            yield
        except Exception as error:
            self.body_error = error
            raise
        finally:
            self.running -= 1
            # A transactional activity makes its claim inside this block, and skips its body if it
            # loses.
            if has_run := bool(operation._body and operation._body.started):
                self.runs += 1
                self.sends.update([operation.id] if batch is None else batch.keys())
        if has_run and batch is None:
            self.note_made(operation.id)
        self._store.reach(AFTER_THE_EFFECT)

    def watch_step(self, call: StepInvocation) -> StepInvocation:
        """Return the call with its function wrapped in the kill points and the trial's fault."""
        function, is_batch = call.function, call.declaration.is_batch

        @functools.wraps(function)
        async def in_task(*args: Any) -> Any:
            args, loses_reply = self._before_step(args, is_batch)
            with self.around_body(args[-1] if is_batch else None):
                result = await function(*args)
                self._note_endings(result if is_batch else None)
            if loses_reply:
                await asyncio.sleep(self._lag)
                raise TimeoutError("The fault kit lost the reply.")
            return result

        @functools.wraps(function)
        def in_thread(*args: Any) -> Any:
            args, loses_reply = self._before_step(args, is_batch)
            with self.around_body(args[-1] if is_batch else None):
                result = function(*args)
                self._note_endings(result if is_batch else None)
            if loses_reply:
                time.sleep(self._lag)
                raise TimeoutError("The fault kit lost the reply.")
            return result

        return call._replace(function=in_task if is_async(function) else in_thread)

    def _before_step(self, args: tuple[Any, ...], is_batch: bool) -> tuple[tuple[Any, ...], bool]:
        """Return the arguments that reach the provider, and whether its reply is then lost."""
        number = self.runs + self.running + 1
        if is_batch and len(args[-1]) > 1:
            self.batch_runs.append(number)
        if not self.fault or self.has_struck or number < self.fault[1]:
            return args, False
        self.has_struck = True
        if self.fault[0] is SendFault.REQUEST_DROPPED:
            raise TimeoutError("The fault kit dropped the request.")
        if self.fault[0] is SendFault.PARTLY_TAKEN and is_batch:
            # To the provider, a batch that broke off is the same as one with fewer items.
            args = (*args[:-1], dict(list(args[-1].items())[::2]))
        return args, True

    def _note_endings(self, endings: object) -> None:
        if isinstance(endings, Mapping):
            for reference, ending in endings.items():
                if isinstance(ending, Applied):
                    # This run is counted in `sends` only once it has ended.
                    self.made.setdefault(reference, self.sends[reference] + 1)

    def order_since(self, start: int) -> Sequence[str]:
        return list(dict.fromkeys(self.order[start:]))


class ProbedGuard(Guard):
    """A guard that shows each operation to the current trial's probe."""

    probe: Probe

    async def run(
        self, guarded: GuardedActivity, attempt: Attempt, request: Request | None = None
    ) -> Any:
        probe, request = self.probe, request or await self._request_of(guarded, attempt)
        probe.requests.setdefault(request.blank.id, request)
        probe.order.append(request.blank.id)
        try:
            result = await super().run(guarded, attempt, request)
        except RequestMismatch as error:
            probe.mistake = error
            raise
        try:
            if isinstance(result, Replay):
                result.value()
        except Exception as error:
            # The status query's result does not fit the function's return type.
            probe.mistake = error
            probe.end_attempts()
            raise
        return result
