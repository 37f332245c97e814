"""How the order's steps are run."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, TypedDict, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

T = TypeVar("T")


class Options(TypedDict):
    start_to_close_timeout: timedelta
    retry_policy: RetryPolicy


# No limit on attempts: a guarded step is safe to retry, and an outage should only delay an order.
STEP = Options(
    start_to_close_timeout=timedelta(seconds=10),
    retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=5)),
)


def cause_of(error: ActivityError) -> ApplicationError:
    return (
        error.cause if isinstance(error.cause, ApplicationError) else ApplicationError(str(error))
    )


async def stop(task: asyncio.Task[Any]) -> None:
    """One `cancel` may not do: a timed wait that ends at the same moment swallows it."""
    while task.cancel():
        with contextlib.suppress(TimeoutError):
            await workflow.wait_condition(task.done, timeout=timedelta(seconds=1))


async def hold_off_cancellation(work: Coroutine[Any, Any, T], on_cancel: Callable[[], None]) -> T:
    """Run `work` to its end. Temporal's cancellation calls `on_cancel` and interrupts nothing."""
    task = asyncio.create_task(work)
    while not task.done():
        try:
            await workflow.wait_condition(task.done)
        except asyncio.CancelledError:
            on_cancel()
    return task.result()
