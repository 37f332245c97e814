"""Takes a call from its first fault to a known outcome, for `execute` and plain calls alike.

Long waits use Temporal's activity retries, which add no events, so the history does not grow with
an outage. At most it shows a status activity, a second one that is retried until the outcome is
known, one more send with its own retries, and those two status activities again.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    FailureError,
    RetryState,
    TimeoutError,
    TimeoutType,
)

from temporal_once import errors
from temporal_once._protocol import CallHeader, FailureMetadata, StatusRequest, StatusResponse, pack
from temporal_once.workflow import failures
from temporal_once.workflow.asking import StatusActivity
from temporal_once.workflow.call import Call, Input
from temporal_once.workflow.cancellation import is_being_cancelled
from temporal_once.workflow.failures import cause_of, failed_with, is_cancellation
from temporal_once.workflow.replay import warn

T = TypeVar("T")


async def settle(call: Call, failure: BaseException) -> Any:
    """Ask and send until the call has a result to return, or a definite failure to raise.

    `failure` is the error with which the call's first activity ended.
    """
    return await _Settlement(call).run(failure)


class _Settlement:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._sent_at = call.made_at
        self._progress = ""
        self._attempts = 0
        self._attempts_allowed = call.retries.maximum_attempts
        """The limit on attempts that the call's latest activity was given, or 0 for none."""

    async def run(self, failure: BaseException) -> Any:
        call = self._call
        # A bare cancellation names no activity, although one may have run and even completed.
        call.name = call.name or getattr(failure, "activity_id", "") or call.activity_id
        status = StatusActivity(call, failure)
        while True:
            self._note_attempts(failure, self._attempts_allowed)
            if call.cancelled:
                warn(
                    "Its call of %s is cancelled, and waits until a worker on %s says whether it "
                    "was applied.",
                    call.activity,
                    call.task_queue or workflow.info().task_queue,
                )
            call.on_doubt(True)
            try:
                response = await self._verify(status, failure)
            finally:
                call.on_doubt(False)
            if isinstance(response, RawValue):
                return self._decode(response)
            if response.next == "give up":
                call.note_given_up(failure)
                call.report_given_up(failure, is_wanted=True)
                raise failures.not_applied(failure, call.activity, has_steps=call.has_steps)
            call.resends += 1
            try:
                if response.next == "send":
                    pause = self._backoff(failure)
                    await self._unless_cancelled(
                        workflow.sleep(pause, summary=f"Retry {call.activity}")
                    )
                resend = self._resend(response)
                self._attempts_allowed = (resend.retry_policy or call.retries).maximum_attempts
                call.stop_if_cancelled()
                self._sent_at = workflow.time()
                return await self._unless_cancelled(call.start(resend))
            except asyncio.CancelledError:
                if not call.cancelled:
                    raise
            except Exception as error:
                call.note_failure(error)
                if call.has_run_closed() or self._ends_with(error):
                    raise
                failure = error

    def _ends_with(self, error: Exception) -> bool:
        """Whether the failure of a repeated send ends the call, with no need to ask again."""
        call = self._call
        if failures.is_definite(error):
            return call.is_outcome(error)
        if isinstance(error, FailureError) and (call.cancelled or not is_cancellation(error)):
            return call.accepts_doubt(error)
        # What is left is a cancellation, or an error from the workflow's own interceptors. Neither
        # says anything about the effect, so only a cancellation that was asked for ends the call.
        was_asked_for = is_cancellation(error) and is_being_cancelled()
        return not call.decide(f"confirm-{call.resends}", not was_asked_for)

    async def _unless_cancelled(self, wait: Awaitable[T]) -> T:
        self._call.interruptible = asyncio.current_task()
        try:
            return await wait
        finally:
            self._call.interruptible = None

    async def _verify(
        self, status: StatusActivity, failure: BaseException
    ) -> RawValue | StatusResponse:
        """Run status activities until one gives the result, or says to send again or to give up.

        The failure itself is not trusted: even an ordinary error may follow an attempt that timed
        out and was applied.
        """
        call = self._call
        wake_ups = call.run.wake_ups()
        held = ""
        while True:
            if call.has_run_closed():
                raise asyncio.CancelledError
            call.stop_if_cancelled()
            before, request = wake_ups.copy(), self._request(failure, held)

            def is_woken(operation: str, before: Any = before) -> bool:
                return bool(wake_ups[operation] > before[operation])

            by_id = request.hold or call.is_recorded or call.has_steps
            try:
                answer = await status.ask(request, () if by_id else call.args, is_woken)
            except FailureError as error:
                if is_cancellation(error):
                    raise
                raise self._as_own(error, failure)  # noqa: B904 (its cause is set already)
            if answer is None:
                continue
            if (response := StatusResponse.within(answer)) is None:
                return answer
            call.is_known_guarded, call.is_recorded = True, response.recorded
            call.is_known_to_have_steps = response.has_steps
            if response.recorded:
                call.note_operation(response.operation)
            held = response.operation if response.next == "hold" else ""
            if response.next == "wait":
                call.stop_if_cancelled()
                with suppress(asyncio.TimeoutError):
                    await workflow.wait_condition(
                        lambda id=response.operation: is_woken(id),  # type: ignore[misc]
                        timeout=max(response.seconds, 0.01),
                        timeout_summary=f"Verify {call.activity}",
                    )
            elif not (held or (call.cancelled and response.next == "send")):
                return response

    def _as_own(self, error: FailureError, failure: BaseException) -> BaseException:
        """Turn a status activity's definite failure into the error that the call itself raises."""
        cause = cause_of(error) or error
        # No worker has the status activity, so the activity is unguarded and its own error stands.
        if failures.is_refused(cause):
            return failure
        if failed_with(cause, errors.Declined) and self._is_translated_refusal(failure):
            return failure
        if failed_with(cause, errors.Voided) and isinstance(failure, ActivityError):
            # The last send's error becomes the cause, so that the user sees why it was not applied.
            cause.__cause__ = failure.cause
            if isinstance(cause, FailureError) and cause.failure and failure.failure:
                cause.failure.cause.CopyFrom(failure.failure.cause)
        return failures.caused_by(failure if isinstance(failure, FailureError) else error, cause)

    def _is_translated_refusal(self, failure: BaseException) -> bool:
        """Whether an interceptor has made the refusal into an error that the workflow expects."""
        is_final = getattr(cause_of(failure), "non_retryable", False)
        return failures.is_own_error(failure) and is_final and self._call.decide("translated", True)

    def _request(self, failure: BaseException, held: str) -> StatusRequest:
        call = self._call
        limit, metadata = call.retries.maximum_attempts, call.note_failure(failure)
        may_retry = not call.cancelled and self._may_retry(failure)
        has_attempts = not 0 < limit <= self._attempts or bool(metadata and metadata.waited)
        is_spent = getattr(failure, "retry_state", None) is RetryState.MAXIMUM_ATTEMPTS_REACHED
        return StatusRequest(
            may_send=may_retry and has_attempts,
            age=workflow.time() - self._sent_at,
            call=call.name,
            max_sends=limit if may_retry else 0,
            voids=call.voids,
            operation=held or call.operation,
            hold=bool(held),
            progress=self._progress,
            started_event_id=getattr(failure, "started_event_id", 0) if is_spent else 0,
            max_attempts=self._attempts_allowed,
            attempts=self._attempts,
        )

    def _resend(self, response: StatusResponse) -> Input:
        call = self._call
        retries, limit = call.retries, call.retries.maximum_attempts
        # Temporal's limit would also count attempts that only wait for an answer. So the activity
        # gets no limit, and the guard counts the sends against `max_sends`.
        is_counted = response.counts_sends or not limit
        header = CallHeader(
            call.name,
            operation=call.operation if call.is_recorded else "",
            max_sends=limit if is_counted else 0,
            attempts=self._attempts,
            progress=response.progress,
            age=workflow.time() - call.made_at if response.has_steps else 0,
        )
        left = self._time_left()
        return replace(
            call.input_with(header),
            args=call.args,
            schedule_to_close_timeout=None if left is None else max(left, timedelta(seconds=1)),
            retry_policy=replace(
                retries,
                initial_interval=self._interval(self._attempts + 1),
                maximum_interval=self._longest_interval,
                maximum_attempts=0 if is_counted else max(limit - self._attempts, 1),
            ),
        )

    def _note_attempts(self, failure: BaseException, allowed: int) -> None:
        cause, metadata = cause_of(failure), self._call.note_failure(failure)
        state = getattr(failure, "retry_state", RetryState.MAXIMUM_ATTEMPTS_REACHED)
        is_spent = state is RetryState.MAXIMUM_ATTEMPTS_REACHED
        made = self._attempts + (max(allowed, 1) if is_spent else 1)
        self._attempts = max(made, metadata.attempt if metadata else 0)
        if metadata and metadata.has_steps and isinstance(cause, ApplicationError):
            self._attempts = metadata.attempt  # It may have given its number back.
        if isinstance(cause, TimeoutError) and cause.failure:
            self._progress = pack(
                cause.failure.timeout_failure_info.last_heartbeat_details.payloads
            )
        elif metadata:
            self._progress = metadata.progress

    def _may_retry(self, failure: BaseException) -> bool:
        """Whether the retry policy and the time left allow a retry, the limit on attempts aside."""
        cause, state = cause_of(failure), getattr(failure, "retry_state", None)
        if isinstance(cause, ApplicationError):
            metadata = FailureMetadata.on(cause)
            is_final = cause.non_retryable and not (metadata and metadata.handed_back)
            is_listed = cause.type in (self._call.retries.non_retryable_error_types or ())
            if (is_final or is_listed) and not (metadata and metadata.waited):
                return False
        elif isinstance(cause, TimeoutError):
            is_listed = state is RetryState.NON_RETRYABLE_FAILURE
            if is_listed or cause.type is TimeoutType.SCHEDULE_TO_START:
                return False
        elif isinstance(cause, CancelledError):
            return False
        left = self._time_left()
        return left is None or left > self._backoff(failure)

    def _time_left(self) -> timedelta | None:
        limit = self._call.input.schedule_to_close_timeout
        return limit - timedelta(seconds=workflow.time() - self._call.made_at) if limit else None

    @property
    def _longest_interval(self) -> timedelta:
        return self._call.retries.maximum_interval or self._call.retries.initial_interval * 100

    def _interval(self, attempts: int) -> timedelta:
        first = self._call.retries.initial_interval or timedelta(seconds=1)
        growth = self._call.retries.backoff_coefficient ** min(attempts - 1, 100)
        return first * min(growth, self._longest_interval / first)

    def _backoff(self, failure: BaseException) -> timedelta:
        cause = cause_of(failure)
        asked = cause.next_retry_delay if isinstance(cause, ApplicationError) else None
        return asked or self._interval(self._attempts)

    def _decode(self, result: RawValue) -> Any:
        hint = self._call.input.ret_type
        converter = workflow.payload_converter()
        return converter.from_payloads([result.payload], [hint] if hint else None)[0]
