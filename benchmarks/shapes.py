"""The guard alone, under loads of other shapes than many small first calls."""

import asyncio
import gc
import resource
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import psycopg
from sqlalchemy import func, select, text
from temporalio import activity
from temporalio.client import Client

from benchmarks import peers
from benchmarks.distance import far_away
from benchmarks.ours import KEY, ours
from benchmarks.store import OURS, report
from benchmarks.workload import Charge, Receipt, alternate, charges, in_tasks, rate, receipt_for
from temporal_once import Applied, OutcomeUnknown, current_operation, guarded, status_query
from temporal_once._store.tables import operations
from temporal_once._worker.sweeper import Sweeper


@guarded(key=KEY, transactional=True)
@activity.defn
async def sell(request: Charge) -> None:
    await current_operation().connection.execute(text("INSERT INTO sales VALUES (1)"))


@guarded(key=KEY)
@activity.defn
async def slow(request: Charge) -> Receipt:
    await asyncio.sleep(float(request.amount))
    return receipt_for(request)


@guarded(key=KEY)
@activity.defn
async def lost(request: Charge) -> Receipt:
    raise TimeoutError


@status_query(lost, absent_after=timedelta(minutes=1))
async def lost_status(request: Charge) -> Applied[Receipt]:
    return Applied(receipt_for(request))


def lasting(seconds: float, count: int) -> list[Charge]:
    return [request.model_copy(update={"amount": seconds}) for request in charges(count)]


async def shapes(client: Client, new_database: Callable[[], str], doubts: int) -> dict[str, float]:
    found = {}
    async with ours(new_database()) as guard:
        call = guard.contend
        await call(charges(200), 64)
        found["100 B payloads, calls/s"] = await rate(call, charges(10_000), 64)
        found["1 MB payloads, calls/s"] = await rate(call, charges(64, "n" * 1_000_000), 8)
    async with ours(new_database(), sell) as guard:
        await guard.store.database.write(
            lambda c: c.execute(text("CREATE TABLE sales (n int)")).close()
        )
        found["transactional, calls/s"] = await rate(guard.contend, charges(1000), 8)
    async with ours(new_database(), slow, lease=timedelta(seconds=6)) as guard:
        call = guard.contend
        found["one hot key, 1,000 callers on a 0.1 s body, s"] = 1000 / await rate(
            call, lasting(0.1, 1) * 1000, 1000
        )
        # A lease that was not renewed in time would raise here.
        found["10,000 leases of 6 s on 10 s bodies, s"] = 10_000 / await rate(
            call, lasting(10, 10_000), 10_000
        )
    found[f"a sweep over {doubts:,} doubts, s"] = await sweep(client, new_database(), doubts)
    return {name: round(value, 2) for name, value in found.items()}


async def sweep(client: Client, url: str, doubts: int) -> float:
    async with ours(url, lost) as guard:

        async def leave_in_doubt(request: Charge) -> None:
            try:
                await guard.call(request)
            except OutcomeUnknown:
                return

        await in_tasks(leave_in_doubt)(charges(doubts), 256)
        due = operations.update().values(check_at=operations.c.updated_at)
        await guard.store.database.write(lambda connection: connection.execute(due).close())
        sweeper = Sweeper(
            guard.guard,
            guard.store,
            lambda: client,
            "orders",
            [guard.operation],
            timedelta(minutes=1),
        )
        began = time.perf_counter()
        while await sweeper.sweep():
            pass
        took = time.perf_counter() - began
        settled = select(func.count()).where(operations.c.state == "succeeded")
        assert (
            await guard.store.database.read(lambda connection: connection.scalar(settled)) == doubts
        )
        return took


async def at_a_distance(postgres: Callable[[], str], rounds: int) -> dict[str, Any]:
    async with (
        far_away(postgres(), 0.002) as our_url,
        far_away(postgres(), 0.002) as their_url,
        ours(our_url) as guard,
        peers.exactly_once(their_url) as peer,
    ):
        contenders = {OURS: guard.contend, **peer}
        return {
            f"postgres_{callers}_at_2_ms": report(await alternate(contenders, callers, rounds, 1))
            for callers in (64, 1)
        }


async def footprint(url: str, count: int) -> dict[str, Any]:
    """What each operation costs the database, and the worker's memory along the way."""
    sizes = (
        "SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0', txid_current()"
    )
    memory, chunk = [], 10_000
    with psycopg.connect(url, autocommit=True) as connection:
        async with ours(url) as guard:
            before, began = connection.execute(sizes).fetchone(), time.perf_counter()
            for _ in range(count // chunk):
                await guard.contend(charges(chunk), 64)
                gc.collect()
                memory.append(_resident_megabytes())
            after, took = connection.execute(sizes).fetchone(), time.perf_counter() - began
    stored, logged, commits = (float(b - a) / count for a, b in zip(before, after, strict=True))
    return {
        "footprint": {
            "operations": count,
            "calls_per_second": round(count / took),
            "stored_bytes_each": round(stored),
            "log_bytes_each": round(logged),
            "transactions_each": round(commits, 3),
            "megabytes_at_start_middle_end": [memory[0], memory[len(memory) // 2], memory[-1]],
        }
    }


def _resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20
