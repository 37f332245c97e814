"""Runs a guarded activity until its outcome is known."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError

from temporal_once import _sdk
from temporal_once.workflow import failures
from temporal_once.workflow.call import Call
from temporal_once.workflow.cancellation import cancellation_check, is_being_cancelled
from temporal_once.workflow.settling import settle

Self = TypeVar("Self")
Arg = TypeVar("Arg")
Result = TypeVar("Result")

NO_ARG: Any = object()


class ActivityOptions(TypedDict, total=False):
    """The options of `execute_activity`, and `on_doubt`.

    The retry policy and the schedule-to-close timeout limit sending. They never cut short the
    asking that follows a send whose outcome is unknown.
    """

    task_queue: str | None
    schedule_to_close_timeout: timedelta | None
    schedule_to_start_timeout: timedelta | None
    start_to_close_timeout: timedelta | None
    heartbeat_timeout: timedelta | None
    retry_policy: RetryPolicy | None
    cancellation_type: workflow.ActivityCancellationType
    activity_id: str | None
    versioning_intent: workflow.VersioningIntent | None
    summary: str | None
    event_groups: Sequence[_sdk.EventGroup] | None
    priority: Priority
    on_doubt: Callable[[bool], object] | None
    """Called with True when the outcome has to be verified, and with False when that is over."""


@overload
async def execute(
    activity: Callable[[], Awaitable[Result]], **options: Unpack[ActivityOptions]
) -> Result: ...
@overload
async def execute(activity: Callable[[], Result], **options: Unpack[ActivityOptions]) -> Result: ...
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
    """Run an activity, and return its result or raise a definite failure.

    When an attempt ends without a known outcome, the status query runs as an activity of its own
    until the outcome is known. An unknown outcome is never raised; a cancellation is.
    """
    given: dict[str, Any] = {**options}
    on_doubt = given.pop("on_doubt", None)
    input = _sdk.activity_input(
        activity, args=arguments(arg, args), result_type=result_type, **given
    )
    call = Call(input, _sdk.outbound().start_activity, voids=True)
    call.on_doubt = on_doubt or call.on_doubt
    call.stop_if_cancelled = cancellation_check()
    task = asyncio.current_task()
    assert task is not None
    earlier_cancellations = task.cancelling()
    # A cancellation shows only when this task resumes, and the run may close before that.
    call.report_at_close_if(
        lambda: bool(task.cancelling()) or call.run.is_effect(call.activity, call.task_queue)
    )
    try:
        result = await _outcome(call)
    except (Exception, asyncio.CancelledError) as error:
        call.note_last_error(error)
        raise
    call.note_result()
    if task.cancelling() > earlier_cancellations:
        # The activity has succeeded despite a cancellation. If this task ends before that is taken
        # back, then whatever cancelled it, such as `gather`, may have thrown the result away.
        call.report_at_close_if(lambda: task.done() and task.cancelling() > earlier_cancellations)
    return result


async def _outcome(call: Call) -> Any:
    try:
        return await call.send()
    except ActivityError as error:
        if not _needs_settling(call, error):
            raise
        failure = error
    return await settle(call, failure)


def arguments(arg: Any, args: Sequence[Any]) -> Sequence[Any]:
    if arg is not NO_ARG and args:
        raise ValueError("Pass `arg` or `args`, not both.")
    return args if arg is NO_ARG else [arg]


def _needs_settling(call: Call, error: ActivityError) -> bool:
    metadata, run = call.note_failure(error), call.run
    if failures.is_cancellation(error):
        return call.decide("confirm-0", not is_being_cancelled())
    if failures.is_definite(error):
        return not call.is_outcome(error)
    if metadata:
        return True
    # A failure without the guard's metadata may still be a guarded activity's, such as a timeout.
    # So the status activity is asked, unless this worker runs the activity unguarded or no worker
    # ever started it.
    is_served_here = run.serves_unguarded(call.activity, call.task_queue)
    is_unsent = call.never_started(error) and not call.may_hide_an_attempt()
    if not run.decide("unguarded", is_served_here or is_unsent):
        return True
    if not is_served_here:
        call.note_given_up(error)
    call.report_given_up(error, is_wanted=not is_served_here)
    return False
