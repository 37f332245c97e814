"""Lets a cancelled call return its result first, without the cancellation being lost.

asyncio has no public way to ask which task waits for which, so this module reads the private
attributes `_callbacks`, `_fut_waiter` and `_children`.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from temporal_once import _sdk


def is_being_cancelled() -> bool:
    """Whether the current task is being cancelled, which would explain a cancelled activity."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def cancellation_check() -> Callable[[], None]:
    """Return a function that raises if the current task has been cancelled since this call.

    A wait or an activity that ends in the same workflow task as a cancellation returns normally,
    and a loop around it would go on for ever.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()

    def check() -> None:
        if task.cancelling() > before:
            raise asyncio.CancelledError

    return check


class Waiter(NamedTuple):
    """Something that waits for a call's handle: a task that awaits it, or any other callback."""

    callback: Callable[[Any], object]
    cancellations: int
    """How often the waiting task had been cancelled when it began to wait."""


def cancelled_waiter(waiters: Sequence[Waiter]) -> asyncio.Task[Any] | None:
    """Find the task that awaits the handle and has been cancelled since it began to wait."""
    for waiter in waiters:
        task = _task_woken_by(waiter.callback)
        if task and task.cancelling() > waiter.cancellations:
            return task
    return None


def cancelled_task_awaiting(future: asyncio.Future[Any]) -> asyncio.Task[Any] | None:
    """Find the task that awaits one of the SDK's own futures and is being cancelled."""
    tasks = (task for task in _sdk.workflow_tasks() if task.cancelling())
    awaiting = [task for task in tasks if getattr(task, "_fut_waiter", None) is future]
    # The SDK keeps its tasks in a set, so a choice among several could differ on replay.
    return awaiting[0] if len(awaiting) == 1 else None


def _chain_from(innermost: asyncio.Task[Any] | None) -> list[asyncio.Task[Any]]:
    """List a cancelled task, then the cancelled task that awaits it, and so on outwards."""
    tasks = [innermost] if innermost else []
    for task in tasks:
        above = map(_task_woken_by, callbacks_of(task))
        tasks += [waiting for waiting in above if waiting and waiting.cancelling()][:1]
    return tasks


class DeferredCancellation:
    """A cancellation that was held back so that a call could return, and must still be raised."""

    def __init__(self) -> None:
        self._tasks: Sequence[asyncio.Task[Any]] = ()
        self._earlier: dict[asyncio.Task[Any], int] = {}
        """For each of those tasks, how often it had been cancelled before this cancellation."""
        self._cancellers: set[asyncio.Task[Any]] = set()
        self._gatherers: set[asyncio.Task[Any]] = set()
        self._has_other_readers = False

    def note(self, waiter: asyncio.Task[Any] | None, callbacks: Sequence[object] = ()) -> None:
        """Remember which tasks the cancellation came through. Call it from within `cancel`.

        `callbacks` are the done callbacks of what is being cancelled.
        """
        self._tasks = _chain_from(waiter) or self._tasks
        outermost = callbacks_of(self._tasks[-1]) if self._tasks else callbacks
        self._has_other_readers |= not all(map(_sdk.resumes_a_task, outermost))
        for task in self._tasks:
            self._earlier.setdefault(task, task.cancelling() - 1)
        if canceller := asyncio.current_task():
            self._cancellers.add(canceller)
        self._gatherers.update(filter(_is_cancelling_a_gather, _sdk.workflow_tasks()))

    def may_hide_result(self, waiters: Sequence[object]) -> bool:
        """Whether the code that cancelled the call may never see the result that it now has.

        The result counts as seen only if it goes straight back to a task that waits for it. What
        else may wait, such as `gather` or a task group, throws results away after a cancellation or
        a failure. A task that has cancelled the call, or a task around it, may also have stopped
        waiting for it.
        """
        if self._has_other_readers or self.was_passed_on():
            return True
        is_awaited = callbacks_of(self._tasks[-1]) if self._tasks else waiters
        return bool(self._cancellers.difference(self._tasks)) and not is_awaited

    def was_passed_on(self) -> bool:
        """Whether a task that is itself being cancelled, as in `wait_for`, cancelled the call."""
        indirect = (self._cancellers | self._gatherers).difference(self._tasks)
        return any(task.cancelling() for task in indirect)

    def deliver_at_next_wait(self, may_drop: Callable[[], bool]) -> None:
        """Let the waiting tasks take the result, then cancel the innermost that has not finished.

        The cancellation may have been withdrawn by then, as `asyncio.timeout` does when its block
        ends. It is then dropped, if `may_drop` agrees. Histories of release 0.2.0 do not agree.
        """

        def deliver() -> None:
            task, *self._tasks = self._tasks
            if task.done():
                self.deliver_at_next_wait(may_drop)
            elif task.cancelling() > self._earlier[task] or not may_drop():
                task.uncancel()
                task.cancel()

        # Three turns of the loop let the task resume, and let the next activity that it starts
        # begin. An activity that is cancelled sooner raises a bare `CancelledError`, which the
        # user's `except ActivityError` would miss.
        if self._tasks:
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, loop.call_soon, deliver)


def _task_woken_by(callback: object) -> asyncio.Task[Any] | None:
    task = getattr(callback, "__self__", None)
    return task if isinstance(task, asyncio.Task) else None


def callbacks_of(task: asyncio.Task[Any]) -> list[object]:
    """List the task's done callbacks, except the one by which the SDK keeps track of it."""
    callbacks = (callback for callback, _ in getattr(task, "_callbacks", None) or ())
    live = _sdk.workflow_tasks()
    return [each for each in callbacks if getattr(each, "__self__", None) is not live]


def _is_cancelling_a_gather(task: asyncio.Task[Any]) -> bool:
    return bool(task.cancelling()) and hasattr(getattr(task, "_fut_waiter", None), "_children")
