"""One run: start everything, place the orders amid the faults, let it calm down, and judge."""

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import dataclass

from storefront.stack import deploy
from tests.chaos.havoc import LEASE, Havoc, TemporalServer
from tests.chaos.orders import SKUS, Customers, stories
from tests.chaos.verdict import Verdict, judge, read_doubts
from tests.support.postgres import Cluster

WORKERS = 3
FAULT_RATE = 0.2
ORDERS_A_SECOND = 5
SHORTEST_RUN = 50  # seconds: a few orders are spread out, so that each fault meets some
MOST_OPEN = 60  # a slower machine takes longer, and does not drown
STUCK_AFTER = 180  # seconds after the last order and the last kill, freeze or restart
TIME_TO_SETTLE = 90


@dataclass
class Outcome:
    orders: int
    seconds: float
    faults: Counter
    verdict: Verdict


async def run(folder, *, orders, seed, guarded):
    began = time.monotonic()
    folder.mkdir(parents=True)
    plan = list(stories(orders, seed))
    async with contextlib.AsyncExitStack() as stack:
        postgres, temporal = stack.enter_context(Cluster()), TemporalServer(folder)
        stack.push_async_callback(temporal.stop)
        settings = {"database": postgres.new_database(), "lease": LEASE, "sweep_every": 10}
        address = await temporal.start()
        deployment = await stack.enter_async_context(
            deploy(address, folder, workers=WORKERS, webhooks=guarded, guarded=guarded, **settings)
        )
        await deployment.shop.restock(dict.fromkeys(SKUS, 3 * orders))
        await deployment.sandbox.behave(
            seed=seed, fault_rate=FAULT_RATE, webhook_fault_rate=FAULT_RATE, delivery_takes=1
        )
        customers, havoc = Customers(deployment), Havoc(deployment, postgres, temporal, seed)
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(report_progress(customers, havoc, began))
            placing = group.create_task(place_orders(customers, plan, group))
            await havoc.wreak(is_over=placing.done)
            if still_open := await placing:
                await asyncio.wait(still_open, timeout=STUCK_AFTER)
            for task in (*still_open, reporting):
                task.cancel()
        faults = havoc.done + customers.meddled + Counter(await deployment.sandbox.counts())
        await calm_down(deployment)
        verdict = await judge(deployment, plan, customers.statuses, havoc.died_unprovoked)
    return Outcome(orders, time.monotonic() - began, faults, verdict)


async def place_orders(customers, plan, group):
    """Returns the tasks of the orders that are still open."""
    still_open = set()
    for story in plan:
        if len(still_open) >= MOST_OPEN:
            ended, _ = await asyncio.wait(
                still_open, timeout=STUCK_AFTER, return_when=asyncio.FIRST_COMPLETED
            )
            if not ended:
                break  # nothing moves any more, and the rest count as stuck too
        task = group.create_task(customers.live(story))
        still_open.add(task)
        task.add_done_callback(still_open.discard)
        await asyncio.sleep(max(1 / ORDERS_A_SECOND, SHORTEST_RUN / len(plan)))
    return still_open


async def calm_down(deployment):
    """Wait for late requests to land, and for the sweeper. What is left is the judge's."""
    await deployment.sandbox.behave(fault_rate=0, webhook_fault_rate=0)
    give_up = time.monotonic() + TIME_TO_SETTLE
    while time.monotonic() < give_up:
        landed = not (await deployment.sandbox.counts())["in_flight"]
        if landed and (not deployment.guarded or (await read_doubts(deployment)).at_rest):
            return
        await asyncio.sleep(2)


async def report_progress(customers, havoc, began):
    while True:
        await asyncio.sleep(15)
        print(
            f"{time.monotonic() - began:5.0f} s: {customers.submitted} placed, "
            f"{len(customers.statuses)} ended, {havoc.done.total()} kills, freezes and restarts",
            flush=True,
        )
