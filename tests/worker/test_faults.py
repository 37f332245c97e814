"""Failures that users of similar systems have reported, judged by the provider's ledger."""

import asyncio
import itertools
import signal
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.common import RetryPolicy

from tests.worker.conftest import activities_in
from tests.worker.shop import Pay, Payment, Plan

CHARGED_ONCE = ["authorisation"]
FAULTS = {
    "reply_lost": 0,
    "slow_reply": 3,
    "lands_late": 1,
    "error_before": 0,
    "error_after": 0,  # the body charges, then raises on parsing the reply
    "lagging_look_up": 2,
    "pending": 2,
}


@pytest.fixture
def url(database_url):
    return database_url


async def test_no_fault_charges_twice_however_the_activity_is_run(stage):
    async def survives(fault, how, activity):
        order = f"{fault} {how} {activity}"
        await stage.sandbox.fault(fault, "authorisation", order, delay=FAULTS[fault])
        receipt = await (await stage.pay(order, how=how, activity=activity)).result()
        assert [entry.id for entry in await stage.sandbox.ledger(order)] == [receipt.id], order

    await stage.worker(max_cached_workflows=100)  # local activities need the cache
    for how in ("execute", "plain", "local"):
        ways = itertools.product(FAULTS, [how], ("charge", "charge_sync"))
        await asyncio.gather(*itertools.starmap(survives, ways))
    assert await (await stage.operator()).reviews() == []


async def test_a_look_up_that_answers_500_sends_nothing(stage):
    await stage.sandbox.fault("error_after", "authorisation")
    await stage.sandbox.fault("look_up_error", "authorisation", times=5)
    await stage.worker()
    handle = await stage.pay()
    await handle.result()
    sent, *asked = await activities_in(handle)
    # One asks and one waits. The outcome's wake-up can overtake its result, and start a third.
    assert sent == "charge" and asked in (["charge.status"] * 2, ["charge.status"] * 3)
    assert await stage.effects() == CHARGED_ONCE


@pytest.mark.parametrize("how", ["execute", "plain"])
async def test_a_worker_killed_after_charging_is_not_waited_out(stage, how):
    doomed = await stage.process("dies after charging")
    handle = await stage.pay(how=how)
    assert await doomed.wait() == -signal.SIGKILL
    await stage.worker()
    await handle.result()  # the dead worker's lease has ten minutes to run
    assert await stage.effects() == CHARGED_ONCE


async def test_a_hundred_duplicates_over_three_processes_have_one_effect(stage):
    await asyncio.gather(stage.process(), stage.process(), stage.process())
    await stage.sandbox.fault("slow_reply", "authorisation", delay=1)
    handles = await asyncio.gather(*(stage.pay(how="plain") for _ in range(100)))
    receipts = await asyncio.gather(*(handle.result() for handle in handles))
    [entry] = await stage.sandbox.ledger()
    assert {receipt.id for receipt in receipts} == {entry.id}


async def test_reset_retry_and_continue_as_new_charge_once(stage):
    await stage.worker()
    await (await stage.pay("continued", then="continue as new")).result()
    retried = Plan(Payment("retried"), then="fail once")
    await (await stage.start(Pay, retried, retry_policy=RetryPolicy())).result()
    handle = await stage.pay("reset")
    receipt = await handle.result()
    await stage.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=stage.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=4,
            request_id=str(uuid.uuid4()),
        )
    )
    assert await stage.client.get_workflow_handle_for(Pay.run, handle.id).result() == receipt
    assert [entry.order for entry in await stage.sandbox.ledger()] == [
        "continued",
        "retried",
        "reset",
    ]
