"""One operation that a step asks for, from its first try to its outcome."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from temporalio.exceptions import ApplicationError

from temporal_once._guard.attempt import Attempt, StepTries
from temporal_once._guard.body import Body, current_operation
from temporal_once._guard.payloads import Replay, Request, error_type
from temporal_once._guard.runtime import logger
from temporal_once._guard.steps.attempt_state import AttemptEnded, AttemptState
from temporal_once._protocol import GivenUp
from temporal_once._rules.answers import Applied
from temporal_once.errors import (
    CallError,
    NotSent,
    OutcomeUnknown,
    ResultUnavailable,
    StoreUnavailable,
)

# Runs the user's function for an item that has just been claimed, and returns its result.
Perform = Callable[["Item", Body], Awaitable[Any]]


class Item:
    """A step is one item, and a batch is many."""

    def __init__(self, state: AttemptState, request: Request, given_up: GivenUp) -> None:
        self._state, self.request, self.id = state, request, request.blank.id
        self.outcome: Applied[Any] | Exception | None = None
        self.is_given_up = False  # It was not applied, and its key stays open.
        self.is_claimed = False  # Its latest try has won the claim.
        self._given_up = given_up
        self._own_error: BaseException | None = None
        attempt, runtime = state.attempt, state.runtime
        # A retry asks the provider about a step with no record, in case a restore has lost it. Once
        # one such step has proved new, the rest are too. That does not hold for a call from before
        # the guard, which left no records at all.
        guarded_for = runtime.loop.time() - runtime.guarded_since[request.guarded.name]
        may_lack_record = state.is_retry and (not state.has_sent or attempt.age > guarded_for)
        self.tries = StepTries(
            may_lack_record,
            self.id in state.given_up.told,
            state.given_up.begun,
            state.most_attempts,
            state.postponed,
            state.waits_until,
            must_read=state.is_retry,
        )

    def flag_by_itself(self, given_up: GivenUp) -> None:
        self._given_up = given_up

    async def try_once(self, perform: Perform) -> None:
        """Take the operation as far as it goes without waiting. That may set `outcome`."""
        state, request, of_activity = self._state, self.request, self._state.attempt
        self.is_claimed = self._has_started = False
        self.tries.pause = self.tries.next_turn_in = None
        # The item does not keep this, as it refers back to the item. Such a cycle would hold every
        # request of a batch in memory until Python's next full garbage collection.
        attempt = Attempt(
            of_activity.origin,
            request.args,
            partial(self._invoke, perform),
            of_activity.deadline,
            state.counted,
            of_activity.run_id,
            of_activity.age,
            is_cancelled=state.is_cancelled,
            interrupt_thread=of_activity.interrupt_thread,
            call_id=state.call_id,
            given_up=self._given_up,
            step=self.tries,
        )
        try:
            result = await state.guard.run(request.guarded, attempt, request)
            self.outcome = self._decoded(result) if type(result) is Replay else Applied(result)
        except AttemptEnded:
            pass  # The attempt's state has this, and raises it again.
        except Exception as error:
            self._note_error(error)
        finally:
            self.tries.must_read = True

    def _decoded(self, stored: Replay) -> Applied[Any] | ResultUnavailable:
        try:
            return Applied(stored.value())
        except Exception as cause:
            # The converter's own message may quote the result, which a codec is meant to hide.
            return ResultUnavailable(
                f"{self.request.guarded.name} {self.id} succeeded and will not run again, but its "
                f"stored result does not fit its annotation ({error_type(cause)}). Correct the "
                "annotation, and then run the activity again."
            )

    async def _invoke(self, perform: Perform, args: Sequence[Any]) -> Any:
        body = current_operation()._body
        assert body is not None
        self.is_claimed = True
        try:
            return await perform(self, body)
        finally:
            # A claim counts as a send in the record. One whose body never began must not keep this
            # step from sending.
            self._has_started = body.started
            self.tries.may_repeat &= not body.started

    def _note_error(self, error: Exception) -> None:
        """Take the error as the outcome if it is proof. Anything else leaves the item waiting."""
        is_transactional = self.request.guarded.declaration.transactional
        if isinstance(error, StoreUnavailable):
            return
        if isinstance(error, OutcomeUnknown):
            self._own_error = error.__cause__ if self._has_started else self._own_error
        elif isinstance(error, NotSent):
            if not (error.waited or (self.is_claimed and not self._has_started)):
                self.outcome, self.is_given_up = self._as_not_applied(error), True
        elif isinstance(error, CallError):
            self.outcome = error
        elif is_transactional and self._has_started:
            self.outcome, self.is_given_up = error, True  # Its writes were rolled back.
        else:
            name = self.request.guarded.name
            logger.warning("The guard of %s %s failed with %s", name, self.id, error_type(error))

    def _as_not_applied(self, not_sent: NotSent) -> Exception:
        """Return the body's own error, unless that would say that the outcome is unknown."""
        own = self._own_error
        if own is None or self._has_started:
            return not_sent
        says_unknown = isinstance(own, OutcomeUnknown | StoreUnavailable)
        if isinstance(own, Exception) and not (
            says_unknown or self.request.guarded.policy.is_batch
        ):
            return own
        delay = own.next_retry_delay if isinstance(own, ApplicationError) else None
        message = f"{self.request.guarded.name} {self.id} was not applied ({error_type(own)})."
        error = NotSent(message, next_retry_delay=delay)
        error.__cause__ = None if isinstance(own, asyncio.CancelledError) else own
        return error
