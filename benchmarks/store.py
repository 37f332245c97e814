"""The guard against its peers, on one database server, in alternating rounds."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import psycopg

from benchmarks import peers
from benchmarks.distance import far_away
from benchmarks.operator import seed
from benchmarks.ours import ours
from benchmarks.shapes import SHAPES, WITH_CODEC
from benchmarks.workload import Contender, alternate, charges, rate, report

OURS = "temporal-once"
PEER = ("exactly-once sync", "exactly-once async")
NewDatabase = Callable[[], str]
# By key: the database, the callers, the share of repeats, and the seconds of each turn.
LOADS = {
    "postgres_64": ("postgres", 64, 0, 0.4),
    "postgres_8": ("postgres", 8, 0, 0.25),
    "postgres_1": ("postgres", 1, 0, 0.25),
    "mixed_64": ("postgres", 64, 0.5, 0.3),
    "sqlite_8": ("sqlite", 8, 0, 0.4),
    "sqlite_1": ("sqlite", 1, 0, 0.2),
}


async def against_the_peer(databases: dict[str, NewDatabase], rounds: int) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        contenders: dict[str, dict[str, Contender]] = {}
        for name, new in databases.items():
            contenders[name] = await stack.enter_async_context(peers.exactly_once(new()))
            for shape in SHAPES:
                guard = await stack.enter_async_context(ours(new(), shape=shape))
                contenders[name][shape.name] = guard.contend
        return {
            key: report(
                await alternate(contenders[database], callers, rounds, seconds, repeated=repeated),
                *PEER,
            )
            for key, (database, callers, repeated, seconds) in LOADS.items()
        }


async def against_others(postgres: NewDatabase, rounds: int) -> dict[str, Any]:
    """Apart from the peer's rounds, which DBOS's background threads would disturb."""
    async with AsyncExitStack() as stack:
        contenders = {
            OURS: (await stack.enter_async_context(ours(postgres(), shape=WITH_CODEC))).contend,
            "DBOS": stack.enter_context(peers.dbos(postgres())),
            "Powertools on Redis": stack.enter_context(peers.powertools()),
        }
        return {
            f"others_{callers}": report(
                await alternate(contenders, callers, rounds, 0.5), "DBOS", "Powertools on Redis"
            )
            for callers in (64, 1)
        }


async def at_a_distance(postgres: NewDatabase, rounds: int) -> dict[str, Any]:
    async with (
        far_away(postgres(), 0.002) as our_url,
        far_away(postgres(), 0.002) as their_url,
        ours(our_url, shape=WITH_CODEC) as guard,
        peers.exactly_once(their_url) as peer,
    ):
        contenders = {OURS: guard.contend, PEER[0]: peer[PEER[0]]}
        return {
            f"postgres_{callers}_at_2_ms": report(
                await alternate(contenders, callers, rounds, 1), PEER[0]
            )
            for callers in (64, 1)
        }


async def large_table(postgres: NewDatabase, rounds: int, records: int) -> dict[str, Any]:
    large = postgres()
    await seed(large, records)
    with psycopg.connect(large, autocommit=True) as connection:
        connection.execute("SELECT setval('once_operations_serial_seq', %s)", [records])
        connection.execute("CHECKPOINT")  # or the rounds would pay for writing the seed out
    async with ours(large) as full, ours(postgres()) as empty:
        contenders = {OURS: full.contend, "empty": empty.contend}
        # The first calls read the index of ids from disk, which a store in use has behind it.
        cold = {name: [await rate(each, charges(30_000), 64)] for name, each in contenders.items()}
        return {
            "large_table_cold": report(cold, "empty"),
            "large_table": report(await alternate(contenders, 64, rounds, 1), "empty"),
        }
