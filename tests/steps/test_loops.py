"""An activity that sends in a loop finishes it, with the workflow's code as it was."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from temporal_once import Applied, OncePlugin, StepsUnfinished, with_steps
from temporal_once._store.store import SqlStore
from temporal_once.workflow import execute, failed_with
from tests.steps.mailing import GUESTS, step_for
from tests.support.waiting import eventually
from tests.workflow.conftest import Scene, failure_of, options

CALLS = {
    "plain": workflow.execute_activity,
    "local": workflow.execute_local_activity,
    "execute": execute,
}


def mailed(scene, order="1042"):
    return [effect.removeprefix("invite:") for effect in scene.provider.ledger[order]]


def loop_over(invite, guests, runs=None):
    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> list[str]:
        if runs is not None:
            runs.append(activity.info().attempt)
        return [await invite(order, guest) for guest in (guests() if callable(guests) else guests)]

    return invite_all


@pytest.mark.timeout(400)
async def test_200_mails_survive_timeouts_faults_and_two_kills(scene, temporal_address):
    chance, provider, orders = random.Random(7), scene.provider, ("lets through", "catches")
    provider.latency = 0.1  # So about 20 fit in an attempt.
    for order in orders:
        for guest in chance.sample(GUESTS, 40):
            scene.fault(
                f"invite:{guest}", chance.choice(["reply lost", "request dropped"]), order=order
            )
    command = [
        sys.executable,
        "-m",
        "tests.steps.mailing",
        temporal_address,
        "mail-" + scene.task_queue,
    ]
    command += [provider.url, scene.url]
    process = await asyncio.to_thread(subprocess.Popen, command, stderr=subprocess.DEVNULL)

    async def script(order):
        return await workflow.execute_activity(
            "invite_all",
            order,
            task_queue="mail-" + scene.task_queue,
            start_to_close_timeout=timedelta(seconds=3),
            retry_policy=RetryPolicy(timedelta(seconds=0.05), backoff_coefficient=1),
        )

    try:
        async with scene.worker(max_cached_workflows=10):
            runs = [await scene.start(script, order) for order in orders]
            for count in (60, 140):
                await eventually(lambda count=count: len(mailed(scene, "catches")) >= count, 150)
                process.kill()
                process.wait()
                process = await asyncio.to_thread(
                    subprocess.Popen, command, stderr=subprocess.DEVNULL
                )
            _, unmailed = [await run.result() for run in runs]
    finally:
        process.kill()
        process.wait()
    assert Counter(mailed(scene, "lets through")) == Counter(GUESTS)
    assert Counter(mailed(scene, "catches")) == Counter(set(GUESTS) - set(unmailed))
    assert await scene.reviews() == []


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("fault", ["reply lost", "request dropped"])
async def test_a_step_gives_its_result_or_its_own_error(scene, how, fault):
    scene.fault("invite:b", fault)
    invite_all = loop_over(step_for(scene.gateway, "invite"), "abc", runs := [])
    async with scene.worker(invite_all):
        receipts = await scene.run(lambda order: CALLS[how](invite_all, order, **options()))
    assert receipts == [f"invite:{guest} receipt" for guest in "abc"]
    assert mailed(scene) == ["a", "b", "c"]
    assert runs == ([1] if fault == "reply lost" else [1, 2])


async def test_a_call_without_faults_adds_no_event_and_no_row(scene):
    invite_all = loop_over(step_for(scene.gateway, "invite"), "ab")
    async with scene.worker(invite_all):
        run = await scene.start(
            lambda order: workflow.execute_activity(invite_all, order, **options())
        )
        await run.result()
    assert len((await run.fetch_history()).events) == 11
    store = SqlStore(scene.url)
    count = "SELECT count(*) FROM once_step_calls"
    assert await store.database.read(lambda c: c.exec_driver_sql(count).scalar()) == 0
    await store.close()


@pytest.mark.parametrize("how", CALLS)
async def test_the_workflow_gets_the_bodys_own_error(scene, how):
    scene.fault("invite:b", "request dropped")
    invite_all = loop_over(step_for(scene.gateway, "invite"), "abc")
    async with scene.worker(invite_all):
        run = await scene.start(lambda order: CALLS[how](invite_all, order, **options(1)))
        failure = await failure_of(run)
    assert (failure.cause if how != "local" else failure).type == "TimeoutError"
    assert mailed(scene) == ["a"]


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize(("fault", "sent"), [("reply lost", "abc"), ("request dropped", "ac")])
async def test_an_attempt_that_only_waited_does_not_count(scene, how, fault, sent):
    invite, runs = step_for(scene.gateway, "invite"), []

    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> list[str]:
        runs.append(told := [])
        for guest in "abc":
            try:
                await invite(order, guest)
            except Exception as error:
                told.append(f"{guest} {type(error).__name__}")
        return told

    scene.fault("invite:b", fault)
    scene.provider.look_up_down.add("1042")
    async with scene.worker(invite_all):
        run = await scene.start(lambda order: CALLS[how](invite_all, order, **options(1, 4)))
        await scene.sent("invite:b")
        await asyncio.sleep(6)
        assert (mailed(scene), runs) == (list(sent[:-1]), [[]])
        scene.provider.look_up_down.clear()
        told = await run.result()
    assert told == ([] if fault == "reply lost" else ["b NotSent"])
    assert mailed(scene) == list(sent)
    assert scene.provider.requests["1042", "invite:b"] == 1


async def test_a_body_that_catches_everything_is_refused_and_its_result_dropped(scene):
    invite, results = step_for(scene.gateway, "invite"), []

    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> int:
        count = 0
        for guest in "abc":
            try:
                await invite(order, guest)
                count += 1
            except BaseException:
                scene.provider.look_up_down.clear()
        results.append(count)
        return count

    scene.fault("invite:b", "reply lost")
    scene.provider.look_up_down.add("1042")
    async with scene.worker(invite_all):
        count = await scene.run(lambda o: workflow.execute_activity(invite_all, o, **options(1, 3)))
    assert (results, count, mailed(scene)) == ([1, 3], 3, ["a", "b", "c"])


async def test_a_call_ends_only_when_a_step_that_it_no_longer_reaches_is_known(scene):
    invite = step_for(scene.gateway, "invite")

    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> None:
        if activity.info().attempt == 1:
            leaving = asyncio.create_task(invite(order, "left"))
            leaving.add_done_callback(lambda task: task.cancelled() or task.exception())
            await scene.sent("invite:left")
            raise RuntimeError("a bug")
        await invite(order, "stayed")

    scene.fault("invite:left", "reply lost")
    scene.provider.look_up_down.add("1042")
    async with scene.worker(invite_all):
        run = await scene.start(lambda o: workflow.execute_activity(invite_all, o, **options()))
        await scene.sent("invite:stayed")
        await asyncio.sleep(1.5)
        assert (await run.describe()).close_time is None
        scene.provider.look_up_down.clear()
        await run.result()
    store = SqlStore(scene.url)
    query = "SELECT state, uncollected FROM once_operations"
    assert (
        await store.database.read(lambda c: c.exec_driver_sql(query).all())
        == [("succeeded", None)] * 2
    )
    await store.close()


async def test_a_cancelled_call_stops_its_loop_before_the_workflow_hears(scene):
    scene.provider.latency = 0.05
    invite_all = loop_over(step_for(scene.gateway, "invite"), GUESTS)
    async with scene.worker(invite_all):
        run = await scene.start(lambda o: workflow.execute_activity(invite_all, o, **options()))
        await scene.sent("invite:guest-2")
        await run.cancel()
        await failure_of(run)
        heard_at = mailed(scene)
        await asyncio.sleep(1)
    assert mailed(scene) == heard_at == GUESTS[: len(heard_at)] != GUESTS


async def test_steps_whose_result_is_lost_to_a_cancellation_are_reviewed(scene):
    invite_all = loop_over(step_for(scene.gateway, "invite"), "a")
    mailers = Scene(scene.client, f"{scene.task_queue}-mail", scene.url, scene.provider)
    plugin = OncePlugin(scene.url, sweep_every=timedelta(seconds=1))

    async def has_event(kind):
        events = (await run.fetch_history()).events
        return any(event.HasField(f"activity_task_{kind}_event_attributes") for event in events)

    def script(order):
        chosen = options() | {"task_queue": mailers.task_queue}
        return workflow.execute_activity(invite_all, order, **chosen)

    async with scene.worker():
        run = await scene.start(script)
        await eventually(lambda: has_event("scheduled"))
    async with mailers.worker(invite_all, plugins=[plugin]):
        await eventually(lambda: has_event("completed"))
        await run.cancel()  # The next workflow task has both the result and the cancellation.
        async with scene.worker():
            await failure_of(run)
        [review] = await eventually(scene.reviews, timeout=30)
    assert (review.kind, mailed(scene)) == ("uncollected", ["a"])


async def test_a_call_that_expires_settles_and_does_not_run_again(scene):
    invite_all = loop_over(step_for(scene.gateway, "invite"), "abc", runs := [])
    scene.fault("invite:b", "reply lost")
    scene.provider.look_up_down.add("1042")

    async def script(order):
        try:
            limit = timedelta(seconds=4)
            await workflow.execute_activity(invite_all, order, schedule_to_close_timeout=limit)
        except ActivityError as error:
            return failed_with(error, StepsUnfinished) or type(error.cause).__name__

    async with scene.worker(invite_all):
        run = await scene.start(script)
        await scene.sent("invite:b")
        await asyncio.sleep(5)
        assert (await run.describe()).close_time is None
        scene.provider.look_up_down.clear()
        assert await run.result() in (True, "TimeoutError")
    assert (runs, mailed(scene)) == ([1], ["a", "b"])


@pytest.mark.parametrize(("decision", "told"), [("applied", "by hand"), ("not_applied", "NotSent")])
async def test_a_step_that_nothing_can_settle_has_one_review_and_holds_up_no_other(
    scene, decision, told
):
    invite = step_for(scene.gateway, "invite", "no query")

    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> list[str]:
        mails = (invite(order, guest) for guest in "abc")
        ended = await asyncio.gather(*mails, return_exceptions=True)
        return [each if isinstance(each, str) else type(each).__name__ for each in ended]

    scene.fault("invite:b", "request dropped")
    async with scene.worker(invite_all):
        run = await scene.start(lambda o: workflow.execute_activity(invite_all, o, **options(1, 3)))
        [review] = await eventually(scene.reviews)
        assert review.key == {"order": "1042", "item": "b"}
        await asyncio.sleep(3.5)
        assert sorted(mailed(scene)) == ["a", "c"]
        await scene.resolve(decision, **({"result": told} if decision == "applied" else {}))
        assert await run.result() == ["invite:a receipt", told, "invite:c receipt"]


async def test_a_step_that_is_sent_at_most_once_holds_nothing_up(scene):
    invite = step_for(scene.gateway, "invite", "no query", if_unknown=Applied("assumed"))
    invite_all = loop_over(invite, "abc")
    scene.fault("invite:b", "request dropped")
    async with scene.worker(invite_all):
        for _ in range(2):
            receipts = await scene.run(
                lambda o: workflow.execute_activity(invite_all, o, **options(1))
            )
            assert receipts == ["invite:a receipt", "assumed", "invite:c receipt"]
    assert scene.provider.requests["1042", "invite:b"] == 1
    assert await scene.reviews() == []


async def test_a_waiting_step_heartbeats_for_its_activity(scene):
    invite, runs = step_for(scene.gateway, "invite"), []

    @with_steps(invite)
    @activity.defn
    async def invite_all(order: str) -> str:
        runs.append(activity.info().attempt)
        activity.heartbeat("begun")
        return await invite(order, "a")

    scene.fault("invite:a", "reply lost")
    scene.provider.look_up_down.add("1042")
    more = options() | {"heartbeat_timeout": timedelta(seconds=4)}
    async with scene.worker(invite_all):
        run = await scene.start(lambda o: workflow.execute_activity(invite_all, o, **more))
        await scene.sent("invite:a")
        await asyncio.sleep(6)
        scene.provider.look_up_down.clear()
        assert (await run.result(), runs) == ("invite:a receipt", [1])


async def test_the_time_skipping_server_skips_a_steps_wait(skipping):
    invite_all = loop_over(step_for(skipping.gateway, "invite", timedelta(hours=0.5)), "ab")
    skipping.fault("invite:a", "request dropped")
    async with skipping.worker(invite_all):
        await skipping.run(lambda o: workflow.execute_activity(invite_all, o, **options(0, 600)))
    assert mailed(skipping) == ["a", "b"]


async def test_the_plugin_can_be_told_an_activitys_steps(scene):
    invite = step_for(scene.gateway, "invite")

    @activity.defn
    async def call_tool(order: str) -> str:
        return await invite(order=order, item="a")

    scene.fault("invite:a", "reply lost")
    plugin = OncePlugin(scene.url, sweep_every=None, steps={"call_tool": [invite]})
    async with scene.worker(call_tool, plugins=[plugin]):
        receipt = await scene.run(lambda o: workflow.execute_activity(call_tool, o, **options(1)))
    assert (receipt, mailed(scene)) == ("invite:a receipt", ["a"])
