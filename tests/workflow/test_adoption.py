"""Apps that were written without the guard, under every fault, with it and without."""

import asyncio
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.worker import Replayer, Worker

from temporal_once import OncePlugin
from temporal_once.operator import Operator
from tests.support.waiting import eventually
from tests.worker.conftest import activities_in
from tests.workflow import serving
from tests.workflow.apps import UNDOS, Branches, Order, Transfer
from tests.workflow.earlier import Earlier

FAULTS = {
    "reply lost": "reply lost",
    "request dropped": "request dropped",
    "look-up down": "reply lost",
    "decline": "decline",
    "cancel": "reply held",
    "cancel in transit": "request held",
    "kill": "reply held",
    "kill in transit": "request held",
}
# Each compensation, and the step whose refusal leads to it with something to undo.
REACHED_BY = {"refund": "deposit", "release": "ship", "void": "ship", "recall": "confirm"}


class Case(NamedTuple):
    app: type
    step: str
    fault: str


CASES = [
    Case(app, step, fault)
    for app, steps in (
        (Transfer, ("withdraw", "deposit", "refund")),
        (Order, (*UNDOS, "confirm", *UNDOS.values())),
    )
    for step in steps
    for fault in FAULTS
]
# No guard can balance the books if the provider or the user stops the compensation itself.
STOPPED = [
    case
    for case in CASES
    if (case.step in REACHED_BY and case.fault == "decline")
    or (case.step, case.fault) == ("refund", "cancel in transit")
]


def is_balanced(app, effects, has_completed):
    count = Counter(effects)
    if app is Transfer:
        return count["withdraw"] == count["deposit"] + count["refund"] <= 1 and (
            count["deposit"] == has_completed
        )
    return count["confirm"] == has_completed and all(
        count[step] <= 1 and count[step] - count[undo] == has_completed
        for step, undo in UNDOS.items()
    )


class Trial:
    def __init__(self, client, task_queue, provider, database):
        self.client, self.task_queue, self.provider = client, task_queue, provider
        self.database = database
        self.outcomes, self.histories = {}, []

    def order(self, case):
        return f"{self.task_queue} {case.step} {case.fault}"

    async def begin(self, case):
        order, faults = self.order(case), self.provider.faults
        # On a slow machine a refusal can time out, and the retry must be refused too.
        refusals = ["decline"] * 10
        faults[order, case.step] += refusals if case.fault == "decline" else [FAULTS[case.fault]]
        if case.step in REACHED_BY:
            faults[order, REACHED_BY[case.step]] += refusals
        if case.fault == "look-up down":
            # From the fault on: the steps before it have nothing to ask.
            self.provider.look_up_down.add(order)
        handle = await self.client.start_workflow(
            case.app.run, order, id=order, task_queue=self.task_queue
        )
        await eventually(lambda: self.provider.requests[order, case.step], timeout=120)
        return handle

    async def end(self, case, handle):
        async def is_out_of_attempts():
            return f"{case.step}.status" in await activities_in(handle)

        if case.fault.startswith("cancel"):
            await handle.cancel()
        if case.fault == "look-up down" and self.database:
            await eventually(is_out_of_attempts, timeout=120, every=1)
            self.provider.look_up_down.remove(handle.id)
        has_completed = True
        try:
            await handle.result()
        except WorkflowFailureError:
            has_completed = False
        self.outcomes[case] = has_completed
        self.histories.append(await handle.fetch_history())

    async def run(self):
        arguments = [self.task_queue, self.provider.url, self.database or ""]
        address = self.client.service_client.config.target_host
        doomed = await asyncio.create_subprocess_exec(
            sys.executable, "-m", serving.__name__, address, *arguments
        )
        kills = [case for case in CASES if case.fault.startswith("kill")]
        try:
            handles = await asyncio.gather(*map(self.begin, kills))
        finally:
            doomed.kill()
            await doomed.wait()

        at_once = asyncio.Semaphore(16)  # more would time out steps that are to meet no fault

        async def whole(case):
            async with at_once:
                handle = await self.begin(case)
            await self.end(case, handle)

        async with serving.worker(self.client, *arguments):
            others = (whole(case) for case in CASES if case not in kills)
            await asyncio.gather(*map(self.end, kills, handles), *others)
        return self

    def effects(self, case):
        return self.provider.ledger[self.order(case)]

    def is_balanced(self, case):
        return is_balanced(case.app, self.effects(case), self.outcomes[case])


async def replay(histories, url):
    known = serving.activities("", is_guarded=True)  # as in a process that has the declarations
    replayer = Replayer(workflows=[*serving.WORKFLOWS, Earlier], plugins=[OncePlugin(url)])

    async def each():
        for history in histories:
            yield history

    await replayer.replay_workflows(each())
    del known


@pytest.mark.timeout(400)
async def test_the_ledger_balances_and_no_outcome_is_worse(
    client, task_queue, provider, postgres_url
):
    without = await Trial(client, f"{task_queue}-plain", provider, None).run()
    guarded = await Trial(client, task_queue, provider, postgres_url).run()

    unbalanced = {case: guarded.effects(case) for case in CASES if not guarded.is_balanced(case)}
    assert unbalanced == {case: without.effects(case) for case in STOPPED}
    async with Operator(postgres_url) as operator:
        reviews = await operator.reviews()
    assert sorted(r.name for r in reviews if r.kind == "undo_failed") == sorted(UNDOS)
    completed = [case for case in CASES if without.outcomes[case]]
    assert [case for case in completed if not guarded.outcomes[case]] == []
    harmed = [case for case in CASES if not (case in STOPPED or without.is_balanced(case))]
    print(f"{len(CASES)} cases; without the guard, {len(harmed)} did not balance")
    assert {case.fault for case in harmed} >= {"reply lost", "cancel", "kill"}
    await replay(without.histories + guarded.histories, postgres_url)


async def test_branches_whose_results_arrive_together_replay(client, task_queue, provider, url):
    async def count(handle, kind):
        return sum(event.HasField(kind) for event in (await handle.fetch_history()).events)

    async def each_has(number, kind):
        return all([await count(handle, kind) >= number for handle in handles])

    def deciding():
        return Worker(client, task_queue=task_queue, workflows=[Branches], max_cached_workflows=0)

    orders = [f"{task_queue}-{number}" for number in range(6)]
    for order in orders[:3]:
        provider.faults[order, "charge"] += ["request dropped"] * 3
    handles = [
        await client.start_workflow(Branches.run, order, id=order, task_queue=task_queue)
        for order in orders
    ]
    async with deciding():
        await eventually(lambda: each_has(4, "activity_task_scheduled_event_attributes"))
    async with Worker(
        client, task_queue=task_queue, activities=serving.activities(provider.url, False)
    ):
        await eventually(lambda: each_has(4, "activity_task_started_event_attributes"))
        async with deciding():
            await asyncio.gather(*(handle.result() for handle in handles))
    await replay([await handle.fetch_history() for handle in handles], url)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("histories").glob("*.json")), ids=lambda path: path.stem
)
async def test_histories_of_format_1_replay(path, url):
    await replay([WorkflowHistory.from_json(path.stem, path.read_text())], url)
