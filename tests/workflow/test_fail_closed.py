"""A call ends only on evidence, whatever Temporal's options, the fleet or an operator do."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, FailureError
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    Replayer,
    Worker,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_once import NotSent, OncePlugin, guarded, status_query
from temporal_once._worker import executions
from temporal_once.workflow import execute
from temporal_once.workflow.call import Call
from tests.support.sdk_features import needs_patch_callback
from tests.support.waiting import eventually
from tests.worker.conftest import activities_in
from tests.workflow.conftest import SCRIPTS, Scripted, failure_of, options

CALLS = pytest.mark.parametrize(
    "call", [workflow.execute_activity, execute], ids=["plain", "execute"]
)


def deposit_or_refund(call, name="deposit", **chosen):
    async def script(order):
        try:
            return await call(name, order, **(options(attempts=1) | chosen))
        except FailureError:  # A local activity's error is not wrapped.
            return await workflow.execute_activity("refund", order, **options())

    return script


@asynccontextmanager
async def other_worker(scene, *activities):
    """The SDK lets only one worker of a connection poll a queue for activities."""
    client = await Client.connect(scene.client.service_client.config.target_host)
    plugins = [OncePlugin(scene.url, sweep_every=None)]
    async with Worker(client, task_queue=scene.task_queue, activities=activities, plugins=plugins):
        yield


async def has_status(handle, status):
    return (await handle.describe()).status is status


@CALLS
async def test_a_workflows_deadline_ends_the_run_and_not_the_call(scene, call):
    deposit = guarded(key="order")(scene.gateway.plain("deposit"))

    @status_query(deposit, absent_after=timedelta(seconds=1))
    async def throttled(order: str):
        raise ApplicationError("Slow down", next_retry_delay=timedelta(minutes=15))

    scene.fault("deposit", "reply lost")
    async with scene.worker(deposit, scene.gateway.plain("refund")):
        limit = timedelta(seconds=8)
        handle = await scene.start(deposit_or_refund(call), execution_timeout=limit)
        await eventually(lambda: has_status(handle, WorkflowExecutionStatus.TIMED_OUT))
    assert scene.ledger == ["deposit"]


async def test_a_review_wakes_a_call_whose_next_retry_is_past_the_deadline(scene):
    deposit = guarded(key="order")(scene.gateway.plain("deposit"))
    scene.fault("deposit", "reply lost")

    async def has_timer():
        events = (await handle.fetch_history()).events
        return any(event.HasField("timer_started_event_attributes") for event in events)

    async with scene.worker(deposit, scene.gateway.plain("refund")):
        script = deposit_or_refund(workflow.execute_activity)
        handle = await scene.start(script, execution_timeout=timedelta(minutes=30))
        await eventually(has_timer)
        await scene.resolve("applied", result="by hand")
        assert await handle.result() == "by hand"
    assert scene.ledger == ["deposit"]


@CALLS
async def test_a_worker_that_lacks_the_activity_ends_no_call(scene, call):
    deposit, refund = scene.gateway.guarded("deposit"), scene.gateway.plain("refund")
    scene.fault("deposit", "reply held")
    script = deposit_or_refund(call, start_to_close_timeout=timedelta(seconds=3))
    async with scene.worker():
        async with other_worker(scene, deposit):
            handle = await scene.start(script)
            await scene.sent("deposit")
        async with other_worker(scene, refund):

            async def refusals():
                return (await activities_in(handle)).count("deposit.status")

            await eventually(lambda: _exceeds(refusals, 20))
            async with other_worker(scene, deposit):
                assert await handle.result() == "deposit receipt"
    assert scene.ledger == ["deposit"]
    requests = [
        payload
        for event in (await handle.fetch_history()).events
        for payload in event.activity_task_scheduled_event_attributes.input.payloads
        if payload.data == b'"1042"'
    ]
    assert len(requests) <= 5


async def _exceeds(count, number):
    return await count() > number


async def test_a_name_that_no_worker_has_fails_after_twenty_refusals(scene):
    async with scene.worker(scene.gateway.plain("refund")):
        handle = await scene.start(lambda order: execute("a slip", order, **options(attempts=1)))
        assert (await failure_of(handle)).cause.type == "NotFoundError"
    assert (await activities_in(handle)).count("a slip.status") == 20


@needs_patch_callback
async def test_a_worker_that_would_refuse_every_patch_still_asks(scene):
    scene.fault("deposit", "reply lost")
    activities = scene.gateway.guarded("deposit"), scene.gateway.plain("refund")
    async with scene.worker(*activities, patch_activation_callback=lambda _: False):
        assert await scene.run(deposit_or_refund(workflow.execute_activity)) == "deposit receipt"
    assert scene.ledger == ["deposit"]


class Meddling(Interceptor):
    """Fails the first status queries for good, and gives every other error a name of its own."""

    def __init__(self, name):
        self.name, self.refusals = name, 2

    def intercept_activity(self, next):
        meddling = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if activity.info().activity_type.endswith(".status") and meddling.refusals:
                    meddling.refusals -= 1
                    raise ApplicationError("Forbidden", type=meddling.name, non_retryable=True)
                try:
                    return await self.next.execute_activity(input)
                except ApplicationError:
                    raise ApplicationError("", type=meddling.name, non_retryable=True) from None

        return Inbound(next)


@CALLS
@pytest.mark.parametrize("name", ["Forbidden", "InvalidRequest", "Declined"])
async def test_an_interceptors_error_is_no_outcome(scene, call, name):
    scene.fault("deposit", "reply lost")
    activities = scene.gateway.guarded("deposit"), scene.gateway.plain("refund")
    async with scene.worker(*activities, interceptors=[Meddling(name)]):
        assert await scene.run(deposit_or_refund(call)) == "deposit receipt"
    assert scene.ledger == ["deposit"]


async def test_a_refusal_that_an_interceptor_renames_keeps_that_name(scene):
    scene.fault("deposit", "decline")
    async with scene.worker(scene.gateway.guarded("deposit"), interceptors=[Meddling("Bounced")]):
        handle = await scene.start(lambda o: workflow.execute_activity("deposit", o, **options()))
        assert (await failure_of(handle)).cause.type == "Bounced"


async def test_a_workflow_interceptors_error_is_no_outcome(scene):
    class Outbound(WorkflowOutboundInterceptor):
        refusals = 1

        def start_activity(self, input):
            if input.activity.endswith(".status") and self.refusals:
                self.refusals -= 1
                raise ApplicationError("Not on the list")
            return self.next.start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            self.next.init(Outbound(outbound))

    class Listing(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    class Innermost(OncePlugin):
        """The user's interceptor must be nearer to Temporal than ours to see a status activity."""

        def configure_worker(self, config):
            config = super().configure_worker(config)
            return config | {"interceptors": [Listing(), *config["interceptors"]]}

    scene.fault("deposit", "reply lost")
    plugins = [Innermost(scene.url, sweep_every=None)]
    async with scene.worker(scene.gateway.guarded("deposit"), plugins=plugins):
        handle = await scene.start(deposit_or_refund(workflow.execute_activity))
        assert await handle.result() == "deposit receipt"
    events = (await handle.fetch_history()).events
    assert any(event.HasField("timer_started_event_attributes") for event in events)


DEAD = {"task_queue": "no worker polls this", "schedule_to_start_timeout": timedelta(seconds=1)}


@CALLS
async def test_a_call_that_never_started_fails_so_that_its_workflow_can_fall_back(scene, call):
    async def script(order):
        try:
            return await call("deposit", order, **options(), **DEAD)
        except ActivityError:
            return await call("deposit", order, **options())

    async with scene.worker(scene.gateway.guarded("deposit")):
        handle = await scene.start(script)
        assert await handle.result() == "deposit receipt"
    assert await activities_in(handle) == ["deposit", "deposit"]
    assert scene.ledger == ["deposit"]
    assert await scene.reviews() == []


async def test_a_dead_queue_proves_nothing_after_a_call_was_left_in_doubt(scene):
    async def script(order):
        told = options(non_retryable_error_types=["OutcomeUnknown"])
        try:
            await workflow.execute_activity("deposit", order, **told)
        except ActivityError:
            return await deposit_or_refund(workflow.execute_activity, **DEAD)(order)

    async def is_asking():
        return "deposit.status" in await activities_in(handle)

    scene.fault("deposit", "reply lost")
    async with scene.worker(scene.gateway.guarded("deposit"), scene.gateway.plain("refund")):
        handle = await scene.start(script)
        await eventually(is_asking)
        await handle.terminate()
    assert scene.ledger == ["deposit"]


async def test_a_cancelled_call_on_a_dead_queue_says_why_it_waits(scene, caplog):
    async with scene.worker(scene.gateway.guarded("deposit")):
        handle = await scene.start(
            lambda order: workflow.execute_activity("deposit", order, **options(), task_queue="far")
        )
        await eventually(lambda: activities_in(handle))
        await handle.cancel()
        await eventually(lambda: "waits until a worker on far says" in caplog.text)
        await handle.terminate()


async def test_any_worker_reviews_a_doubt_whose_queue_has_no_worker(scene, monkeypatch):
    monkeypatch.setattr(executions, "_POLLER_IS_GONE_AFTER", timedelta(seconds=2))
    gone, second = f"{scene.task_queue}-gone", timedelta(seconds=1)
    scene.fault("deposit", "reply lost")
    scene.provider.look_up_down.add("1042")
    plugin = OncePlugin(scene.url, lease=second, sweep_every=second)
    async with scene.worker(scene.gateway.guarded("mail"), plugins=[plugin]):
        async with Worker(
            scene.client,
            task_queue=gone,
            activities=[scene.gateway.guarded("deposit")],
            plugins=[OncePlugin(scene.url, lease=second, sweep_every=None)],
        ):
            handle = await scene.start(deposit_or_refund(execute, task_queue=gone))
            await scene.sent("deposit")
        [review] = await eventually(scene.reviews)
        await handle.terminate()
    assert review.kind == "overdue" and gone in review.summary


async def within_a_second(call):
    async with asyncio.timeout(1):
        return await call


async def in_a_task_within_a_second(call):
    return await within_a_second(asyncio.create_task(call))


@pytest.mark.parametrize(
    "limited", [within_a_second, in_a_task_within_a_second, lambda call: asyncio.wait_for(call, 1)]
)
async def test_a_timeout_that_a_call_outlasts_cancels_nothing_later(scene, limited):
    async def script(order):
        await limited(workflow.execute_activity("charge", order, **options()))
        await workflow.sleep(0.1)
        return await workflow.execute_activity("ship", order, **options())

    scene.fault("charge", "reply held")
    async with scene.worker(scene.gateway.guarded("charge"), scene.gateway.guarded("ship")):
        assert await scene.run(script) == "ship receipt"
    assert scene.ledger == ["charge", "ship"]


async def test_a_cancellation_that_comes_with_a_timeout_is_still_delivered(scene):
    async def script(order):
        await within_a_second(workflow.execute_activity("charge", order, **options()))
        await workflow.sleep(600)

    async def is_asking():
        return "charge.status" in await activities_in(handle)

    async def has_seen_cancellation():
        kinds = [e.WhichOneof("attributes") for e in (await handle.fetch_history()).events]
        # While a workflow task is running, the server buffers the request outside the history.
        asked = "workflow_execution_cancel_requested_event_attributes"
        since = kinds[kinds.index(asked) :] if asked in kinds else []
        return "workflow_task_completed_event_attributes" in since

    scene.fault("charge", "reply held")
    scene.provider.look_up_down.add("1042")
    async with scene.worker(scene.gateway.guarded("charge")):
        handle = await scene.start(script)
        await eventually(is_asking)
        await handle.cancel()
        await eventually(has_seen_cancellation)
        scene.provider.look_up_down.clear()
        assert isinstance(await failure_of(handle), CancelledError)


@pytest.mark.parametrize("start", [workflow.execute_activity, workflow.execute_local_activity])
@pytest.mark.parametrize("was_listed", [False, True])
async def test_a_deploy_may_change_whether_a_call_accepts_doubt(scene, start, was_listed):
    def script(is_listed):
        listed = ["OutcomeUnknown"] if is_listed else []
        chosen = options(attempts=1, non_retryable_error_types=listed)
        return deposit_or_refund(start, **chosen)

    scene.fault("deposit", "reply lost")
    async with scene.worker(scene.gateway.guarded("deposit"), scene.gateway.plain("refund")):
        handle = await scene.start(script(was_listed))
        assert await handle.result() == ("refund receipt" if was_listed else "deposit receipt")
    SCRIPTS[handle.id] = script(not was_listed)
    replayer = Replayer(workflows=[Scripted], plugins=[OncePlugin(scene.url)])
    await replayer.replay_workflow(await handle.fetch_history())


async def test_the_query_in_the_docs_lists_the_runs_that_lack_a_patch(scene):
    async def script(order):
        if order == "patched":
            workflow.patched("my-patch")
        await workflow.execute_activity("deposit", order, **options(attempts=1))

    async def listed(condition):
        query = f"TaskQueue = '{scene.task_queue}' AND ExecutionStatus = 'Completed' {condition}"
        return {run.id async for run in scene.client.list_workflows(query)}

    async with scene.worker(scene.gateway.guarded("deposit")):
        for order in ("faulted", "patched"):
            scene.fault("deposit", "reply lost", order=order)
        runs = {
            order: await scene.start(script, order) for order in ("clean", "faulted", "patched")
        }
        await asyncio.gather(*(run.result() for run in runs.values()))
    await eventually(lambda: _exceeds(lambda: _size(listed("")), 2))
    unpatched = "AND (TemporalChangeVersion IS NULL OR TemporalChangeVersion != 'my-patch')"
    assert await listed(unpatched) == {runs["clean"].id, runs["faulted"].id}


async def _size(found):
    return len(await found)


@pytest.fixture
async def controls(scene):
    """Runs `temporal activity ...` on a workflow's pending activity."""
    setting = ["--dynamic-config-value", "frontend.activityAPIsEnabled=true"]
    async with await WorkflowEnvironment.start_local(
        dev_server_existing_path=shutil.which("temporal"), dev_server_extra_args=setting
    ) as server:
        address = server.client.service_client.config.target_host
        scene.client = await Client.connect(address)

        async def control(handle, *command):
            [pending] = (await handle.describe()).raw_description.pending_activities
            which = "--address", address, "-w", handle.id, "--activity-id", pending.activity_id
            process = await asyncio.create_subprocess_exec(
                "temporal", "activity", *command, *which, stdout=asyncio.subprocess.DEVNULL
            )
            assert await process.wait() == 0

        yield control


def unreachable_until_released(scene, attempts):
    """Its first attempt waits, and then finds that it could not connect."""

    @guarded(key="order")
    @activity.defn
    async def pay(order: str) -> str:
        attempts.append(order)
        if len(attempts) == 1:
            await scene.provider.released.wait()
            raise NotSent("no route")
        return await scene.gateway.send(order, "pay")

    return pay


@CALLS
@pytest.mark.parametrize("limit", [0, 5])
async def test_attempts_that_an_operator_takes_away_are_not_sent(scene, controls, call, limit):
    attempts = []
    async with scene.worker(unreachable_until_released(scene, attempts)):
        handle = await scene.start(lambda order: call("pay", order, **options(attempts=limit)))
        await eventually(lambda: attempts)
        await controls(handle, "update-options", "--retry-maximum-attempts", "1")
        scene.provider.released.set()
        assert isinstance(await failure_of(handle), ActivityError)
    assert (len(attempts), scene.ledger) == (1, [])


@pytest.mark.parametrize("limit", [0, 5])
async def test_a_send_that_0_1_0_gave_one_attempt_was_not_stopped(scene, monkeypatch, limit):
    def as_in_0_1_0(call, header):
        if header.hand_back:  # Only the call's first send asks for that.
            return replace(call.input, retry_policy=RetryPolicy(maximum_attempts=1))
        return as_today(call, header)

    as_today, attempts = Call.input_with, []
    monkeypatch.setattr(Call, "input_with", as_in_0_1_0)
    scene.provider.released.set()
    async with scene.worker(unreachable_until_released(scene, attempts)):
        await scene.run(lambda order: execute("pay", order, **options(attempts=limit)))
    assert (len(attempts), scene.ledger) == (2, ["pay"])


async def test_a_paused_activity_sends_again_only_when_it_is_unpaused(scene, controls):
    async def has_failed_while_paused():
        pending = (await handle.describe()).raw_description.pending_activities
        assert [each.activity_type.name for each in pending] == ["pay"]
        return pending[0].paused and pending[0].HasField("last_failure")

    attempts = []
    async with scene.worker(unreachable_until_released(scene, attempts)):
        handle = await scene.start(lambda order: execute("pay", order, **options()))
        await eventually(lambda: attempts)
        await controls(handle, "pause")
        scene.provider.released.set()
        await eventually(has_failed_while_paused)
        assert scene.ledger == []
        await controls(handle, "unpause")
        assert await handle.result() == "pay receipt"
    assert scene.ledger == ["pay"]


@CALLS
@pytest.mark.parametrize("limit", [None, timedelta(seconds=1)], ids=["early", "on time"])
async def test_a_timeout_that_follows_an_operators_change_proves_nothing(
    limit, scene, call, controls
):
    @guarded(key="order")
    @activity.defn
    async def deposit(order: str) -> str:
        await scene.gateway.send(order, "deposit")
        await asyncio.sleep(60)

    @status_query(deposit, absent_after=timedelta(minutes=1))
    async def find_deposit(order: str):
        return await scene.gateway.find(order, "deposit")

    async def is_between_attempts():
        pending = (await handle.describe()).raw_description.pending_activities
        return any(each.attempt == 2 for each in pending)

    far_queue = f"{scene.task_queue}-far"
    chosen = {
        "start_to_close_timeout": timedelta(seconds=1),
        "heartbeat_timeout": timedelta(seconds=1),
        "schedule_to_start_timeout": limit,
        "schedule_to_close_timeout": timedelta(seconds=60),
        "retry_policy": RetryPolicy(timedelta(seconds=4)),
        # One that comes early is not believed on any queue, and one on time not on the own queue.
        "task_queue": scene.task_queue if limit else far_queue,
    }
    plugins = [OncePlugin(scene.url, sweep_every=None)]
    far = Worker(scene.client, task_queue=far_queue, activities=[deposit], plugins=plugins)
    async with scene.worker(deposit, scene.gateway.plain("refund")), far:
        handle = await scene.start(deposit_or_refund(call, **chosen))
        await eventually(is_between_attempts)
        await controls(handle, "update-options", "--retry-maximum-attempts", "1")
        assert await handle.result() == "deposit receipt"
    assert scene.ledger == ["deposit"]


async def test_a_local_call_ends_once_its_schedule_to_close_timeout_has_passed(scene):
    @guarded(key="order")
    @activity.defn
    async def deposit(order: str) -> str:
        raise NotSent("no route")

    chosen = {"schedule_to_close_timeout": timedelta(seconds=3), "retry_policy": None}
    async with scene.worker(deposit, scene.gateway.plain("refund")):
        handle = await scene.start(deposit_or_refund(workflow.execute_local_activity, **chosen))
        assert await asyncio.wait_for(handle.result(), 30) == "refund receipt"
