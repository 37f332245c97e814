"""Takes a call from its first fault to a known outcome, for `execute` and plain calls alike.

However long an outage lasts, the history shows one status query, one more that waits on Temporal's
retries, one more send on Temporal's retries, and the same two queries again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.converter import ActivitySerializationContext, WithSerializationContext
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    FailureError,
    RetryState,
    TimeoutError,
    TimeoutType,
)
from temporalio.worker import StartActivityInput, StartLocalActivityInput

from temporal_once import _sdk, errors
from temporal_once._rules.marks import Mark
from temporal_once._rules.messages import HEARTBEAT_TIMEOUT
from temporal_once.workflow import failures
from temporal_once.workflow.failures import cause_of, failed_with
from temporal_once.workflow.protocol import Question, Terms, Verdict, pack, status_activity
from temporal_once.workflow.run import Run

T = TypeVar("T")
Input = StartActivityInput | StartLocalActivityInput

_STATUS_TIMEOUT = timedelta(minutes=2)
_LONGEST_STATUS_BACKOFF = timedelta(seconds=30)


def serialized(activity: str, args: Sequence[Any], task_queue: str | None) -> list[RawValue]:
    """Arguments as Temporal would serialise them now, out of reach of later changes."""
    converter, info = workflow.payload_converter(), workflow.info()
    if isinstance(converter, WithSerializationContext):
        converter = converter.with_context(
            ActivitySerializationContext(
                namespace=info.namespace,
                workflow_id=info.workflow_id,
                workflow_type=info.workflow_type,
                activity_id=None,
                activity_type=activity,
                activity_task_queue=task_queue or info.task_queue,
                is_local=False,
            )
        )
    return [RawValue(payload) for payload in converter.to_payloads(args)]


class Call:
    """One call of an activity that may be guarded.

    With `voids`, a call that runs out of sends closes its key and raises `Voided`. Without, it
    fences its own stragglers and raises its last error.
    """

    def __init__(
        self, input: Input, start: Callable[[Any], asyncio.Future[Any]], *, voids: bool
    ) -> None:
        self.run = Run.current()
        self.activity = input.activity
        self.task_queue: str | None = getattr(input, "task_queue", None)
        self.on_doubt: Callable[[bool], object] = lambda doubting: None
        self.stop_if_cancelled: Callable[[], None] = lambda: None
        self.cancelled = False
        self._input, self._start, self._voids = input, start, voids
        self._made_at = self._sent_at = workflow.time()
        self._name = self._operation = self._progress = ""
        self._is_marked = self._is_recorded = False
        self._attempts = 0
        self._token = object()  # stands for the call without keeping its arguments in memory
        self._interruptible: asyncio.Task[Any] | None = None

    def send(self) -> asyncio.Future[Any]:
        """Start the first activity, which has the caller's own retry policy."""
        input = self._input
        # A chosen activity id can be used again, and a local one changes between attempts.
        if self._voids or input.activity_id or isinstance(input, StartLocalActivityInput):
            self._name = self.run.next_name("call")
            input = self._with(Terms(self._name, hand_back=self._voids))
        handle = self._start(input)
        self._args = _sdk.scheduled_arguments(self.activity) or serialized(
            self.activity, input.args, self.task_queue
        )
        self.run.without_result[self._token] = self.activity, ""
        return handle

    def note_result(self) -> None:
        self.run.without_result.pop(self._token, None)

    def note_failure(self, failure: BaseException) -> Mark | None:
        mark = Mark.on(cause_of(failure))
        if mark is None or mark.activity != self.activity:
            return None
        self._is_marked = True
        if mark.operation and not mark.undoes:
            self._note_operation(mark.operation)
        return mark

    def cancel(self) -> None:
        """Send no more. `settle` goes on until the outcome is known."""
        self.cancelled = True
        if self._interruptible:
            self._interruptible.cancel()

    def accepts_doubt(self, failure: BaseException) -> bool:
        """Whether a plain call has asked to be told of an unknown outcome."""
        listed = self._retries.non_retryable_error_types or ()
        return (
            not self._voids
            and errors.OutcomeUnknown.__name__ in listed
            and failed_with(failure, errors.OutcomeUnknown)
        )

    async def settle(self, failure: BaseException) -> Any:
        """Return the result or raise a definite failure. `failure` is the first activity's."""
        self._name = self._name or getattr(failure, "activity_id", "") or "unsent"
        attempts_allowed = self._retries.maximum_attempts
        while True:
            self._note_attempts(failure, attempts_allowed)
            self.on_doubt(True)
            try:
                verdict = await self._verify(failure)
            finally:
                self.on_doubt(False)
            if isinstance(verdict, RawValue):
                return self._decode(verdict)
            if verdict.next == "give up":
                raise failures.not_applied(failure, self.activity)
            try:
                if verdict.next == "send":
                    pause = self._backoff(failure)
                    await self._unless_cancelled(
                        workflow.sleep(pause, summary=f"Retry {self.activity}")
                    )
                resend = self._resend(verdict)
                attempts_allowed = (resend.retry_policy or self._retries).maximum_attempts
                self.stop_if_cancelled()
                self._sent_at = workflow.time()
                return await self._unless_cancelled(self._start(resend))
            except asyncio.CancelledError:
                if not self.cancelled:
                    raise
            except FailureError as error:
                self.note_failure(error)
                is_ours_to_raise = failures.is_cancellation(error) and not self.cancelled
                if is_ours_to_raise or failures.is_definite(error) or self.accepts_doubt(error):
                    raise
                failure = error

    async def _unless_cancelled(self, wait: Awaitable[T]) -> T:
        self._interruptible = asyncio.current_task()
        try:
            return await wait
        finally:
            self._interruptible = None

    async def _verify(self, failure: BaseException) -> RawValue | Verdict:
        """The store is asked, not the error: a timeout says nothing, and any error may hide one."""
        wake_ups = self.run.wake_ups()
        held = ""
        while True:
            self.stop_if_cancelled()
            before, question = wake_ups.copy(), self._question(failure, held)

            def is_woken(operation: str, before: Any = before) -> bool:
                return bool(wake_ups[operation] > before[operation])

            answer = await self._ask(question, failure, is_woken)
            if answer is None:
                continue
            if (verdict := Verdict.within(answer)) is None:
                return answer
            self._is_marked, self._is_recorded = True, verdict.recorded
            if verdict.recorded:
                self._note_operation(verdict.operation)
            held = verdict.operation if verdict.next == "hold" else ""
            if verdict.next == "wait":
                self.stop_if_cancelled()
                with suppress(asyncio.TimeoutError):
                    await workflow.wait_condition(
                        lambda id=verdict.operation: is_woken(id),  # type: ignore[misc]
                        timeout=max(verdict.seconds, 0.01),
                        timeout_summary=f"Verify {self.activity}",
                    )
            elif not (held or (self.cancelled and verdict.next == "send")):
                return verdict

    async def _ask(
        self, question: Question, failure: BaseException, is_woken: Callable[[str], bool]
    ) -> RawValue | None:
        """None if it has to be asked again."""
        by_id = question.hold or self._is_recorded
        asking = self._start(self._status(question, () if by_id else self._args))
        try:
            if question.hold:
                # Nobody awaits it once it is cut short, and asyncio would log its error.
                asking.add_done_callback(lambda _: asking.cancelled() or asking.exception())
                try:
                    await workflow.wait_condition(
                        lambda: asking.done() or is_woken(question.operation)
                    )
                finally:
                    is_cut_short = asking.cancel()
                if is_cut_short:
                    return None
            answer: RawValue = await asking
        except FailureError as error:
            if failures.is_cancellation(error):
                raise
            if not self._is_an_answer(error, by_id) and self.run.decide("ask", True):
                await workflow.sleep(_LONGEST_STATUS_BACKOFF)
                return None
            raise self._as_own(error, failure)  # noqa: B904 (its cause is set already)
        return answer

    def _is_an_answer(self, error: FailureError, by_id: bool) -> bool:
        """A workflow's reset can fail the status activity too, and so can an interceptor."""
        if self.note_failure(error):
            return True
        if by_id:  # a worker of format 1 took it, and cannot do without the request
            return False
        is_raised = isinstance(cause_of(error), ApplicationError)
        return failures.is_definite(error) or (is_raised and not self._is_marked)

    def _as_own(self, error: FailureError, failure: BaseException) -> BaseException:
        """The status activity's failure as the call's."""
        cause = cause_of(error) or error
        if isinstance(cause, ApplicationError):
            if cause.type == failures.NOT_REGISTERED:  # so the activity is not guarded
                return failure
            if failed_with(cause, errors.Voided) and isinstance(failure, ActivityError):
                # Say why the last send did not get through.
                cause.__cause__ = failure.cause
                if cause.failure and failure.failure:
                    cause.failure.cause.CopyFrom(failure.failure.cause)
        return failures.caused_by(failure if isinstance(failure, FailureError) else error, cause)

    def _question(self, failure: BaseException, held: str) -> Question:
        limit = self._retries.maximum_attempts
        may_retry = not self.cancelled and self._may_retry(failure)
        return Question(
            may_send=may_retry and not 0 < limit <= self._attempts,
            age=workflow.time() - self._sent_at,
            call=self._name,
            max_sends=limit if may_retry else 0,
            voids=self._voids,
            operation=held or self._operation,
            hold=bool(held),
            progress=self._progress,
        )

    def _status(self, question: Question, args: Sequence[RawValue]) -> Input:
        retries = RetryPolicy(
            maximum_interval=_LONGEST_STATUS_BACKOFF,
            non_retryable_error_types=None if self._is_marked else [failures.NOT_REGISTERED],
        )
        status = replace(
            self._with(Terms(self._name)),
            activity=status_activity(self.activity),
            args=[question._asdict(), *args],
            activity_id=None,
            schedule_to_close_timeout=None,
            schedule_to_start_timeout=None,
            start_to_close_timeout=_STATUS_TIMEOUT,
            retry_policy=retries,
            cancellation_type=workflow.ActivityCancellationType.TRY_CANCEL,
            summary=None,
            arg_types=None,
            ret_type=RawValue,
        )
        if isinstance(status, StartActivityInput):
            status.heartbeat_timeout = status.heartbeat_timeout or HEARTBEAT_TIMEOUT
        return status

    def _resend(self, verdict: Verdict) -> Input:
        retries, limit = self._retries, self._retries.maximum_attempts
        # Temporal would count the attempts that only wait, so the guard does the counting.
        is_counted = verdict.counts_sends or not limit
        terms = Terms(
            self._name,
            operation=self._operation if self._is_recorded else "",
            max_sends=limit if is_counted else 0,
            attempts=self._attempts,
            progress=verdict.progress,
        )
        left = self._time_left()
        return replace(
            self._with(terms),
            args=self._args,
            schedule_to_close_timeout=None if left is None else max(left, timedelta(seconds=1)),
            retry_policy=replace(
                retries,
                initial_interval=self._interval(self._attempts + 1),
                maximum_interval=self._longest_interval,
                maximum_attempts=0 if is_counted else max(limit - self._attempts, 1),
            ),
        )

    def _with(self, terms: Terms) -> Input:
        return replace(self._input, headers={**self._input.headers, **terms.as_header()})

    def _note_operation(self, operation: str) -> None:
        self._operation = operation
        self.run.without_result[self._token] = self.activity, operation

    def _note_attempts(self, failure: BaseException, allowed: int) -> None:
        cause, mark = cause_of(failure), self.note_failure(failure)
        state = getattr(failure, "retry_state", RetryState.MAXIMUM_ATTEMPTS_REACHED)
        is_spent = state is RetryState.MAXIMUM_ATTEMPTS_REACHED
        made = self._attempts + (max(allowed, 1) if is_spent else 1)
        self._attempts = max(made, mark.attempt if mark else 0)
        if isinstance(cause, TimeoutError) and cause.failure:
            self._progress = pack(
                cause.failure.timeout_failure_info.last_heartbeat_details.payloads
            )
        elif mark:
            self._progress = mark.progress

    def _may_retry(self, failure: BaseException) -> bool:
        """Whatever the number of attempts."""
        cause = cause_of(failure)
        if isinstance(cause, ApplicationError):
            mark = Mark.on(cause)
            is_final = cause.non_retryable and not (mark and mark.handed_back)
            if is_final or cause.type in (self._retries.non_retryable_error_types or ()):
                return False
        elif isinstance(cause, TimeoutError):
            is_listed = getattr(failure, "retry_state", None) is RetryState.NON_RETRYABLE_FAILURE
            if is_listed or cause.type is TimeoutType.SCHEDULE_TO_START:
                return False
        elif isinstance(cause, CancelledError):
            return False
        left = self._time_left()
        return left is None or left > self._backoff(failure)

    def _time_left(self) -> timedelta | None:
        limit = self._input.schedule_to_close_timeout
        return limit - timedelta(seconds=workflow.time() - self._made_at) if limit else None

    @property
    def _retries(self) -> RetryPolicy:
        return self._input.retry_policy or RetryPolicy()

    @property
    def _longest_interval(self) -> timedelta:
        return self._retries.maximum_interval or self._retries.initial_interval * 100

    def _interval(self, attempts: int) -> timedelta:
        first = self._retries.initial_interval or timedelta(seconds=1)
        growth = self._retries.backoff_coefficient ** min(attempts - 1, 100)
        return first * min(growth, self._longest_interval / first)

    def _backoff(self, failure: BaseException) -> timedelta:
        cause = cause_of(failure)
        asked = cause.next_retry_delay if isinstance(cause, ApplicationError) else None
        return asked or self._interval(self._attempts)

    def _decode(self, result: RawValue) -> Any:
        hint = self._input.ret_type
        converter = workflow.payload_converter()
        return converter.from_payloads([result.payload], [hint] if hint else None)[0]
