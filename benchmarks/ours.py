"""The whole guard, as the interceptor calls it: key, encoding, lease, journal, durable commits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.contrib.pydantic import pydantic_data_converter

from benchmarks.workload import Charge, Receipt, in_tasks, receipt_for
from temporal_once import guarded
from temporal_once._guard.activity import GuardedActivity, guarded_among
from temporal_once._guard.call import Call
from temporal_once._guard.guard import DEFAULT_LEASE, Guard
from temporal_once._store.serialization import Origin
from temporal_once._store.store import SqlStore

KEY = ("tenant", "order_id")


@guarded(key=KEY)
@activity.defn
async def charge(request: Charge) -> Receipt:
    return receipt_for(request)


@dataclass
class Ours:
    store: SqlStore
    guard: Guard
    operation: GuardedActivity

    def call(self, request: Charge) -> Awaitable[Any]:
        operation, workflow = self.operation, f"fulfil-{request.order_id}"
        origin = Origin("default", "1", operation.activity_name, "orders", workflow, "Order")
        deadline = asyncio.get_running_loop().time() + 600
        run_id = "019b7c1e-5d52-7c3a-9f10-6a2f0c8e4b77"
        call = Call(origin, (request,), lambda args: operation.function(*args), deadline, 1, run_id)
        return self.guard.run(operation, call)

    async def contend(self, requests: Sequence[Charge], callers: int) -> None:
        """The calls, and the indexing for search that they leave to be done."""
        await in_tasks(self.call)(requests, callers)
        await self.store.indexer.drain()


@asynccontextmanager
async def ours(
    url: str, function: Callable[..., Any] = charge, lease: timedelta = DEFAULT_LEASE
) -> AsyncIterator[Ours]:
    store = SqlStore(url)
    await store.open()
    guard = Guard(store, pydantic_data_converter, lease=lease)
    [operation] = guarded_among([function], lease)
    await guard.declare([operation])
    try:
        yield Ours(store, guard, operation)
    finally:
        await guard.close()
        await store.close()
