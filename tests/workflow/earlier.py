"""Workflows whose histories were recorded with format 1, each where today's library differs."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_once import Declined
from temporal_once.workflow import Saga, execute, failed_with


def options(attempts):
    policy = RetryPolicy(timedelta(milliseconds=100), maximum_attempts=attempts)
    return {"start_to_close_timeout": timedelta(seconds=10), "retry_policy": policy}


@workflow.defn(sandboxed=False)
class Earlier:
    @workflow.run
    async def run(self, case: str) -> None:
        self.order = case
        try:
            await getattr(self, case)()
        except ActivityError as error:
            await self.plain("mail" if failed_with(error, Declined) else "ship")
        except (ApplicationError, LookupError):
            await self.plain("ship")

    def plain(self, step):
        return workflow.execute_activity(step, self.order, **options(1))

    async def plain_call_in_doubt(self):
        await self.plain("charge")

    async def plain_call_cancelled(self):
        await self.plain("charge")

    async def local_call_in_doubt(self):
        await workflow.execute_local_activity("charge", self.order, **options(1))

    async def nothing_to_undo(self):
        with contextlib.suppress(ActivityError):
            await self.plain("charge")
        await self.plain("void")

    async def declined_on(self):
        await execute("charge", self.order, **options(0))

    async def branches_sent_three_times(self):
        await asyncio.gather(*(execute(s, self.order, **options(3)) for s in ("charge", "ship")))

    async def saga_with_a_caught_bug(self):
        async with Saga(**options(0)) as saga:
            await saga.step("charge", self.order, undo="void")
            raise LookupError

    async def saga_with_steps_left_over(self):
        async def branch():
            await saga.step("ship", self.order)
            await workflow.sleep(1)
            await saga.step("mail", self.order)

        with contextlib.suppress(ActivityError):
            async with Saga(**options(0)) as saga:
                going_on = asyncio.create_task(branch())
                await saga.step("charge", self.order, undo="void")
        await going_on
