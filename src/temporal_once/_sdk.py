"""Every private name of Temporal's SDK that the library uses, and all that differs by its version.

A test names any private name that has moved.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError

if TYPE_CHECKING:
    from temporalio.worker import (
        Interceptor,
        StartActivityInput,
        Worker,
        WorkflowOutboundInterceptor,
    )

    EventGroup = workflow.EventGroup
else:
    # An SDK without event groups refuses the option `event_groups` by name.
    EventGroup = getattr(workflow, "EventGroup", object)

_DEFINITION = "__temporal_activity_definition"
_CLOSING = {
    f"{ending}_workflow_execution" for ending in ("complete", "fail", "cancel", "continue_as_new")
}


def workflow_name(workflow_class: object) -> str | None:
    """Return the workflow type of a class with `@workflow.defn`, and None for anything else."""
    is_class = isinstance(workflow_class, type)
    definition = workflow._Definition.from_class(workflow_class) if is_class else None  # type: ignore[arg-type]
    return definition.name if definition else None


def activity_name(function: object) -> str | None:
    """Return the name that `activity.defn` gave to the function, if it is an activity."""
    return getattr(getattr(function, _DEFINITION, None), "name", None)


def is_async(function: object) -> bool:
    return bool(getattr(function, _DEFINITION).is_async)


def argument_types(function: object) -> list[type] | None:
    """The annotations that `activity.defn` resolved, if every parameter has one."""
    types: list[type] | None = getattr(function, _DEFINITION).arg_types
    return types


def has_own_conversion(kind: type) -> bool:
    """Whether a decorator of the SDK has told the payload converter to treat this class apart."""
    return any("__temporal" in name for name in dir(kind))


def completes_async(error: BaseException | None) -> bool:
    """Whether this is what `activity.raise_complete_async` raises."""
    return isinstance(error, activity._CompleteAsyncError)


class Cancellation(NamedTuple):
    is_requested: Callable[[], bool]
    interrupt_thread: Callable[[], None]


def cancellation() -> Cancellation:
    """Return the means to see and to cause the current activity's cancellation.

    A thread is interrupted through the SDK, so that `shield_thread_cancel_exception` is respected.
    """
    context = activity._Context.current()

    def interrupt_thread() -> None:
        context.cancelled_event.set()
        if raiser := getattr(context.shield_thread_cancel_exception, "__self__", None):
            raiser.raise_in_thread(CancelledError)

    return Cancellation(context.cancelled_event.is_set, interrupt_thread)


def leave_decoding_to(first: Interceptor, worker: Worker, activities: Collection[str]) -> None:
    """Give these activities' arguments as `RawValue`s to an interceptor that precedes all others.

    The SDK decodes before any interceptor runs, and keeps neither the payloads nor the error.
    """
    inner: Any = worker._activity_worker
    inner._interceptors = [first, *inner._interceptors]
    for name in activities:
        definition = inner._activities[name]
        if types := definition.arg_types:
            raw = [RawValue] * len(types)
            inner._activities[name] = dataclasses.replace(definition, arg_types=raw)


@contextmanager
def shutdown_held_back(worker: Worker) -> Iterator[None]:
    """Keep the worker from reporting that it has shut down until this block ends.

    Before temporalio 1.35, leaving `async with worker` cancels whatever a plugin still does after
    that report, and then the caller too. Later versions wait for the plugin by themselves.
    """
    if hasattr(worker, "_async_context_exiting"):
        yield
        return
    shut_down: Any = worker._shutdown_complete_event
    report, shut_down.set = shut_down.set, lambda: None
    try:
        yield
    finally:
        report()


def _run() -> Any:
    return workflow._Runtime.current()


def run_attributes() -> dict[str, Any]:
    """Return a dict for state that lasts as long as the current workflow run is in memory."""
    attributes: dict[str, Any] = vars(_run())
    return attributes


def workflow_tasks() -> Collection[asyncio.Task[Any]]:
    """The run's unfinished tasks. `asyncio.all_tasks` would go through every other run's too."""
    tasks: Collection[asyncio.Task[Any]] = _run()._tasks
    return tasks


def workflow_info() -> workflow.Info:
    """Return what `workflow.info` does, even while interceptors are being set up, when it fails."""
    info: workflow.Info = _run()._info
    return info


def is_run_cancelled() -> bool:
    """Whether Temporal has asked to cancel this run. Only newer versions say so in public."""
    if hasattr(workflow, "cancellation_reason"):
        return workflow.cancellation_reason() is not None
    return bool(_run()._cancel_requested)


def patched(id: str) -> bool:
    """As `workflow.patched`, but the worker's `patch_activation_callback` cannot refuse it.

    That callback is for staging the user's own patches. A refusal of ours would end a call whose
    outcome is unknown.
    """
    run = _run()
    callback = getattr(run, "_patch_activation_callback", None)  # Older versions have none.
    run._patch_activation_callback = None
    try:
        return workflow.patched(id)
    finally:
        run._patch_activation_callback = callback


def outbound() -> WorkflowOutboundInterceptor:
    """Return the workflow's chain of outbound interceptors.

    `execute` starts its activities through the chain, because `workflow.start_activity` takes no
    headers, and the workflow's worker may not have the plugin to add them.
    """
    chain: WorkflowOutboundInterceptor = _run()._outbound
    return chain


def activity_input(activity: Any, **options: Any) -> StartActivityInput:
    """Return what `workflow.start_activity` would give the interceptors, and start nothing."""

    class Capture:
        def start_activity(self, input: StartActivityInput) -> StartActivityInput:
            return input

    run, chain = _run(), outbound()
    run._outbound = Capture()
    try:
        captured: Any = workflow.start_activity(activity, **options)
    finally:
        run._outbound = chain
    input: StartActivityInput = captured
    return input


def last_activity_number() -> int:
    """The SDK's number for the activity that was started last, which is its id by default."""
    number: int = _run()._curr_seqs["activity"]
    return number


def resumes_a_task(callback: object) -> bool:
    """Whether a done callback is that of an `await`, or of a `wait` or `wait_for` still waiting.

    The two names are private ones, of the SDK's `workflow.wait` and of asyncio's `wait_for`.
    """
    if isinstance(getattr(callback, "__self__", None), asyncio.Task):
        return True
    name = getattr(getattr(callback, "func", callback), "__name__", None)
    return name in ("_on_completion", "_release_waiter")


def has_completed(child: workflow.ChildWorkflowHandle[Any, Any]) -> bool:
    """Whether the child's result has arrived, even if its handle has yet to pass it on."""
    result: asyncio.Future[Any] = child._result_fut  # type: ignore[attr-defined]
    return result.done() and not result.cancelled() and result.exception() is None


def closing_check() -> Callable[[], bool]:
    """A function that says, in a later activation, whether this one has closed the run.

    The SDK reports a cancelled activity in an activation of its own, even after the run's last
    command. Temporal rejects the whole workflow task if that activation adds another.
    """
    run = _run()
    completion = run._current_completion

    def has_closed() -> bool:
        kinds = (command.WhichOneof("variant") for command in completion.successful.commands)
        return run._current_completion is not completion and not _CLOSING.isdisjoint(kinds)

    return has_closed


def scheduled_arguments(activity: str) -> Sequence[RawValue] | None:
    """Return the serialised arguments of the workflow's last command, if it starts this activity.

    This saves serialising them a second time for the status activity.
    """
    for command in _run()._current_completion.successful.commands[-1:]:
        for kind in ("schedule_activity", "schedule_local_activity"):
            if (
                command.HasField(kind)
                and (start := getattr(command, kind)).activity_type == activity
            ):
                # Copy the payloads, because the user's codec later encodes the command in place.
                return [
                    RawValue(Payload(metadata=p.metadata, data=p.data)) for p in start.arguments
                ]
    return None


def fail_workflow_on(is_fatal: Callable[[BaseException], bool]) -> None:
    """Have such an error fail the workflow if it goes uncaught, and not only its task."""
    run = _run()
    is_failure = run.workflow_is_failure_exception
    run.workflow_is_failure_exception = lambda error: is_failure(error) or is_fatal(error)
