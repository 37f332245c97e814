"""What the plugin adds to one worker, and runs beside it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from temporalio.client import Client
from temporalio.runtime import Runtime
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig

from temporal_once._guard.activity import GuardedActivity, guarded_among
from temporal_once._guard.declaration import is_status_query
from temporal_once._guard.guard import Guard
from temporal_once._guard.metrics import Metrics
from temporal_once._sdk import activity_name
from temporal_once._store.database import Database, DatabaseLike
from temporal_once._store.store import SqlStore
from temporal_once._worker.background import relay
from temporal_once._worker.inner import bare_client
from temporal_once._worker.interceptor import GuardInterceptor
from temporal_once._worker.sources import serve_sources
from temporal_once._worker.status import status_activity_for
from temporal_once._worker.sweeper import Sweeper, SweeperWorkflow, sweeper_queue
from temporal_once.errors import ConfigurationError
from temporal_once.inbox.sources import Source


@dataclass(frozen=True)
class Options:
    lease: timedelta
    sweep_every: timedelta | None
    shares_with: Collection[str]
    max_result_bytes: int
    sources: Sequence[Source]


class SharedStore:
    """One store for all the workers of a plugin, so that they share connections and commits."""

    def __init__(self, database: DatabaseLike, lease: timedelta) -> None:
        Database(database)  # refuses a bad URL now, and connects to nothing
        self._database = database
        self._users = 0
        self.served_queues: set[str] = set()

    @cached_property
    def store(self) -> SqlStore:
        return SqlStore(self._database)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            await self.store.open()
            yield
        finally:
            self._users -= 1
            if not self._users:
                await self.store.close()


class Service(GuardInterceptor):
    """It is also the worker's interceptor, which is how the plugin finds it again."""

    @classmethod
    def install(cls, config: WorkerConfig, shared: SharedStore, options: Options) -> None:
        # The plugin registers status queries itself, so listing one is harmless.
        activities = [
            a for a in config.get("activities", ()) if activity_name(a) or not is_status_query(a)
        ]
        guarded_activities = guarded_among(activities, options.lease)
        if not guarded_activities and not options.sources:
            return
        executor = config.get("activity_executor")
        threaded = executor is None or isinstance(executor, ThreadPoolExecutor)
        if not threaded and any(guarded.in_thread for guarded in guarded_activities):
            raise ConfigurationError("A guarded sync activity needs a ThreadPoolExecutor.")
        service = cls(config["client"], config["task_queue"], guarded_activities, shared, options)
        statuses = [status_activity_for(service.guard, shared.store, o) for o in guarded_activities]
        config["activities"] = [*activities, *statuses]
        config["interceptors"] = [*config.get("interceptors", ()), service]

    def __init__(
        self,
        client: Client,
        task_queue: str,
        guarded_activities: Sequence[GuardedActivity],
        shared: SharedStore,
        options: Options,
    ) -> None:
        metrics = Metrics((client.service_client.config.runtime or Runtime.default()).metric_meter)
        shared.store.on_latency = metrics.store_latency
        guard = Guard(
            shared.store,
            client.data_converter,
            lease=options.lease,
            shares_with=options.shares_with,
            max_result_bytes=options.max_result_bytes,
            metrics=metrics,
        )
        super().__init__(guard, guarded_activities)
        self._client = client
        self._task_queue = task_queue
        self._shared = shared
        self._options = options

    @asynccontextmanager
    async def running(self, worker: Worker) -> AsyncIterator[None]:
        store, guarded_activities = self._shared.store, list(self.guarded_activities.values())
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._shared.opened())
            await self.guard.declare(guarded_activities)
            stack.push_async_callback(self.guard.close)
            await stack.enter_async_context(_in_background(relay(store.database, self._client)))
            # A task queue's workflows and its activities may be two workers of one process.
            if self._options.sources and self._task_queue not in self._shared.served_queues:
                self._shared.served_queues.add(self._task_queue)
                stack.callback(self._shared.served_queues.remove, self._task_queue)
                await stack.enter_async_context(
                    serve_sources(
                        self._options.sources, store.database, self._client, self._task_queue
                    )
                )
            if guarded_activities and (every := self._options.sweep_every):
                sweeper = Sweeper(
                    self.guard, store, self._client, self._task_queue, guarded_activities, every
                )
                await stack.enter_async_context(_in_background(sweeper.keep_scheduled()))
                await stack.enter_async_context(_in_background(sweeper.keep_gauges_current()))
                inner = self._inner_worker([SweeperWorkflow], [sweeper.sweep_activity])
                running = asyncio.create_task(inner.run())
                stack.push_async_callback(asyncio.wait, [running])
                stack.push_async_callback(inner.shutdown)
            yield

    def _inner_worker(self, workflows: list[type], activities: list[Callable[..., Any]]) -> Worker:
        return Worker(
            bare_client(self._client),
            task_queue=sweeper_queue(self._task_queue),
            workflows=workflows,
            activities=activities,
            max_cached_workflows=0,
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        )


@asynccontextmanager
async def _in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def fail_without_hanging(worker: Worker, run: Callable[[Worker], Awaitable[None]]) -> None:
    """`shutdown()` waits for ever on a worker that never ran, so run it, already stopping."""
    stopping = asyncio.create_task(worker.shutdown())
    await asyncio.sleep(0)
    with suppress(Exception):
        await run(worker)
    stopping.cancel()
