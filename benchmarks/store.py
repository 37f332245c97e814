"""The guard against its peers, on one database server, in alternating rounds."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import psycopg

from benchmarks import peers
from benchmarks.operator import seed
from benchmarks.ours import ours
from benchmarks.workload import Contender, alternate, charges, rate, ratio, summary

OURS = "temporal-once"
NewDatabase = Callable[[], str]


def report(rates: dict[str, list[float]], *over: str) -> dict[str, Any]:
    over = over or ("exactly-once sync", "exactly-once async")
    return {
        "ratio": ratio(rates[OURS], *(rates[name] for name in over)),
        "calls_per_second": {name: summary(values) for name, values in rates.items()},
    }


async def against_the_peer(
    postgres: NewDatabase, sqlite: NewDatabase, rounds: int
) -> dict[str, Any]:
    async with AsyncExitStack() as stack:

        async def pair(new_database: NewDatabase) -> dict[str, Contender]:
            guard = await stack.enter_async_context(ours(new_database()))
            peer = await stack.enter_async_context(peers.exactly_once(new_database()))
            return {OURS: guard.contend, **peer}

        on_postgres, on_sqlite = await pair(postgres), await pair(sqlite)
        return {
            "postgres_64": report(await alternate(on_postgres, 64, rounds, 1.5)),
            "postgres_1": report(await alternate(on_postgres, 1, rounds, 1)),
            "replay_64": report(await alternate(on_postgres, 64, rounds, 1, repeated=1)),
            "half_repeats_64": report(await alternate(on_postgres, 64, rounds, 1, repeated=0.5)),
            "sqlite_64": report(await alternate(on_sqlite, 64, rounds, 1)),
            "sqlite_1": report(await alternate(on_sqlite, 1, rounds, 0.5)),
        }


async def against_others(postgres: NewDatabase, rounds: int) -> dict[str, Any]:
    """Apart from the peer's rounds, which DBOS's background threads would disturb."""
    async with AsyncExitStack() as stack:
        contenders = {
            OURS: (await stack.enter_async_context(ours(postgres()))).contend,
            "DBOS": stack.enter_context(peers.dbos(postgres())),
            "Powertools on Redis": stack.enter_context(peers.powertools()),
            "bare driver": await stack.enter_async_context(peers.floor(postgres())),
        }
        return {
            f"floor_{callers}": report(
                await alternate(contenders, callers, rounds, 1), "bare driver"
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
            "large_table": report(await alternate(contenders, 64, rounds, 2), "empty"),
        }
