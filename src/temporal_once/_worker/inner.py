"""What the plugin's own workers, for the sweeper and the inbox, have in common."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client

T = TypeVar("T")
_BEAT_SECONDS = 3


def bare_client(client: Client) -> Client:
    """Without the plugins and interceptors that are meant for the user's workers."""
    config = client.config(active_config=True)
    config["plugins"], config["interceptors"] = [], []
    return Client(**config)


async def heartbeating(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_BEAT_SECONDS))[0]:
            activity.heartbeat()
        return task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])
