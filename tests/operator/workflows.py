from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from temporal_once.workflow import execute, watch

OPTIONS = {
    "start_to_close_timeout": timedelta(seconds=60),
    "retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=50)),
}


@workflow.defn(sandboxed=False)
class Plain:
    @workflow.run
    async def run(self, activity: str, order: dict) -> dict:
        return await workflow.execute_activity(activity, order, **OPTIONS)


@workflow.defn(sandboxed=False)
class Careful:
    @workflow.run
    async def run(self, activity: str, order: dict) -> dict:
        return await execute(activity, order, **OPTIONS)


@workflow.defn(sandboxed=False)
class OnceDelivered:
    @workflow.run
    async def run(self, activity: str, order: dict) -> dict:
        await (await watch("carrier", f"{order['order_id']}/parcel")).wait("delivered")
        return await execute(activity, order, **OPTIONS)
