"""Faults in the processes and servers, one after another."""

import asyncio
import random
import signal
from collections import Counter

from tests.chaos import releases

LEASE = 6
# A freeze of up to a lease lets leases run out and stays within the guarantee, provided that they
# were being renewed when it began. So a freeze never meets a database outage, and calm follows each
# fault. test_limit.py goes beyond the guarantee.
LONGEST_FREEZE = LEASE
CALM = (3, 7)
OUTAGE = (1, 4)
REPLICA_LAG = (2, 4)
FAULT_DEADLINE = 180


class Havoc:
    """`postgres` is None for the shop without the guard, which has no store and no receiver."""

    def __init__(self, deployment, customers, postgres, temporal, seed):
        self._deployment = deployment
        self._customers = customers
        self._postgres = postgres
        self._temporal = temporal
        self._dice = random.Random(f"havoc {seed}")
        self._ended = []
        self._partial_worker = None
        self.done = Counter()

    async def wreak(self, progress):
        """Every fault happens. They go on until `progress()`, the share of orders placed, is 1."""
        recurring = [self.kill_worker, self.freeze_worker] * 2 + [self.restart_temporal]
        once, orders = [], len(self._customers.stories)
        if self._postgres:
            recurring += [self.crash_postgres, self.silence_connections, self.kill_receiver]
            # Nobody closes the failover's review, so each later send asks first, which is slow.
            failover = max(0.7, 1 - 300 / orders)
            once = [
                (0.05, self.add_a_partial_worker),
                (min(0.05 + 120 / orders, 0.3), self.remove_the_partial_worker),
                (0.3, self.deploy_a_changed_model),
                (max(failover - 90 / orders, 0.3), self.refuse_to_list),
                (failover, self.fail_over),
                (failover, self.list_again),
            ]
        # Most faults halt the shop, so a long run has more calm between them.
        turns, stretch = [], max(orders / 1000, 1)
        while progress() < 1 or once or any(not self.done[f.__name__] for f in recurring):
            await asyncio.sleep(self._dice.uniform(*CALM) * stretch)
            turns = turns or self._dice.sample(recurring, len(recurring))
            fault = once.pop(0)[1] if once and once[0][0] <= progress() else turns.pop()
            try:
                await asyncio.wait_for(fault(), FAULT_DEADLINE)
            except TimeoutError:
                raise TimeoutError(f"{fault.__name__} did not end in time") from None
            self.done[fault.__name__] += 1

    @property
    def died_unprovoked(self):
        processes = filter(None, [*self._deployment.workers, self._deployment.receiver])
        ended = [each for each in processes if each.process.returncode is not None]
        return [each.log.name for each in ended if each not in self._ended]

    async def kill_worker(self):
        await self._kill(self._dice.choice(self._workers))
        await self._deployment.start_worker()

    async def freeze_worker(self):
        worker = self._dice.choice(self._workers)
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(self._dice.uniform(LONGEST_FREEZE / 2, LONGEST_FREEZE))
        worker.signal(signal.SIGCONT)

    async def crash_postgres(self):
        await asyncio.to_thread(self._postgres.primary.crash)
        await asyncio.sleep(self._dice.uniform(*OUTAGE))
        await asyncio.to_thread(self._postgres.primary.start)

    async def silence_connections(self):
        """They stay open and silent for good."""
        self._postgres.proxy.silence()
        await asyncio.sleep(LEASE / 2)  # the store's deadline: until then this is an outage

    async def fail_over(self):
        await self._postgres.fail_over(self._dice.uniform(*REPLICA_LAG))

    async def deploy_a_changed_model(self):
        """Some captures stay in doubt until a release is out that cannot read their requests."""
        async with self._customers.captures_in_doubt():
            await self._roll_out("broken")
        await self._roll_out("mended")

    async def restart_temporal(self):
        await self._temporal.stop()
        await asyncio.sleep(self._dice.uniform(*OUTAGE))
        await self._temporal.start()

    async def refuse_to_list(self):
        """Temporal lists no workflows from before the failover until after it."""
        self._temporal.refuses_to_list = True
        await self.restart_temporal()

    async def list_again(self):
        self._temporal.refuses_to_list = False
        await self.restart_temporal()

    async def add_a_partial_worker(self):
        """It polls the shop's queue, and lacks the activities for parcels, tickets and mail."""
        program = releases.build("partial", self._deployment.folder)
        self._partial_worker = await self._deployment.start_worker(*program)

    async def remove_the_partial_worker(self):
        await self._kill(self._partial_worker)

    async def kill_receiver(self):
        await self._kill(self._deployment.receiver)
        await self._deployment.start_receiver()

    async def _roll_out(self, release):
        self._deployment.program = releases.build(release, self._deployment.folder)
        for old in self._workers:
            self._ended.append(old)
            old.signal(signal.SIGTERM)
            await self._deployment.start_worker()

    @property
    def _workers(self):
        others = [*self._ended, self._partial_worker]
        return [worker for worker in self._deployment.workers if worker not in others]

    async def _kill(self, process):
        self._ended.append(process)
        await process.kill()
