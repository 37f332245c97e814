"""An effect whose outcome its workflow never heard does not stand without a review."""

import asyncio
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from temporal_once import OncePlugin, guarded
from temporal_once.workflow import execute
from tests.support.codec import encrypting
from tests.support.waiting import eventually
from tests.workflow.conftest import SCRIPTS, Scene, Scripted, options
from tests.workflow.test_overtaking import call, child, deposit, refund, unreachable

ABANDON = workflow.ActivityCancellationType.ABANDON
PATIENT = options(attempts=1) | {"start_to_close_timeout": timedelta(seconds=30)}


@pytest.fixture
def url(postgres_url):
    return postgres_url


def worker(scene, deposit_takes=2.5, **more):
    @guarded(key="order")
    @activity.defn(name="deposit")
    async def slow(order: str) -> str:
        receipt = await scene.gateway.send(order, "deposit")
        await asyncio.sleep(deposit_takes)
        return receipt

    plugin = OncePlugin(scene.url, sweep_every=timedelta(seconds=1))
    return scene.worker(slow, scene.gateway.guarded("refund"), plugins=[plugin], **more)


def plain(order, **more):
    return workflow.execute_activity("deposit", order, **PATIENT, **more)


WAYS = {
    "execute": lambda order: execute("deposit", order, **PATIENT),
    "abandoned": lambda order: plain(order, cancellation_type=ABANDON),
    "gather": lambda order: asyncio.gather(plain(order)),
}


def hurried(way, then):
    async def script(order):
        with suppress(Exception):
            async with asyncio.timeout(1.5):
                return await way(order)
        return await then(order)

    return script


async def give_up(order):
    raise ApplicationError("too slow")


@pytest.mark.parametrize("way", WAYS)
async def test_a_run_that_closes_without_the_result_leaves_a_review(scene, way):
    async with worker(scene):
        with pytest.raises(WorkflowFailureError):
            await scene.run(hurried(WAYS[way], give_up))
        [review] = await eventually(scene.reviews)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit"])


async def test_a_second_call_that_is_cancelled_too_has_not_heard_either(scene):
    async def again(order):
        plain_call = workflow.start_activity("deposit", order, cancellation_type=ABANDON, **PATIENT)
        await workflow.sleep(0.1)
        plain_call.cancel()
        await workflow.sleep(8)  # Its attempt is given the stored result meanwhile.

    # The first deposit must outlast both timers, or the second call has its result in time.
    async with worker(scene, deposit_takes=7):
        await scene.run(hurried(WAYS["abandoned"], again))
        [review] = await eventually(scene.reviews)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit"])


async def test_a_local_call_is_found_without_an_event(scene):
    async def script(order):
        main = asyncio.current_task()
        local = workflow.start_local_activity("refund", order, **PATIENT)
        local.add_done_callback(lambda _: main.cancel())

        async def branch():
            await local

        with suppress(asyncio.CancelledError):
            await asyncio.gather(branch())

    async with worker(scene):
        await scene.run(script)
        [review] = await eventually(scene.reviews)
    assert (review.kind, scene.ledger) == ("uncollected", ["refund"])


async def test_another_run_that_collects_it_does_not_make_up_for_a_refund(scene):
    async with worker(scene):
        await scene.run(hurried(WAYS["execute"], refund))
        assert await scene.run(plain) == "deposit receipt"
        [review] = await eventually(scene.reviews)
    assert (review.kind, sorted(scene.ledger)) == ("uncollected", ["deposit", "refund"])


@pytest.mark.parametrize("way", [plain, *WAYS.values()])
async def test_a_run_that_gets_the_result_after_all_leaves_none(scene, way):
    async with worker(scene):
        assert await scene.run(hurried(way, plain)) == "deposit receipt"
        await asyncio.sleep(6)  # A review would open after three sweeps.
    assert (await scene.reviews(), scene.ledger) == ([], ["deposit"])


async def test_a_child_may_try_again_what_its_sibling_gave_up(scene):
    async def script(order):
        with suppress(Exception):
            await child(deposit, order)
        await child(deposit, order)
        await call("courier", order)

    async with scene.worker(unreachable(scene), scene.gateway.guarded("courier")):
        await asyncio.wait_for(scene.run(script), 30)
    assert (await scene.reviews(), scene.ledger) == ([], ["deposit", "courier"])


async def test_a_cancellation_that_comes_with_the_result_waits_its_turn(scene):
    async def script(order):
        heard, handle = [], workflow.start_activity("refund", order, **PATIENT)
        handle.add_done_callback(lambda _: listening.cancel())

        async def listen():
            heard.append(await handle)
            await workflow.sleep(60)

        listening = asyncio.create_task(listen())
        await workflow.wait([listening])
        return heard

    async with worker(scene):
        assert await asyncio.wait_for(scene.run(script), 30) == ["refund receipt"]


async def in_a_task_group(order):
    async with asyncio.TaskGroup() as group:
        group.create_task(plain(order))


def started(order):
    return workflow.start_activity("deposit", order, **PATIENT)


DROPPING = {
    "gather": WAYS["gather"],
    "task group": in_a_task_group,
    "wait_for": lambda order: asyncio.wait_for(plain(order), 20),
    "wait_for that has timed out": lambda order: asyncio.wait_for(plain(order), 1),
    "wait_for of a handle": lambda order: asyncio.wait_for(started(order), 1),
}
if sys.version_info >= (3, 12):  # It then awaits in the caller's own task, and drops nothing.
    DROPPING = {name: way for name, way in DROPPING.items() if "wait_for" not in name}


async def wait_out(order):
    await workflow.sleep(3)


@pytest.mark.parametrize("way", DROPPING)
async def test_a_result_that_a_branch_throws_away_leaves_a_review(scene, way):
    async with worker(scene):
        await scene.run(lambda order: asyncio.gather(hurried(DROPPING[way], wait_out)(order)))
        [review] = await eventually(scene.reviews)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit"])


def outlasting_cancellation(order):
    waits = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
    return execute("deposit", order, **PATIENT, cancellation_type=waits)


@pytest.mark.parametrize("is_thrown_away", [True, False])
async def test_a_result_that_outlasts_the_cancellation_of_execute(scene, is_thrown_away):
    def way(order):
        call = outlasting_cancellation(order)
        return asyncio.gather(call) if is_thrown_away else call

    async with worker(scene):
        heard = await scene.run(hurried(way, wait_out))
        await (eventually(scene.reviews, timeout=30) if is_thrown_away else asyncio.sleep(6))
    kinds = [review.kind for review in await scene.reviews()]
    expected = (None, ["uncollected"]) if is_thrown_away else ("deposit receipt", [])
    assert ((heard, kinds), scene.ledger) == (expected, ["deposit"])


async def test_an_outcome_that_comes_while_the_run_is_closing_is_not_heard(scene):
    class SlowToFlag(Interceptor):
        def intercept_activity(self, next):
            return Slowed(next)

    class Slowed(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            result = await self.next.execute_activity(input)
            await asyncio.sleep(6 if activity.info().activity_type == "temporal_once.flag" else 0)
            return result

    async def script(order):
        handle = started(order)
        await workflow.sleep(1)
        handle.cancel()
        await workflow.sleep(0.3)

    async with worker(scene, interceptors=[SlowToFlag()]):
        await scene.run(script)
        [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit"])


def grandchild(order):
    return child(plain, order)


@pytest.mark.parametrize("way", ["gather", "task group", "gather, two levels up"])
async def test_a_childs_result_that_is_thrown_away_leaves_a_review(scene, way):
    async def waits_for_a_child(order):
        if way != "task group":
            return await asyncio.gather(child(plain if way == "gather" else grandchild, order))
        async with asyncio.TaskGroup() as group:
            return group.create_task(child(plain, order))

    async with worker(scene):
        await scene.run(hurried(waits_for_a_child, refund))
        [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit", "refund"])


async def test_a_cancelled_child_whose_result_is_read_leaves_no_review(scene):
    async with worker(scene):
        heard = await scene.run(hurried(lambda order: child(grandchild, order), refund))
        await asyncio.sleep(6)
    assert (heard, await scene.reviews(), scene.ledger) == ("deposit receipt", [], ["deposit"])


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_cancelled_handle_is_reviewed_unless_its_result_is_read(scene, is_read):
    async def script(order):
        handle = started(order)
        await workflow.sleep(1)
        handle.cancel()
        await workflow.wait_condition(handle.done)
        return await handle if is_read else None

    async with worker(scene):
        await scene.run(script)
        await (asyncio.sleep(6) if is_read else eventually(scene.reviews))
    kinds = [review.kind for review in await scene.reviews()]
    assert (kinds, scene.ledger) == ([] if is_read else ["uncollected"], ["deposit"])


async def test_branches_that_are_cancelled_and_awaited_leave_no_review(scene):
    async def script(order):
        branches = [asyncio.create_task(plain(f"{order} {n}")) for n in range(2)]
        await workflow.sleep(1)
        for branch in branches:
            branch.cancel()
        return await asyncio.gather(*branches)

    async with worker(scene):
        assert await scene.run(script) == ["deposit receipt"] * 2
        await asyncio.sleep(6)
    assert await scene.reviews() == []


@pytest.mark.parametrize(("timeout", "delay"), [(1.5, 2.5), (2.5, 1.5)])
async def test_a_timeout_that_comes_with_a_childs_result_does_not_hide_it(scene, timeout, delay):
    async def pay_later(order):
        await workflow.sleep(delay)
        return await refund(order)

    async def script(order):
        SCRIPTS["pay later"] = pay_later
        async with asyncio.timeout(timeout):
            receipt = await workflow.execute_child_workflow(
                Scripted.run, args=["pay later", order], task_queue=elsewhere.task_queue
            )
        await workflow.sleep(0.1)
        return receipt

    async def has_child_started():
        events = (await handle.fetch_history()).events[::-1]
        kind = "child_workflow_execution_started_event_attributes"
        started = any(event.HasField(kind) for event in events)
        return started and events[0].HasField("workflow_task_completed_event_attributes")

    elsewhere = Scene(scene.client, f"{scene.task_queue}-children", scene.url, scene.provider)
    async with worker(elsewhere):
        async with worker(scene):
            handle = await scene.start(script)
            await eventually(has_child_started)
        await scene.sent("refund")
        await asyncio.sleep(2)  # The parent's next workflow task then holds both events.
        async with worker(scene):
            assert await handle.result() == "refund receipt"


async def test_an_abandoned_call_that_fails_just_as_it_times_out_still_ends(scene):
    async def script(order):
        chosen = {"task_queue": elsewhere.task_queue, "cancellation_type": ABANDON}
        with suppress(TimeoutError, ActivityError):
            await asyncio.wait_for(workflow.start_activity("refund", order, **PATIENT, **chosen), 3)
        return "went on"

    async def has_event(kind):
        events = (await handle.fetch_history()).events
        return any(event.HasField(f"{kind}_event_attributes") for event in events)

    elsewhere = Scene(scene.client, f"{scene.task_queue}-payments", scene.url, scene.provider)
    scene.fault("refund", "reply lost")
    async with worker(scene):
        handle = await scene.start(script)
        await eventually(lambda: has_event("activity_task_scheduled"))
    async with worker(elsewhere):
        await eventually(lambda: has_event("timer_fired"))  # The next workflow task has both.
        async with worker(scene):
            assert await asyncio.wait_for(handle.result(), 20) == "went on"


async def test_an_uncollected_effect_on_a_queue_that_has_lost_its_workers_is_reviewed(scene):
    async def script(order):
        signals = []
        workflow.set_signal_handler("close", lambda: signals.append(1))
        chosen = {"task_queue": elsewhere.task_queue, "cancellation_type": ABANDON}
        with suppress(TimeoutError, ActivityError):
            await asyncio.wait_for(plain(order, **chosen), 1.5)
        await refund(order)
        await workflow.wait_condition(lambda: signals)

    async def has_two_effects():
        return await scene.states() == {"deposit": "succeeded", "refund": "succeeded"}

    elsewhere = Scene(scene.client, f"{scene.task_queue}-payments", scene.url, scene.provider)
    async with worker(scene):
        async with worker(elsewhere):
            handle = await scene.start(script)
            await scene.sent("refund")
            await eventually(has_two_effects)
        await handle.signal("close")
        await handle.result()
        [review] = await eventually(scene.reviews, timeout=40)
    assert (review.kind, review.name) == ("uncollected", "deposit")


async def test_an_abandoned_call_that_is_cancelled_with_its_result_leaves_a_review(scene):
    async def script(order):
        handle = workflow.start_activity("refund", order, cancellation_type=ABANDON, **PATIENT)
        handle.add_done_callback(lambda _: listening.cancel())

        async def listen():
            await handle

        listening = asyncio.create_task(listen())
        await workflow.wait([listening])
        return listening.cancelled()

    async with worker(scene):
        assert await scene.run(script)
        [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["refund"])


async def test_a_cancellation_that_comes_with_a_childs_result_waits_its_turn(scene):
    async def script(order):
        SCRIPTS["refund"] = refund
        heard = []
        handle = await workflow.start_child_workflow(Scripted.run, args=["refund", order])
        handle.add_done_callback(lambda _: listening.cancel())

        async def listen():
            heard.append(await handle)
            await workflow.sleep(60)

        listening = asyncio.create_task(listen())
        await workflow.wait([listening])
        return heard

    async with worker(scene):
        assert await asyncio.wait_for(scene.run(script), 30) == ["refund receipt"]


@pytest.mark.parametrize("only_replays", [False, True])
async def test_a_child_that_completes_as_its_waiter_gives_up_leaves_a_review(scene, only_replays):
    async def script(order):
        SCRIPTS["refund"] = refund
        handle = await workflow.start_child_workflow(Scripted.run, args=["refund", order])
        handle.add_done_callback(lambda _: waiting.cancel())

        async def listen():
            return await handle

        async def wait():
            await asyncio.gather(listen())

        waiting = asyncio.create_task(wait())
        await workflow.wait([waiting])
        return waiting.cancelled()

    async with worker(scene):
        for _ in range(1 + only_replays):
            assert await scene.run(script)
            [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["refund"])


async def test_an_abandoned_local_call_is_found_though_another_workflow_called_first(scene):
    async def script(order):
        abandoned = {"cancellation_type": ABANDON, **PATIENT}
        handle = workflow.start_local_activity("refund", order, **abandoned)
        handle.add_done_callback(lambda _: listening.cancel())

        async def listen():
            await handle

        listening = asyncio.create_task(listen())
        await workflow.wait([listening])
        return listening.cancelled()

    scene.fault("refund", "request dropped")
    async with worker(scene):
        first = await scene.start(
            lambda order: workflow.execute_activity("refund", order, **PATIENT)
        )
        with pytest.raises(WorkflowFailureError):
            await first.result()
        assert await scene.run(script)
        [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["refund"])


async def withdrawn(order):
    """Cancel a deposit in the workflow task that made it, so that it is never scheduled."""
    depositing = asyncio.create_task(execute("deposit", order, **PATIENT))
    await asyncio.sleep(0)
    depositing.cancel()
    await workflow.wait([depositing])
    raise ApplicationError("too slow")


@pytest.mark.parametrize("way", [withdrawn, lambda order: child(withdrawn, order)])
async def test_a_call_that_was_cancelled_before_it_was_scheduled_is_flagged(scene, way):
    async with worker(scene):
        assert await scene.run(hurried(way, refund)) == "refund receipt"
        await scene.start(plain)
        [review] = await eventually(scene.reviews, timeout=20)
    assert (review.kind, scene.ledger) == ("overtaken", ["refund"])


@pytest.mark.parametrize("way", [withdrawn, lambda order: child(withdrawn, order)])
async def test_such_a_call_is_flagged_through_a_codec(scene, way):
    scene.client = Client(**scene.client.config() | {"data_converter": encrypting})
    async with worker(scene):
        assert await scene.run(hurried(way, refund)) == "refund receipt"
        await scene.start(plain)
        [review] = await eventually(scene.reviews, timeout=20)
    assert (review.kind, scene.ledger) == ("overtaken", ["refund"])


async def test_such_a_call_with_arguments_too_large_to_report_does_not_end_its_workflow(scene):
    async with worker(scene):
        script = hurried(lambda order: withdrawn(order * 400_000), refund)
        assert await scene.run(script) == "refund receipt"


async def failing():
    await workflow.sleep(1)
    raise ApplicationError("declined")


async def beside_a_failure(order):
    async with asyncio.TaskGroup() as group:
        group.create_task(plain(order))
        group.create_task(failing())


def timed(*waits):
    return asyncio.wait_for(asyncio.gather(*waits), 1)


GOING_ON = {
    "wait_for of gather": lambda order: timed(plain(order)),
    "wait_for of gather of a handle": lambda order: timed(started(order)),
    "wait_for of gather with a timer": lambda order: timed(plain(order), workflow.sleep(99)),
    "wait_for of gather of a child": lambda order: timed(child(plain, order)),
    "task group": beside_a_failure,
    "gather": lambda order: asyncio.gather(plain(order), failing()),
    "gather of a handle": lambda order: asyncio.gather(started(order), failing()),
    "gather of execute": lambda order: asyncio.gather(WAYS["execute"](order), failing()),
    "shield": lambda order: asyncio.wait_for(asyncio.shield(started(order)), 1),
    "wait": lambda order: workflow.wait([started(order)], timeout=1),
}


@pytest.mark.parametrize("pause", [0, 4])
async def test_a_workflow_that_stops_waiting_and_falls_back_leaves_a_review(scene, pause):
    # A branch of `gather` that lives to get its result has heard it, whatever it does with that.
    ways = [way for way in GOING_ON if not (pause and way in ("gather", "gather of execute"))]

    def falling_back(way):
        async def script(order):
            with suppress(Exception):
                await GOING_ON[way](f"{order} {way}")
            await refund(f"{order} {way}")
            await asyncio.sleep(pause)

        script.__qualname__ += way
        return scene.run(script)

    async def reviewed():
        orders = [review.key["order"] for review in await scene.reviews()]
        return {order.partition(" ")[2] for order in orders}

    async with worker(scene):
        await asyncio.gather(*map(falling_back, ways))
        with suppress(TimeoutError):
            async with asyncio.timeout(25):
                while await reviewed() != set(ways):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
    assert await reviewed() == set(ways)


async def test_results_that_are_waited_for_and_a_child_that_is_tidied_up_leave_no_review(scene):
    async def script(order):
        SCRIPTS["refund"] = refund
        finished = await workflow.start_child_workflow(Scripted.run, args=["refund", order])
        handles = [started(f"{order} {n}") for n in range(3)]
        await workflow.wait(handles[:1], timeout=0.1)
        await asyncio.gather(handles[1], workflow.wait(handles[2:]), plain(order), finished)
        finished.cancel()
        return await handles[0]

    async with worker(scene):
        handle = await scene.start(script)
        assert await handle.result() == "deposit receipt"
    events = (await handle.fetch_history()).events
    assert not any(event.HasField("marker_recorded_event_attributes") for event in events)


async def test_a_dropped_result_is_found_though_the_childs_call_was_never_scheduled(scene):
    async def script(order):
        SCRIPTS["plain"] = plain
        elsewhere = {"task_queue": children.task_queue}
        with suppress(TimeoutError):
            await timed(
                workflow.execute_child_workflow(Scripted.run, args=["plain", order], **elsewhere)
            )
        await refund(order)

    children = Scene(scene.client, f"{scene.task_queue}-children", scene.url, scene.provider)
    async with worker(scene):
        await scene.run(plain)
        handle = await scene.start(script)
        await asyncio.sleep(3)  # The child's first workflow task then holds its cancellation.
        async with worker(children):
            await handle.result()
            [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, scene.ledger) == ("uncollected", ["deposit", "refund"])
