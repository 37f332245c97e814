"""Housekeeping and restores cope with a workflow that has had thousands of effects."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

from temporal_once import (
    Applied,
    NotFound,
    OncePlugin,
    guarded,
    guarded_batch,
    status_query,
    with_steps,
)
from temporal_once._store.operations import definitions
from temporal_once.operator import Operator
from temporal_once.testing import OnceEnvironment
from tests.console.visiting import visiting, words_of
from tests.steps.bank import Payout
from tests.support.waiting import eventually
from tests.workflow.conftest import options


class Payroll:
    def __init__(self, sellers):
        self.paid, self.asked, self.asking, self.most_asking = 0, 0, 0, 0

        @guarded_batch(key="seller")
        async def pay(items: dict[str, Payout]) -> dict[str, Applied[None]]:
            self.paid += len(items)
            return dict.fromkeys(items, Applied(None))

        @guarded(key="seller", undoes=pay)
        async def claw_back(payout: Payout) -> None: ...

        @status_query(claw_back, absent_after=timedelta(0))
        async def find_claw_back(payout: Payout):
            self.asked, self.asking = self.asked + 1, self.asking + 1
            self.most_asking = max(self.most_asking, self.asking)
            await asyncio.sleep(0.01)
            self.asking -= 1
            return NotFound()

        @with_steps(pay, claw_back)
        @activity.defn
        async def pay_all() -> int:
            outcomes = await pay([Payout(str(seller)) for seller in range(sellers)])
            return sum(isinstance(outcome, Applied) for outcome in outcomes)

        self.pay_all = pay_all


async def test_one_review_covers_all_that_a_large_run_left_standing(scene):
    payroll, has_paid = Payroll(2_500), asyncio.Event()

    async def script(order):
        await workflow.execute_activity(payroll.pay_all, **options())
        has_paid.set()
        await workflow.sleep(3600)

    plugin = OncePlugin(scene.url, sweep_every=timedelta(seconds=1))
    async with scene.worker(payroll.pay_all, plugins=[plugin]):
        handle = await scene.start(script)
        await eventually(has_paid.is_set, timeout=60)
        await handle.terminate()
        await eventually(scene.reviews, timeout=60)
        await asyncio.sleep(3)  # Later sweeps neither close the review nor open another.
        [review] = await scene.reviews()

    async with Operator(scene.url) as operator:
        [run] = (await operator.show_review(review.id)).abandoned
    assert (review.kind, len(run.operations)) == ("abandoned", 2_500)
    async with visiting(scene.url) as browser:
        page = await browser.get(f"/reviews/{review.id}")
    assert f"For all 2,500, run temporal-once reviews show {review.id}" in words_of(page)
    assert page.text.count('href="/operations/') < 300


async def test_a_batch_that_replays_after_a_restore_asks_about_a_few_undos_at_a_time(
    sqlite_url, monkeypatch
):
    payroll, load, loads = Payroll(300), definitions.load, []
    environment = OnceEnvironment(database=sqlite_url, lease=timedelta(seconds=1))
    await environment.run(payroll.pay_all)
    async with Operator(sqlite_url) as operator:
        await operator.mark_restored()
    await asyncio.sleep(1)  # "Not found" is proof once a lease has passed.
    monkeypatch.setattr(definitions, "load", lambda c: loads.append(c) or load(c))

    assert await environment.run(payroll.pay_all) == 300

    assert payroll.paid == 300 <= payroll.asked
    assert payroll.most_asking <= 32
    assert len(loads) < 50
