"""Keeps a cancellation from being lost."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


def cancellation_check() -> Callable[[], None]:
    """A function that raises if this task has been cancelled since now.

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
    """A future's done callback, and the task that it wakes if it is a task's own."""

    callback: Callable[[Any], object]
    task: asyncio.Task[Any] | None
    cancellations: int

    @classmethod
    def of(cls, callback: Callable[[Any], object]) -> "Waiter":
        task = _task_woken_by(callback)
        return cls(callback, task, task.cancelling() if task else 0)


def waiters_above(waiters: Sequence[Waiter]) -> list[asyncio.Task[Any]]:
    """The tasks that have passed their cancellation down to a future, the innermost first."""
    tasks = [w.task for w in waiters if w.task and w.task.cancelling() > w.cancellations][:1]
    for task in tasks:
        callbacks = getattr(task, "_callbacks", None) or ()  # asyncio has no public way to ask
        above = (_task_woken_by(callback) for callback, _ in callbacks)
        tasks += [waiting for waiting in above if waiting and waiting.cancelling()][:1]
    return tasks


def cancel_at_next_wait(tasks: Sequence[asyncio.Task[Any]]) -> None:
    """Cancel the innermost task that waits again, once each has taken the result that it is due."""

    def cancel() -> None:
        if tasks[0].done():
            cancel_at_next_wait(tasks[1:])
        else:
            tasks[0].uncancel()
            tasks[0].cancel()

    # Not before the task has resumed, and whatever it starts has begun. An activity that is
    # cancelled sooner raises a bare `CancelledError`, which `except ActivityError` would miss.
    if tasks:
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, loop.call_soon, cancel)


def _task_woken_by(callback: object) -> asyncio.Task[Any] | None:
    task = getattr(callback, "__self__", None)
    return task if isinstance(task, asyncio.Task) else None
