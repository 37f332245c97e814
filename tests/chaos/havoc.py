"""Faults in the processes and servers, one after another."""

import asyncio
import contextlib
import random
import signal
from collections import Counter

from storefront.stack import free_port, temporal_server

LEASE = 6
# A freeze of up to a lease lets leases run out and stays within the guarantee, provided that they
# were being renewed when it began. So a freeze never meets a database outage, and calm follows each
# fault. test_limit.py goes beyond the guarantee.
LONGEST_FREEZE = LEASE
CALM = (3, 7)
OUTAGE = (1, 4)


class TemporalServer:
    """A dev server that comes back on its port, with its database file."""

    def __init__(self, folder):
        self._options = {
            "port": free_port(),
            "dev_server_database_filename": str(folder / "temporal.db"),
            # Commits survive the server's kill without waiting for the disk, which is not killed.
            "dev_server_extra_args": [
                "--sqlite-pragma=journal_mode=wal",
                "--sqlite-pragma=synchronous=normal",
            ],
        }
        self._running = contextlib.AsyncExitStack()

    async def start(self):
        return await self._running.enter_async_context(temporal_server(**self._options))

    async def stop(self):
        await self._running.aclose()


class Havoc:
    def __init__(self, deployment, postgres, temporal, seed):
        self._deployment = deployment
        self._postgres = postgres
        self._temporal = temporal
        self._dice = random.Random(f"havoc {seed}")
        self._killed = []
        self.done = Counter()

    async def wreak(self, is_over):
        """Every fault happens once. Then they go on until `is_over()`."""
        faults = [self.kill_worker, self.freeze_worker] * 2
        faults += [self.crash_postgres, self.restart_temporal, self.kill_receiver]
        while True:
            for fault in self._dice.sample(faults, len(faults)):
                await asyncio.sleep(self._dice.uniform(*CALM))
                if is_over() and len(self.done) == len(set(faults)):
                    return
                await fault()
                self.done[fault.__name__] += 1

    @property
    def died_unprovoked(self):
        processes = filter(None, [*self._deployment.workers, self._deployment.receiver])
        ended = [each for each in processes if each.process.returncode is not None]
        return [each.log.name for each in ended if each not in self._killed]

    async def kill_worker(self):
        await self._kill(self._a_worker())
        await self._deployment.start_worker()

    async def freeze_worker(self):
        worker = self._a_worker()
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(self._dice.uniform(LONGEST_FREEZE / 2, LONGEST_FREEZE))
        worker.signal(signal.SIGCONT)

    async def crash_postgres(self):
        await asyncio.to_thread(self._postgres.crash)
        await asyncio.sleep(self._dice.uniform(*OUTAGE))
        await asyncio.to_thread(self._postgres.start)

    async def restart_temporal(self):
        await self._temporal.stop()
        await asyncio.sleep(self._dice.uniform(*OUTAGE))
        await self._temporal.start()

    async def kill_receiver(self):
        if self._deployment.receiver:  # the shop without the guard has none
            await self._kill(self._deployment.receiver)
            await self._deployment.start_receiver()

    def _a_worker(self):
        return self._dice.choice([w for w in self._deployment.workers if w not in self._killed])

    async def _kill(self, process):
        self._killed.append(process)
        await process.kill()
