"""Work that runs beside a worker. It outlives any outage, and no failure goes unseen."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client
from temporalio.common import MetricMeter
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

T = TypeVar("T")
logger = logging.getLogger("temporal_once")
IDLE_SECONDS = 0.25
_LONGEST_PAUSE = 5.0
_SHUTDOWN_GRACE = 5.0
_BEAT_SECONDS = 3


class Background:
    """`client` gives the worker's client, which its owner replaces when certificates rotate."""

    def __init__(self, client: Callable[[], Client], meter: MetricMeter) -> None:
        self.client = client
        self._failures = meter.create_counter(
            "temporal_once_background_failures", "Failed rounds of background work, by task"
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()

    def repeat(
        self,
        name: str,
        step: Callable[[], Awaitable[bool | None]],
        *,
        idle: float = IDLE_SECONDS,
        longest_pause: float = _LONGEST_PAUSE,
    ) -> None:
        """Run `step` again at once if it returns True, after `idle` if False, and never if None."""

        async def loop() -> None:
            self._failures.add(0, {"task": name})  # so that the first failure shows as a rate
            pause = idle
            while not self._closing.is_set():
                try:
                    busy, pause = await step(), idle
                except Exception as error:
                    busy, pause = False, max(min(pause * 2, longest_pause), idle)
                    self._failures.add(1, {"task": name})
                    logger.warning("The %s failed, and goes on in %g s: %s", name, pause, error)
                if busy is None:
                    return
                if not busy:
                    await self._sleep(pause)

        self._tasks.add(asyncio.create_task(loop()))

    def serve(self, name: str, task_queue: str, **options: Any) -> None:
        """Keep a worker of the plugin's own running."""

        async def run() -> bool:
            client = self.client()
            worker = Worker(
                _without_plugins(client),
                task_queue=task_queue,
                # The SDK lets one process poll a queue twice only under two build ids.
                build_id=f"temporal-once-{uuid.uuid4()}",
                workflow_runner=UnsandboxedWorkflowRunner(),
                max_cached_workflows=0,  # a stopped worker would strand tasks on a sticky queue
                **options,
            )
            running = asyncio.create_task(worker.run())
            try:
                while not (running.done() or self._closing.is_set()):
                    if self.client() is not client:
                        client = self.client()
                        worker.client = _without_plugins(client)
                    await self._sleep(IDLE_SECONDS)
            finally:
                await worker.shutdown()
            await running
            return False

        self.repeat(name, run)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), seconds)

    async def close(self) -> None:
        """Steps get a moment to record what they have sent, or others would send it again."""
        self._closing.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SHUTDOWN_GRACE)
            await cancel(self._tasks)


def _without_plugins(client: Client) -> Client:
    """Plugins and interceptors are meant for the user's workers."""
    config = client.config(active_config=True)
    config["plugins"], config["interceptors"] = [], []
    return Client(**config)


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_SHUTDOWN_GRACE)


async def heartbeating(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_BEAT_SECONDS))[0]:
            activity.heartbeat()
        return task.result()
    finally:
        await cancel([task])
