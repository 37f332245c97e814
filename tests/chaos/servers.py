"""The servers of a run, each of which comes back at the address that the workers know."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import psycopg
from sqlalchemy import make_url

from storefront.audit import Movement
from storefront.stack import free_port, temporal_server
from tests.support.postgres import Cluster
from tests.support.proxy import Proxy

# Commits survive the server's kill without waiting for the disk, which is not killed.
PRAGMAS = "journal_mode=wal", "synchronous=off", "cache_size=-500000", "wal_autocheckpoint=20000"
# Each spares the server work.
SETTINGS = (
    "system.enableActivityEagerExecution=true",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
)
NO_LISTING = "system.visibilityPersistenceMaxReadQPS=0"


class TemporalServer:
    """A dev server with a database file."""

    def __init__(self, folder):
        self._options = {
            "port": free_port(),
            "dev_server_database_filename": str(folder / "temporal.db"),
        }
        self.refuses_to_list = False  # It is read at each start.
        self._running = contextlib.AsyncExitStack()

    async def start(self):
        settings = [*SETTINGS, NO_LISTING] if self.refuses_to_list else SETTINGS
        arguments = [
            *(f"--sqlite-pragma={pragma}" for pragma in PRAGMAS),
            *(f"--dynamic-config-value={setting}" for setting in settings),
        ]
        server = temporal_server(**self._options, dev_server_extra_args=arguments)
        return await self._running.enter_async_context(server)

    async def stop(self):
        await self._running.aclose()


@dataclass
class LostCommits:
    """What the old primary had and its replica had not."""

    operations: set[str] = field(default_factory=set)
    moves: dict[str, list[Movement]] = field(default_factory=lambda: defaultdict(list))  # by order


class PostgresServer:
    """A primary behind a proxy."""

    def __init__(self):
        self.lost = LostCommits()
        self._running = contextlib.AsyncExitStack()

    async def start(self):
        self.primary = await asyncio.to_thread(self._running.enter_context, Cluster())
        self.proxy = await self._running.enter_async_context(Proxy(self.primary.new_database()))
        return self.proxy.url

    async def stop(self):
        await self._running.aclose()

    async def fail_over(self, lag):
        """Promote a replica that stopped following `lag` seconds before the primary crashed."""
        old, replica = self.primary, Cluster(standby_of=self.primary)
        await asyncio.to_thread(self._running.enter_context, replica)
        await asyncio.to_thread(replica.stop)
        await asyncio.sleep(lag)
        for step in (old.crash, replica.start, replica.promote):
            await asyncio.to_thread(step)
        kept_revisions, kept_moves = await asyncio.to_thread(self._contents, replica)
        self.primary, self.proxy.target = replica, replica.port

        await asyncio.to_thread(old.start)  # out of the workers' reach
        revisions, moves = await asyncio.to_thread(self._contents, old)
        await asyncio.to_thread(old.crash)
        self.lost.operations |= {id for id, _ in revisions - kept_revisions}
        for order, *move in (moves - kept_moves).elements():
            self.lost.moves[order].append(Movement(*move))

    def _contents(self, cluster):
        queries = (
            "SELECT CAST(id AS text), revision FROM once_operations",
            "SELECT order_id, kind, sku, change FROM shop_movements",
        )
        with psycopg.connect(cluster.url(make_url(self.proxy.url).database)) as connection:
            return [Counter(connection.execute(query)) for query in queries]
