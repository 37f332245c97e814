"""Runs the benchmarks on throwaway local servers, and writes build/bench.json."""

import asyncio
import json
import logging
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from benchmarks import shapes, store, through_temporal
from storefront.stack import temporal_server
from tests.support.postgres import Cluster

OUTPUT = Path("build/bench.json")
TARGETS = {
    "postgres_64": 10,
    "postgres_1": 1.25,
    "sqlite_64": 2,
    "replay_64": 10,
    "end_to_end": 0.9,
    "large_table": 0.8,
}
PARTS = ("peers", "others", "temporal", "recovery", "shapes", "distance", "footprint", "large")


async def measure(
    part: str, rounds: int, scale: float, cluster: Cluster, folder: str
) -> dict[str, Any]:
    postgres = cluster.new_database

    def sqlite() -> str:
        return f"sqlite:///{folder}/{uuid.uuid4()}.db"

    databases = {"postgres": postgres, "sqlite": sqlite}

    async def with_temporal(work: Callable[[Client], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        async with temporal_server() as address:
            return await work(await Client.connect(address, data_converter=pydantic_data_converter))

    async def recovery(client: Client) -> dict[str, Any]:
        imports = await through_temporal.sandbox_import(client, sqlite())
        return imports | await through_temporal.recovery(client, postgres(), folder)

    async def on_each_database(client: Client) -> dict[str, Any]:
        doubts = int(100_000 * scale)
        return {
            f"shapes_{name}": await shapes.shapes(client, new, doubts)
            for name, new in databases.items()
        }

    return await {
        "peers": lambda: store.against_the_peer(postgres, sqlite, rounds),
        "others": lambda: store.against_others(postgres, rounds),
        "temporal": lambda: with_temporal(
            lambda c: through_temporal.throughput(c, databases, rounds)
        ),
        "recovery": lambda: with_temporal(recovery),
        "shapes": lambda: with_temporal(on_each_database),
        "distance": lambda: shapes.at_a_distance(postgres, rounds),
        "footprint": lambda: shapes.footprint(postgres(), int(1_000_000 * scale)),
        "large": lambda: store.large_table(postgres, rounds, int(2_000_000 * scale)),
    }[part]()


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--scale", type=click.FloatRange(0.01), default=1.0, help="Shrinks the large runs.")
def main(parts: tuple[str, ...], rounds: int, scale: float) -> None:
    logging.disable(logging.WARNING)  # doubts are made on purpose
    details = json.loads(OUTPUT.read_text())["details"] if parts and OUTPUT.exists() else {}
    OUTPUT.parent.mkdir(exist_ok=True)
    for part in parts or PARTS:
        with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
            found = asyncio.run(measure(part, rounds, scale, cluster, folder))
        for name, figures in found.items():
            click.echo(f"{name}: {json.dumps(figures)}")
        details |= found
        medians = {name: details[name]["ratio"]["median"] for name in TARGETS if name in details}
        OUTPUT.write_text(json.dumps({**medians, "details": details}, indent=2) + "\n")
    for name, median in medians.items():
        verdict = "met" if median >= TARGETS[name] else "MISSED"
        click.echo(f"{name:<12}{median:>7.2f}   target {TARGETS[name]:<5} {verdict}")


if __name__ == "__main__":
    main()
