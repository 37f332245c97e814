"""The apps' worker, with the guard or without. Run it as a module for a process to kill."""

import asyncio
import sys
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_once import OncePlugin
from tests.workflow.apps import UNDOS, Branches, Order, Transfer
from tests.workflow.provider import Gateway

WORKFLOWS = [Transfer, Order, Branches]


def activities(provider_url, is_guarded):
    gateway = Gateway(provider_url)
    declare = gateway.guarded if is_guarded else gateway.plain
    found = {step: declare(step) for step in ("withdraw", "deposit", "refund", "confirm", *UNDOS)}
    undos = [declare(undo, found[step] if is_guarded else step) for step, undo in UNDOS.items()]
    return [*found.values(), *undos]


def worker(client, task_queue, provider_url, database, **options):
    plugin = database and OncePlugin(database, lease=timedelta(seconds=6), sweep_every=None)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=WORKFLOWS,
        activities=activities(provider_url, bool(plugin)),
        plugins=[plugin] if plugin else [],
        **options,
    )


async def serve(address, *arguments):
    async with worker(await Client.connect(address), *arguments, max_cached_workflows=0):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
