"""The call that every contender guards, and the ways of making many of them."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from pydantic import BaseModel


class Charge(BaseModel):
    tenant: str
    order_id: str
    amount: Decimal
    currency: str = "EUR"
    note: str = ""


class Receipt(BaseModel):
    id: str
    note: str = ""


# Guards requests with this many callers at once. One that prepares first returns its own time.
Contender = Callable[[Sequence[Charge], int], Awaitable[float | None]]


def charges(count: int, note: str = "") -> list[Charge]:
    """Random order ids: an index finds them harder than sequential ones."""
    return [
        Charge(
            tenant=f"shop-{n % 50:02}",
            order_id=f"order-{random.randrange(10**17, 10**18)}",
            amount=Decimal("19.90"),
            note=note,
        )
        for n in range(count)
    ]


def receipt_for(request: Charge) -> Receipt:
    return Receipt(id=f"ch_{request.order_id}", note=request.note)


def in_tasks(call: Callable[[Any], Awaitable[Any]]) -> Contender:
    async def contender(requests: Sequence[Any], callers: int) -> None:
        waiting = iter(requests)

        async def caller() -> None:
            for request in waiting:
                await call(request)

        await asyncio.gather(*(caller() for _ in range(callers)))

    return contender


def in_threads(call: Callable[[Charge], Any]) -> Contender:
    async def contender(requests: Sequence[Charge], callers: int) -> None:
        waiting = iter(requests)

        def caller() -> None:
            for request in waiting:
                call(request)

        with ThreadPoolExecutor(callers) as pool:
            await asyncio.gather(
                *(asyncio.wrap_future(pool.submit(caller)) for _ in range(callers))
            )

    return contender


async def rate(contender: Contender, requests: Sequence[Charge], callers: int) -> float:
    began = time.perf_counter()
    took = await contender(requests, callers)
    return len(requests) / (took or time.perf_counter() - began)


async def alternate(
    contenders: dict[str, Contender],
    callers: int,
    rounds: int,
    seconds: float,
    *,
    repeated: float = 0,
) -> dict[str, list[float]]:
    """Calls a second in each round. Contenders take turns, so a noisy moment hits them alike.

    `repeated` is the share of calls, picked at random, whose key is settled already.
    """
    sizes = {}
    for name, contender in contenders.items():
        await contender(charges(2), 1)  # connections open lazily, and not all of them safely
        await contender(charges(2 * callers), callers)
        sizes[name] = max(
            int(await rate(contender, charges(200 + 8 * callers), callers) * seconds), callers
        )
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            requests = charges(sizes[name])
            if repeated:
                await contender(random.sample(requests, int(len(requests) * repeated)), callers)
            rates[name].append(await rate(contender, requests, callers))
    return rates


def summary(values: Sequence[float]) -> dict[str, float]:
    return {
        "median": round(statistics.median(values), 3),
        "min": round(min(values), 3),
        "max": round(max(values), 3),
    }


def report(rates: dict[str, list[float]], *others: str) -> dict[str, Any]:
    """Each contender over the fastest of `others`, round by round. The value is the worst."""
    best = max((rates[name] for name in others), key=statistics.median)
    ratios = {
        name: summary([ours / theirs for ours, theirs in zip(values, best, strict=True)])
        for name, values in rates.items()
        if name not in others
    }
    return {
        "value": min(ratio["median"] for ratio in ratios.values()),
        "ratios": ratios,
        "calls_per_second": {name: summary(values) for name, values in rates.items()},
    }
