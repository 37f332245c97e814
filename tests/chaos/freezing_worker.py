"""A worker for test_limit.py. With FREEZE set, it stops itself just before its request leaves."""

import asyncio
import os
import signal
from datetime import timedelta

import httpx
from temporalio import activity
from temporalio.worker import Worker

from temporal_once import Applied, NotFound, OncePlugin, current_operation, guarded, status_query
from worker import connect

provider = httpx.Client(base_url=os.environ["PROVIDER"], timeout=60)


@guarded(key="order")
@activity.defn
async def authorise(order: str) -> str:
    call = {"order": order, "item": "card", "reference": current_operation().id}
    if os.environ["FREEZE"]:
        print("freezing", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    # Blocking, as if the freeze had come after the last point at which a task can be cancelled.
    return provider.post("/v1/authorisation", json=call).json()["id"]  # noqa: ASYNC212


@status_query(authorise, absent_after=timedelta(seconds=float(os.environ["ABSENT_AFTER"])))
def find_authorisation(order: str):
    found = provider.get("/v1/authorisation", params={"reference": current_operation().id}).json()
    return Applied(found[0]["id"]) if found else NotFound()


async def main():
    await Worker(
        await connect(),
        task_queue=os.environ["QUEUE"],
        activities=[authorise],
        plugins=[OncePlugin(os.environ["DATABASE"], lease=timedelta(seconds=2), sweep_every=None)],
        max_concurrent_activities=1,  # so that a frozen worker has no poll open to take the retry
    ).run()


if __name__ == "__main__":
    asyncio.run(main())
