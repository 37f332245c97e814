"""Keeps a child workflow's result from being lost to a cancellation that comes with it.

If a child completes in the same workflow task in which its parent's wait is cancelled or times
out, Temporal's SDK raises the cancellation and drops the result. The parent would then go on as if
the child's effects had not happened. So the result is returned first, as it is for a guarded call,
and the cancellation is raised at the next wait.

Once `gather` or `wait_for` is cancelled, it throws any result away. The parent can only notice
that, and have the child's last effect reviewed.
"""

from collections.abc import Callable
from typing import Any

from temporalio import workflow

from temporal_once import _sdk
from temporal_once.workflow.cancellation import (
    DeferredCancellation,
    callbacks_of,
    cancelled_task_awaiting,
)
from temporal_once.workflow.run import Run


def keep_result_of(child: workflow.ChildWorkflowHandle[Any, Any]) -> None:
    cancel_child, cancellation = child.cancel, DeferredCancellation()
    is_kept = False

    def cancel(msg: Any | None = None) -> bool:
        nonlocal is_kept
        # When the SDK evicts a run from its cache, it cancels its tasks from outside the workflow.
        if not (workflow.in_workflow() and _sdk.has_completed(child)):
            return cancel_child(msg)
        run, waiter = Run.current(), cancelled_task_awaiting(child)
        if not is_kept:
            is_kept = waiter is not None and run.decide("child-result", True)
            if not is_kept:
                return cancel_child(msg)
            child.add_done_callback(
                lambda _: cancellation.deliver_at_next_wait(
                    lambda: run.decide("child-withdrawn", True)
                )
            )
        cancellation.note(waiter)
        return True

    child.cancel = cancel  # type: ignore[method-assign]


def hiding_check(
    child: workflow.ChildWorkflowHandle[Any, Any], *, but: object, on_cancel: Callable[[bool], None]
) -> Callable[[], bool]:
    """Return a function that says whether the code which cancelled the child will miss its result.

    `but` is a done callback of the library's own, which does not count as waiting for the child.
    `on_cancel` is called when a child that has ended is cancelled. It is told whether the canceller
    is passing on a cancellation of its own. Any other canceller is only tidying up.
    """
    cancel_child, cancellation = child.cancel, DeferredCancellation()

    def callbacks() -> list[object]:
        return [callback for callback in callbacks_of(child) if callback is not but]

    def cancel(msg: Any | None = None) -> bool:
        if workflow.in_workflow():
            cancellation.note(cancelled_task_awaiting(child), callbacks())
            # The child may have ended already, with its result still on the way to that code.
            if child.done():
                on_cancel(cancellation.was_passed_on())
        return cancel_child(msg)

    child.cancel = cancel  # type: ignore[method-assign]
    return lambda: cancellation.may_hide_result(callbacks())
