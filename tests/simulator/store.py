"""A worker's connection to the one `MemoryStore`: slow, cut off, or losing acknowledgements."""

from temporal_once import StoreUnavailable
from temporal_once._store.memory import MemoryStore
from tests.simulator.history import Commit
from tests.simulator.loop import answer, at_once
from tests.simulator.plan import LEASE

_EPOCH = 50_000.0


class Database(MemoryStore):
    def __init__(self, world):
        super().__init__(lambda: world.now + _EPOCH)
        self._world = world

    async def write(self, change):
        if not await super().write(change):
            return False
        world, record = self._world, change.record
        reviews = tuple(review.kind.value for review in change.opens)
        world.history.commits.append(
            Commit(
                world.now, record.name, change.event, record.state.value, reviews, change.stops_in
            )
        )
        world.log("store:", record.name, change.event or "renewed", "->", record.state, *reviews)
        if change.wakes:
            world.temporal.wake(record.id)
        return True


class Connection:
    """Implements `Store`. As with SQL, a call goes on if its caller is cancelled or dies."""

    def __init__(self, world, worker):
        self._world = world
        self._worker = worker
        self._database = world.database
        self._down_until = 0.0
        self.declare, self.blob = world.database.declare, world.database.blob

    def read(self, id):
        return self._call(self._database.read, id)

    def write(self, change):
        return self._call(self._database.write, change, writes=True)

    async def note(self, record, event, detail):
        await self._call(self._database.note, record, event, detail)

    def _call(self, method, *args, writes=False):
        world, reply = self._world, self._worker.create_future()
        if world.strikes("store outage"):
            self._down_until = world.now + world.up_to(4 * LEASE)
        if world.now < self._down_until or world.strikes("store refuses"):
            world.after(self._latency(), answer, reply, StoreUnavailable("no connection"))
        elif writes and world.strikes("commit after error"):
            world.after(self._latency(), answer, reply, StoreUnavailable("timed out"))
            world.after(world.up_to(3 * LEASE), self._serve, method, args, writes, reply)
        else:
            world.after(self._latency(), self._serve, method, args, writes, reply)
        return reply

    def _serve(self, method, args, writes, reply):
        world, outcome = self._world, at_once(method(*args))
        if writes:
            if world.strikes("acknowledgement lost"):
                outcome = StoreUnavailable("the connection broke")
            elif world.strikes("write repeated"):
                outcome = False
            self._worker.tempt_fate()
        world.after(self._latency(), answer, reply, outcome)

    def _latency(self):
        world = self._world
        return world.up_to(3 * LEASE) if world.strikes("store delayed") else world.moment()
