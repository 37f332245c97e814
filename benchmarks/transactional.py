"""Effects that commit with their record, against the same in the first release."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import psycopg
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine
from temporalio import activity

from benchmarks.format_1 import COMMIT, format_1
from benchmarks.ours import KEY, ours
from benchmarks.shapes import SHAPES, Shape
from benchmarks.workload import Charge, Contender, alternate, in_tasks, report
from temporal_once import current_operation, guarded

SALE = "INSERT INTO sales VALUES (1)"
# That commit's own benchmark has the same activity.
_TURNS_ON_REQUEST = """
import asyncio, sys
from benchmarks.ours import ours
from benchmarks.shapes import sell
from benchmarks.workload import charges, rate

async def main():
    async with ours(sys.argv[1], sell) as guard:
        for line in sys.stdin:
            count, callers = map(int, line.split())
            print(count / await rate(guard.contend, charges(count), callers), flush=True)

asyncio.run(main())
"""


def selling(shape: Shape) -> Callable[..., Any]:
    @guarded(key=KEY, transactional=True)
    @activity.defn
    async def sell(request: shape.request) -> None:
        await current_operation().connection.execute(text(SALE))

    return sell


@asynccontextmanager
async def _as_first_released(url: str) -> AsyncIterator[Contender]:
    with format_1(benchmarks=True) as environment:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *("-P", "-c", _TURNS_ON_REQUEST, url),
            env=environment,
            stdin=pipe,
            stdout=pipe,
        )

        async def contender(requests: Sequence[Charge], callers: int) -> float:
            process.stdin.write(f"{len(requests)} {callers}\n".encode())
            return float(await process.stdout.readline())

        try:
            yield contender
        finally:
            process.stdin.close()
            await process.wait()


@asynccontextmanager
async def _unguarded(url: str) -> AsyncIterator[Contender]:
    """The activity's own transaction and nothing else, which no guard can beat."""
    engine = create_async_engine(make_url(url).set(drivername="postgresql+psycopg"), pool_size=8)

    async def sell(_: Charge) -> None:
        async with engine.begin() as connection:
            await connection.execute(text(SALE))

    yield in_tasks(sell)
    await engine.dispose()


async def against_the_first_release(postgres: Callable[[], str], rounds: int) -> dict[str, Any]:
    def with_sales() -> str:
        with psycopg.connect(url := postgres()) as connection:
            connection.execute("CREATE TABLE sales (n int)")
        return url

    async with AsyncExitStack() as stack:
        contenders = {COMMIT: await stack.enter_async_context(_as_first_released(with_sales()))}
        for shape in SHAPES:
            guard = await stack.enter_async_context(ours(with_sales(), selling(shape), shape=shape))
            contenders[shape.name] = guard.contend
        contenders["unguarded"] = await stack.enter_async_context(_unguarded(with_sales()))
        return {"transactional_8": report(await alternate(contenders, 8, rounds, 0.5), COMMIT)}
