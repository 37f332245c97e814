"""What a Temporal user feels: the same workflows with the guard and without it."""

import asyncio
import os
import signal
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

from benchmarks.ours import KEY, charge
from benchmarks.sandboxed import importing, plain
from benchmarks.workload import (
    Charge,
    Contender,
    Receipt,
    charges,
    rate,
    ratio,
    receipt_for,
    summary,
)
from temporal_once import Applied, NotFound, OncePlugin, current_operation, guarded, status_query
from temporal_once.workflow import execute

CALLS_PER_WORKFLOW = 5
TIMEOUT = timedelta(minutes=10)


@activity.defn(name="charge")
async def unguarded(request: Charge) -> Receipt:
    return receipt_for(request)


@activity.defn(name="charge_sync")
def unguarded_sync(request: Charge) -> Receipt:
    return receipt_for(request)


charge_sync = guarded(key=KEY)(unguarded_sync)


@workflow.defn(sandboxed=False)
class Charges:
    @workflow.run
    async def run(self, how: str, requests: list[Charge]) -> None:
        run = workflow.execute_local_activity if how == "local" else workflow.execute_activity
        for request in requests:
            name = "charge_sync" if how == "sync" else "charge"
            await run(name, request, start_to_close_timeout=TIMEOUT)


def through(client: Client, task_queue: str, how: str) -> Contender:
    async def contender(requests: Sequence[Charge], callers: int) -> None:
        starts = iter(range(0, len(requests), CALLS_PER_WORKFLOW))

        async def caller() -> None:
            for start in starts:
                args = [how, requests[start : start + CALLS_PER_WORKFLOW]]
                await client.execute_workflow(
                    Charges.run, args=args, id=str(uuid.uuid4()), task_queue=task_queue
                )

        await asyncio.gather(*(caller() for _ in range(callers)))

    return contender


async def throughput(
    client: Client, databases: dict[str, Callable[[], str]], rounds: int
) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(100))
        for queue in ("unguarded", *databases):
            guarding = queue in databases
            await stack.enter_async_context(
                Worker(
                    client,
                    task_queue=queue,
                    workflows=[Charges],
                    activities=[charge, charge_sync] if guarding else [unguarded, unguarded_sync],
                    activity_executor=pool,
                    plugins=[OncePlugin(databases[queue]())] if guarding else [],
                )
            )
        results = {}
        for name, how, size in (
            ("end_to_end", "async", 240),
            ("end_to_end_sync", "sync", 240),
            ("end_to_end_local", "local", 480),
        ):
            queues = ["unguarded", *databases]
            for queue in queues:
                await through(client, queue, how)(charges(size), 16)  # warms up
            rates: dict[str, list[float]] = {queue: [] for queue in queues}
            for _ in range(rounds):
                # The server slows as it fills, so a round gives each side each place in the order.
                turns: dict[str, list[float]] = {queue: [] for queue in queues}
                for first in range(len(queues)):
                    for queue in queues[first:] + queues[:first]:
                        contender = through(client, queue, how)
                        turns[queue].append(await rate(contender, charges(size), 16))
                for queue, values in turns.items():
                    rates[queue].append(statistics.harmonic_mean(values))
            ratios = [ratio(rates[queue], rates["unguarded"]) for queue in databases]
            results[name] = {
                "ratio": min(ratios, key=lambda found: found["median"]),
                "calls_per_second": {queue: summary(values) for queue, values in rates.items()},
            }
        return results


async def sandbox_import(client: Client, url: str) -> dict[str, Any]:
    """The milliseconds that importing the library adds to a sandboxed workflow."""
    kinds = (plain.Plain, importing.Importing)
    times: dict[type, list[float]] = {kind: [] for kind in kinds}
    async with Worker(client, task_queue="sandbox", workflows=kinds, plugins=[OncePlugin(url)]):
        for _ in range(60):
            for kind in kinds:
                began = time.perf_counter()
                await client.execute_workflow(kind.run, id=str(uuid.uuid4()), task_queue="sandbox")
                times[kind].append((time.perf_counter() - began) * 1000)
    without, with_it = (statistics.median(times[kind]) for kind in kinds)
    return {
        "sandbox_import": {
            "added_ms": round(with_it - without, 2),
            "workflow_ms": round(without, 2),
        }
    }


@guarded(key=KEY)
@activity.defn
async def faulty(request: Charge) -> float:
    """Its provider is a folder, which outlives the process. It returns the time of the fault."""
    Path(request.note, current_operation().id).write_text(str(time.time()))  # noqa: ASYNC240
    if request.tenant == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise TimeoutError


@status_query(faulty, absent_after=timedelta(minutes=1))
def faulty_status(request: Charge) -> Applied[float] | NotFound:
    effect = Path(request.note, current_operation().id)
    return Applied(float(effect.read_text())) if effect.exists() else NotFound()


@workflow.defn(sandboxed=False)
class Recovers:
    @workflow.run
    async def run(self, how: str, request: Charge) -> float:
        run = execute if how == "execute" else workflow.execute_activity
        options = {"start_to_close_timeout": TIMEOUT, "heartbeat_timeout": timedelta(seconds=2)}
        return await run(faulty, request, task_queue=request.tenant, **options)


def faulty_worker(client: Client, url: str, task_queue: str) -> Worker:
    return Worker(client, task_queue=task_queue, activities=[faulty], plugins=[OncePlugin(url)])


async def recovery(client: Client, url: str, folder: str) -> dict[str, Any]:
    """Seconds from a fault to the result, with a 30 s lease and a 2 s heartbeat timeout."""

    async def recover(how: str, fault: str) -> float:
        request = charges(1, folder)[0].model_copy(update={"tenant": fault})
        faulted_at = await client.execute_workflow(
            Recovers.run, args=[how, request], id=str(uuid.uuid4()), task_queue="recovery"
        )
        return time.time() - faulted_at

    seconds = {}
    async with Worker(client, task_queue="recovery", workflows=[Recovers]):
        async with faulty_worker(client, url, "lost"):
            for how in ("execute", "plain"):
                seconds[f"lost reply, {how}"] = summary(
                    [await recover(how, "lost") for _ in range(5)]
                )
        kills = []
        for _ in range(3):
            address = client.service_client.config.target_host
            doomed = await asyncio.create_subprocess_exec(
                sys.executable, "-m", __name__, address, url
            )
            recovering = asyncio.create_task(recover("execute", "killed"))
            await doomed.wait()
            async with faulty_worker(client, url, "killed"):
                kills.append(await recovering)
        seconds["killed worker, execute"] = summary(kills)
    return {"seconds_to_settle": seconds}


async def _be_killed(address: str, url: str) -> None:
    client = await Client.connect(address, data_converter=pydantic_data_converter)
    await faulty_worker(client, url, "killed").run()


if __name__ == "__main__":
    asyncio.run(_be_killed(*sys.argv[1:]))
