"""Delivers the outbox for as long as a worker runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from temporalio.client import Client

from temporal_once._store.database import Database
from temporal_once.inbox.relay import OutboxRelay

logger = logging.getLogger("temporal_once")
IDLE_SECONDS = 0.25
LONGEST_PAUSE = 5.0


async def relay(database: Database, client: Client) -> None:
    """Runs until it is cancelled. While idle it costs one indexed read every quarter second."""
    relay = OutboxRelay(database, client)

    async def deliver() -> bool:
        return await relay.has_work() and await relay.deliver() > 0

    await keep_doing("Delivering the outbox", deliver)


async def keep_doing(what: str, step: Callable[[], Awaitable[bool]]) -> None:
    """Repeat `step` through any outage: at once if it found work, otherwise after a pause."""
    pause = IDLE_SECONDS
    while True:
        running = asyncio.ensure_future(step())
        try:
            busy = await asyncio.shield(running)
            pause = IDLE_SECONDS
        except asyncio.CancelledError:
            # Let the step record what it has sent, or the next worker would take it as unsent.
            await asyncio.wait([running], timeout=LONGEST_PAUSE)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            raise
        except Exception as error:
            busy, pause = False, min(pause * 2, LONGEST_PAUSE)
            logger.warning("%s failed, and will be tried again in %g s: %s", what, pause, error)
        if not busy:
            await asyncio.sleep(pause)
