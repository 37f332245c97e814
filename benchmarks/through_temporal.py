"""What a Temporal user feels: the same workflows with the guard and without it."""

import asyncio
import os
import signal
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

from benchmarks.ours import KEY, unguarded_charge
from benchmarks.sandboxed import importing, plain
from benchmarks.shapes import SHAPES, Shape
from benchmarks.workload import (
    Charge,
    Contender,
    charges,
    rate,
    report,
    summary,
)
from storefront.stack import temporal_server
from temporal_once import Applied, NotFound, OncePlugin, current_operation, guarded, status_query
from temporal_once.workflow import execute

CALLS_PER_WORKFLOW = 5
CALLS_PER_TURN = 160
TIMEOUT = timedelta(minutes=10)


@workflow.defn(sandboxed=False)
class Charges:
    @workflow.run
    async def run(self, requests: list[Any]) -> None:
        for request in requests:
            await workflow.execute_activity("charge", request, start_to_close_timeout=TIMEOUT)


def through(client: Client, task_queue: str, shape: Shape) -> Contender:
    async def contender(requests: Sequence[Charge], callers: int) -> None:
        starts = iter(range(0, len(requests), CALLS_PER_WORKFLOW))

        async def caller() -> None:
            for start in starts:
                batch = list(map(shape.carry, requests[start : start + CALLS_PER_WORKFLOW]))
                await client.execute_workflow(
                    Charges.run, batch, id=str(uuid.uuid4()), task_queue=task_queue
                )

        await asyncio.gather(*(caller() for _ in range(callers)))

    return contender


async def _rates(
    address: str, shape: Shape, databases: dict[str, Callable[[], str]], rounds: int
) -> dict[str, list[float]]:
    client = await Client.connect(address, data_converter=shape.converter)
    queues = ["unguarded", *databases]
    async with AsyncExitStack() as stack:
        for queue in queues:
            charge, guarding = unguarded_charge(shape), queue in databases
            await stack.enter_async_context(
                Worker(
                    client,
                    task_queue=queue,
                    workflows=[Charges],
                    activities=[guarded(key=KEY)(charge) if guarding else charge],
                    plugins=[OncePlugin(databases[queue]())] if guarding else [],
                )
            )
            await through(client, queue, shape)(charges(CALLS_PER_TURN), 16)  # warms up
        rates: dict[str, list[float]] = {queue: [] for queue in queues}
        for _ in range(rounds):
            # The server slows as it fills, so a round goes through the sides and back.
            turns: dict[str, list[float]] = {queue: [] for queue in queues}
            for queue in queues + queues[::-1]:
                contender = through(client, queue, shape)
                turns[queue].append(await rate(contender, charges(CALLS_PER_TURN), 16))
            for queue, values in turns.items():
                rates[queue].append(statistics.harmonic_mean(values))
        return rates


async def throughput(databases: dict[str, Callable[[], str]], rounds: int) -> dict[str, Any]:
    found = {}
    for shape in SHAPES:
        async with temporal_server() as address:
            found[shape.name] = report(await _rates(address, shape, databases, rounds), "unguarded")
    return {"end_to_end": {"value": min(each["value"] for each in found.values()), **found}}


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
