"""Two apps in plain Temporal style. Nothing in their workflows knows of the guard."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

OPTIONS = {
    "start_to_close_timeout": timedelta(seconds=8),
    "retry_policy": RetryPolicy(
        timedelta(milliseconds=100), maximum_attempts=3, non_retryable_error_types=["Refused"]
    ),
}
UNDOS = {"reserve": "release", "charge": "void", "ship": "recall"}


@workflow.defn
class Transfer:
    @workflow.run
    async def run(self, id: str) -> None:
        await workflow.execute_activity("withdraw", id, **OPTIONS)
        try:
            await workflow.execute_activity("deposit", id, **OPTIONS)
        except ActivityError:
            await workflow.execute_activity("refund", id, **OPTIONS)
            raise


@workflow.defn
class Order:
    @workflow.run
    async def run(self, id: str) -> None:
        compensations = []

        async def compensate():
            for undo in reversed(compensations):
                await workflow.execute_activity(undo, id, **OPTIONS)

        try:
            for step, undo in UNDOS.items():
                compensations.append(undo)
                await workflow.execute_activity(step, id, **OPTIONS)
            await workflow.execute_activity("confirm", id, **OPTIONS)
        except (ActivityError, asyncio.CancelledError):
            compensating = asyncio.create_task(compensate())
            while not compensating.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(compensating)
            raise


@workflow.defn
class Branches:
    """The order of its later activities shows the order in which its branches woke."""

    @workflow.run
    async def run(self, id: str) -> None:
        def start(step):
            return workflow.start_activity(step, id, **OPTIONS)

        later = []

        async def then(step, wait):
            with contextlib.suppress(ActivityError):
                await wait
            later.append(start(step))

        async def is_done(handle):
            await handle
            later.append(start("ship" if other.done() else "recall"))

        first, other = start("withdraw"), start("reserve")
        first.add_done_callback(lambda _: later.append(start("release")))
        await asyncio.gather(
            then(
                "deposit", asyncio.create_task(workflow.execute_activity("charge", id, **OPTIONS))
            ),
            then("refund", other),
            then("void", workflow.wait([first, other])),
            then("charge", workflow.sleep(0.2)),
            then("reserve", asyncio.gather(first, other)),
            then("withdraw", asyncio.wait_for(start("ship"), 600)),
            is_done(first),
        )
        await asyncio.gather(*later, return_exceptions=True)
