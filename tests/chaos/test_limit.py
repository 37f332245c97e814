"""The guarantee's limit: a real freeze of a sender, at a provider that does not dedupe."""

import contextlib
import signal
from datetime import timedelta

import pytest

from storefront.stack import Process, isolated, sandbox_process
from temporal_once.operator import Operator
from tests.support.waiting import eventually


@pytest.fixture
async def sandbox(tmp_path):
    async with sandbox_process(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
async def freeze_a_sender(client, temporal_address, task_queue, sqlite_url, sandbox, tmp_path):
    """Freezes one worker in mid-attempt, and starts a second one for the retry."""

    async def start_worker(freeze, absent_after):
        environment = isolated(tmp_path) | {
            "TEMPORAL_ADDRESS": temporal_address,
            "QUEUE": task_queue,
            "DATABASE": sqlite_url,
            "PROVIDER": sandbox.url,
            "ABSENT_AFTER": str(absent_after),
            "FREEZE": freeze,
        }
        log = tmp_path / f"worker-{freeze}.log"
        worker = await Process.start(log, environment, "-m", "tests.chaos.freezing_worker")
        stack.push_async_callback(worker.kill)
        return worker

    async def freeze(absent_after):
        frozen = await start_worker("freeze", absent_after)
        call = await client.start_activity(
            "authorise",
            "order-1",
            id=task_queue,
            task_queue=task_queue,
            start_to_close_timeout=timedelta(seconds=4),
        )
        await frozen.line_with("freezing")
        await start_worker("", absent_after)
        return frozen, call, await stack.enter_async_context(Operator(sqlite_url))

    async with contextlib.AsyncExitStack() as stack:
        yield freeze


async def has_event(operator, event):
    [operation] = await operator.operations()
    return event in [entry.event for entry in (await operator.show(operation.id)).timeline]


async def test_a_freeze_beyond_absent_after_doubles_the_effect_and_opens_a_review(
    freeze_a_sender, sandbox
):
    frozen, call, operator = await freeze_a_sender(absent_after=1)
    result = await call.result()
    assert await operator.reviews() == []

    frozen.signal(signal.SIGCONT)

    [review] = await eventually(operator.reviews)
    first, _ = await sandbox.ledger()
    assert review.kind == "second_effect"
    assert first.id == result


async def test_a_freeze_beyond_the_lease_alone_has_one_effect(freeze_a_sender, sandbox):
    frozen, call, operator = await freeze_a_sender(absent_after=3600)
    await eventually(lambda: has_event(operator, "lease_expired"))
    await eventually(lambda: has_event(operator, "asked"))

    frozen.signal(signal.SIGCONT)

    result = await call.result()
    await eventually(lambda: has_event(operator, "late_succeeded"))
    assert [entry.id for entry in await sandbox.ledger()] == [result]
    assert await operator.reviews() == []
