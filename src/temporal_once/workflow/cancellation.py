"""Keeps a waiting loop from outliving its cancellation."""

import asyncio
from collections.abc import Callable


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
