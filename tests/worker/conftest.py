import asyncio
import contextlib
import sys
import uuid
from datetime import timedelta

import pytest

from storefront.stack import sandbox_process
from temporal_once import OncePlugin
from temporal_once._store.store import SqlStore
from temporal_once.operator import Operator
from tests.guard.conftest import rig  # noqa: F401 (a fixture)
from tests.worker import shop


class Stage:
    """A real Temporal server, a real database, and the sandbox as the provider."""

    def __init__(self, client, task_queue, url, sandbox, stack):
        self.client, self.task_queue, self.url = client, task_queue, url
        self.sandbox, self._stack = sandbox, stack
        self.payments = shop.Payments(sandbox.url)

    async def worker(self, sweep_every=None, lease=30, **options):
        plugin = OncePlugin(self.url, lease=timedelta(seconds=lease), sweep_every=sweep_every)
        worker = shop.worker(
            self.client, self.task_queue, self.payments, plugins=[plugin], **options
        )
        await self._stack.enter_async_context(worker)

    async def process(self, fate="lives"):
        address = self.client.service_client.config.target_host
        arguments = [address, self.task_queue, self.url, self.sandbox.url, fate]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.worker.shop", *arguments, stdout=asyncio.subprocess.PIPE
        )
        self._stack.push_async_callback(process.wait)
        self._stack.callback(lambda: process.returncode is None and process.kill())
        assert await process.stdout.readline() == b"polling\n"
        return process

    async def start(self, workflow, *args, **options):
        return await self.client.start_workflow(
            workflow.run, args=args, id=str(uuid.uuid4()), task_queue=self.task_queue, **options
        )

    async def pay(self, order="1042", **plan):
        return await self.start(shop.Pay, shop.Plan(shop.Payment(order), **plan))

    async def effects(self, order="1042"):
        return [entry.kind for entry in await self.sandbox.ledger(order) if entry.stands]

    async def operator(self):
        await (store := SqlStore(self.url)).open()  # its worker may still be starting
        await store.close()
        return await self._stack.enter_async_context(Operator(self.url))


async def activities_in(handle):
    events = (await handle.fetch_history()).events
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in events)
    return [name for name in names if name]


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
async def stage(client, task_queue, url, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(sandbox_process(tmp_path))
        yield Stage(client, task_queue, url, sandbox, stack)
