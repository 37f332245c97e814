"""Runs a guarded activity until its outcome is known."""

import asyncio
import dataclasses
import typing
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

from temporalio import workflow
from temporalio.common import Priority, RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError

from temporal_once import _sdk, errors
from temporal_once._rules.messages import HEARTBEAT_TIMEOUT, WAKE_SIGNAL
from temporal_once.workflow.cancellation import cancellation_check
from temporal_once.workflow.protocol import Verdict, status_activity

Self = TypeVar("Self")
Arg = TypeVar("Arg")
Result = TypeVar("Result")

NO_ARG: Any = object()
_STATUS_TIMEOUT = timedelta(minutes=2)
_STATUS_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=30))
# The guard raises these only on the store's word, or before any effect. Asking would add nothing.
_DEFINITE = (
    errors.Declined,
    errors.Voided,
    errors.Undone,
    errors.NothingToUndo,
    errors.ResultUnavailable,
    errors.RequestMismatch,
    errors.OperationConflict,
    errors.InvalidRequest,
)


class ActivityOptions(TypedDict, total=False):
    """As for `execute_activity`, but the retry policy and schedule-to-close limit only sends."""

    task_queue: str | None
    schedule_to_close_timeout: timedelta | None
    schedule_to_start_timeout: timedelta | None
    start_to_close_timeout: timedelta | None
    heartbeat_timeout: timedelta | None
    retry_policy: RetryPolicy | None
    cancellation_type: workflow.ActivityCancellationType
    summary: str | None
    priority: Priority
    on_doubt: Callable[[bool], object] | None
    """Called with True when the outcome has to be verified, and with False when that is over."""


@overload
async def execute(
    activity: Callable[[Arg], Awaitable[Result]], arg: Arg, **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(
    activity: Callable[[Self, Arg], Awaitable[Result]], arg: Arg, **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(
    activity: Callable[[Arg], Result], arg: Arg, **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(
    activity: Callable[[Self, Arg], Result], arg: Arg, **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(
    activity: Callable[..., Awaitable[Result]],
    *,
    args: Sequence[Any],
    **options: Unpack[ActivityOptions],
) -> Result: ...
@overload
async def execute(
    activity: Callable[..., Result], *, args: Sequence[Any], **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(
    activity: str,
    arg: Any = ...,
    *,
    args: Sequence[Any] = ...,
    result_type: type | None = None,
    **options: Unpack[ActivityOptions],
) -> Any: ...
async def execute(
    activity: Callable[..., Any] | str,
    arg: Any = NO_ARG,
    *,
    args: Sequence[Any] = (),
    result_type: type | None = None,
    **options: Unpack[ActivityOptions],
) -> Any:
    """Run a guarded activity, and return its result or raise a definite failure.

    When an attempt ends without a known outcome, the status query runs as an activity of its own
    until the outcome is known. An unknown outcome is never raised; a cancellation is.
    """
    if arg is not NO_ARG and args:
        raise ValueError("Pass `arg` or `args`, not both.")
    execution = _Execution(activity, args if arg is NO_ARG else [arg], result_type, options)
    return await execution.run()


def failed_with(error: BaseException, *kinds: type[BaseException]) -> bool:
    """Whether an activity's failure is one of these, such as `Declined` or one of `declined_on`."""
    cause = error.cause if isinstance(error, ActivityError) else error
    return isinstance(cause, ApplicationError) and cause.type in [kind.__name__ for kind in kinds]


class _Execution:
    def __init__(
        self,
        activity: Callable[..., Any] | str,
        args: Sequence[Any],
        result_type: type | None,
        options: ActivityOptions,
    ) -> None:
        name = activity if isinstance(activity, str) else _sdk.activity_name(activity)
        if name is None:
            raise TypeError(f"{activity!r} is not an activity. Decorate it with @activity.defn.")
        self._activity, self._name, self._args, self._result_type = (
            activity,
            name,
            args,
            result_type,
        )
        self._options: dict[str, Any] = {"heartbeat_timeout": HEARTBEAT_TIMEOUT, **options}
        self._on_doubt = self._options.pop("on_doubt", None) or (lambda doubting: None)
        self._retries: RetryPolicy = self._options.pop("retry_policy", None) or RetryPolicy()
        limit = self._options.pop("schedule_to_close_timeout", None)
        self._last_send_at = limit and workflow.now() + limit
        self._sends = 0
        self._stop_if_cancelled = cancellation_check()

    async def run(self) -> Any:
        while True:
            try:
                return await self._send()
            except ActivityError as error:
                if isinstance(error.cause, CancelledError) or failed_with(error, *_DEFINITE):
                    raise
                failure = error
            self._on_doubt(True)
            try:
                verdict = await self._verify(failure)
            finally:
                self._on_doubt(False)
            if isinstance(verdict, RawValue):
                return self._decode(verdict)
            if verdict.next == "send":
                await workflow.sleep(self._backoff(failure), summary=f"Retry {self._name}")

    async def _send(self) -> Any:
        self._stop_if_cancelled()
        self._sends += 1
        self._sent_at = workflow.now()
        left = self._last_send_at and max(self._last_send_at - workflow.now(), timedelta(seconds=1))
        # One attempt at a time, so that each fault comes back here and its query shows in history.
        return await workflow.execute_activity(
            typing.cast(str, self._activity),
            args=self._args,
            result_type=self._result_type,
            schedule_to_close_timeout=left,
            retry_policy=dataclasses.replace(self._retries, maximum_attempts=1),
            **self._options,
        )

    async def _verify(self, failure: ActivityError) -> RawValue | Verdict:
        """The store is asked, not the error: a timeout says nothing, and any error may hide one."""
        wake_ups = _wake_ups()
        while True:
            self._stop_if_cancelled()
            before = wake_ups.copy()
            answer = await self._ask(failure)
            verdict = Verdict.within(answer)
            if verdict is None or verdict.next != "wait":
                return verdict or answer
            self._stop_if_cancelled()
            with suppress(asyncio.TimeoutError):
                await workflow.wait_condition(
                    lambda id=verdict.operation, before=before: wake_ups[id] > before[id],  # type: ignore[misc]
                    timeout=max(verdict.seconds, 0.01),
                    timeout_summary=f"Verify {self._name}",
                )

    async def _ask(self, failure: ActivityError) -> RawValue:
        age = (workflow.now() - self._sent_at).total_seconds()
        try:
            answer: RawValue = await workflow.execute_activity(
                status_activity(self._name),
                args=[{"may_send": self._may_send(failure), "age": age}, *self._args],
                result_type=RawValue,
                task_queue=self._options.get("task_queue"),
                priority=self._options.get("priority", Priority.default),
                start_to_close_timeout=_STATUS_TIMEOUT,
                heartbeat_timeout=self._options["heartbeat_timeout"],
                retry_policy=_STATUS_RETRIES,
            )
        except ActivityError as error:
            if error.cause and failed_with(error, errors.Voided):
                # Say why the last send did not get through. Temporal re-raises the stored failure.
                error.cause.__cause__ = failure.cause
                if error.failure and failure.failure:
                    error.failure.cause.cause.CopyFrom(failure.failure.cause)
            raise
        return answer

    def _may_send(self, failure: ActivityError) -> bool:
        cause, retries = failure.cause, self._retries
        if isinstance(cause, ApplicationError) and (
            cause.non_retryable or cause.type in (retries.non_retryable_error_types or ())
        ):
            return False
        if self._last_send_at and workflow.now() + self._backoff(failure) >= self._last_send_at:
            return False
        return not 0 < retries.maximum_attempts <= self._sends

    def _backoff(self, failure: ActivityError) -> timedelta:
        if isinstance(failure.cause, ApplicationError) and failure.cause.next_retry_delay:
            return failure.cause.next_retry_delay
        retries = self._retries
        longest = retries.maximum_interval or retries.initial_interval * 100
        growth = retries.backoff_coefficient ** min(self._sends - 1, 100)
        return retries.initial_interval * min(growth, longest / retries.initial_interval)

    def _decode(self, result: RawValue) -> Any:
        hint = self._result_type
        if hint is None and not isinstance(self._activity, str):
            hint = _sdk.result_type(self._activity)
        converter = workflow.payload_converter()
        return converter.from_payloads([result.payload], [hint] if hint else None)[0]


def _wake_ups() -> Counter[str]:
    """How often each operation has woken this run. The count lives on the run's signal handler."""
    handler = workflow.get_signal_handler(WAKE_SIGNAL)
    if handler is None:
        counts: Counter[str] = Counter()

        def wake(operation: str) -> None:
            counts[operation] += 1

        vars(wake)["counts"] = counts
        workflow.set_signal_handler(WAKE_SIGNAL, handler := wake)
    found: Counter[str] = vars(handler)["counts"]
    return found
