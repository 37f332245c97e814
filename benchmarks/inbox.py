"""Measures the inbox on SQLite and on a throwaway PostgreSQL: `python -m benchmarks.inbox`."""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx
import uvicorn
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.webhooks import SECRET, an_event, signed, traffic
from storefront.stack import free_port, temporal_server
from temporal_once import OncePlugin
from temporal_once.inbox import Inbox, Source, WebhookReceiver
from temporal_once.workflow import watch
from tests.support.postgres import Cluster
from tests.support.waiting import eventually

BATCH = 1_000
HISTORY = 10_000


def ingest(url: str, events: int, folder: Path) -> str:
    """The whole command, from its start to its exit, into an empty database."""
    path = folder / f"{events}.jsonl"
    if not path.exists():
        with path.open("w") as file:
            file.writelines(json.dumps(event) + "\n" for event in islice(traffic(), events))
    command = [sys.executable, "-m", "temporal_once.cli", "inbox", "ingest", str(path), "--db", url]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        summary = process.stdout.read().strip()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    assert status == 0 and f"Deliveries: {events} " in summary, summary
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{events / seconds:,.0f} events/s, peak memory {megabytes:.0f} MiB, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of its own CPU in {seconds:.1f} s"
    )


async def long_history(url: str) -> str:
    """Single events, in turn for a subject with a long history and for one with almost none."""
    chance = random.Random(2)
    timings: dict[str, list[float]] = {"long": [], "short": []}
    async with Inbox(url) as inbox:
        for start in range(0, HISTORY, BATCH):
            await inbox.receive_many(an_event(chance, "old", start + n) for n in range(BATCH))
        await inbox.receive_many(an_event(chance, f"new {n}", 0) for n in range(300))
        for n in range(300):
            for kind, subject in (("long", "old"), ("short", f"new {n}")):
                began = time.perf_counter()
                receipt = await inbox.receive(an_event(chance, subject, HISTORY + n))
                timings[kind].append(time.perf_counter() - began)
                assert receipt.decision == "applied"
    long, short = (statistics.median(each) * 1e3 for each in timings.values())
    return f"median {long:.2f} ms behind {HISTORY:,} events, {short:.2f} ms behind one"


woken: dict[str, "asyncio.Future[float]"] = {}
watching: set[str] = set()


@workflow.defn
class Waits:
    @workflow.run
    async def run(self, subject: str) -> None:
        parcel = await watch("shop", subject)
        watching.add(subject)
        await parcel.wait("delivered")
        # Workflow code runs in a thread of the worker.
        woken[subject].get_loop().call_soon_threadsafe(
            woken[subject].set_result, time.perf_counter()
        )


async def wake_up(url: str, samples: int) -> str:
    async with temporal_server() as address:
        return await _wake_up(await Client.connect(address), url, samples)


async def _wake_up(client: Client, url: str, samples: int) -> str:
    """From sending a signed webhook over HTTP to the workflow's code going on, in one process."""
    port = free_port()
    sources, chance, timings = [Source("shop", workflow=str)], random.Random(3), []
    receiver = WebhookReceiver(Inbox(url, sources=sources, client=client), secrets=SECRET)
    web = uvicorn.Server(uvicorn.Config(receiver, port=port, log_level="warning"))
    worker = Worker(
        client,
        task_queue="inbox",
        workflows=[Waits],
        workflow_runner=UnsandboxedWorkflowRunner(),
        plugins=[OncePlugin(url, sources=sources)],
    )
    async with worker, httpx.AsyncClient(trust_env=False, timeout=60) as http:
        serving = asyncio.create_task(web.serve())
        await eventually(lambda: web.started)
        for _ in range(samples):
            subject = str(uuid.uuid4())
            woken[subject] = asyncio.get_running_loop().create_future()
            handle = await client.start_workflow(Waits.run, subject, id=subject, task_queue="inbox")
            await eventually(partial(watching.__contains__, subject))
            body, headers = signed(an_event(chance, subject, 4))
            began = time.perf_counter()
            reply = await http.post(f"http://127.0.0.1:{port}/shop", content=body, headers=headers)
            reply.raise_for_status()
            timings.append((await woken[subject] - began) * 1e3)
            await handle.result()
        web.should_exit = True
        await serving
    slow = statistics.quantiles(timings, n=20, method="inclusive")[-1]
    return f"median {statistics.median(timings):.0f} ms, 95th percentile {slow:.0f} ms"


@click.command(help=__doc__)
@click.option("--events", default=1_000_000, show_default=True, help="Lines in the large file.")
@click.option("--samples", default=100, show_default=True, help="Webhooks to time.")
def main(events: int, samples: int) -> None:
    with TemporaryDirectory() as scratch, Cluster() as cluster:
        numbers = count()
        databases: dict[str, Callable[[], str]] = {
            "SQLite": lambda: f"sqlite:///{scratch}/{next(numbers)}.db",
            "PostgreSQL": cluster.new_database,
        }
        for name, new_database in databases.items():
            for size in (events // 10, events):
                print(f"{name}, a file of {size:,}: {ingest(new_database(), size, Path(scratch))}")
            print(f"{name}, one event: {asyncio.run(long_history(new_database()))}")
            print(f"{name}, webhook to workflow: {asyncio.run(wake_up(new_database(), samples))}")


if __name__ == "__main__":
    main()
