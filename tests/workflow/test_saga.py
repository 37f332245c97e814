import asyncio

import pytest
from temporalio import workflow
from temporalio.exceptions import ActivityError

from temporal_once import SagaEnded
from temporal_once.workflow import Saga
from tests.support.waiting import eventually
from tests.workflow.conftest import failure_of, options


@pytest.fixture
def serve(scene):
    steps = [scene.gateway.guarded(step) for step in ("cabin", "sauna", "ferry")]
    undos = [scene.gateway.guarded(f"un{step.step}", step) for step in steps]
    return lambda *more: scene.worker(*steps, *undos, *more)


async def book(saga, step, order):
    return await saga.step(step, order, undo=f"un{step}")


async def test_an_undo_keeps_the_arguments_that_it_was_registered_with(scene, serve):
    async def script(_):
        args = [""]
        async with Saga(**options()) as saga:
            for args[0] in "abc":
                await saga.step("cabin", args=args, undo="uncabin")
            await saga.compensate()

    async with serve():
        await scene.run(script)
    assert scene.provider.ledger == {order: ["cabin", "uncabin"] for order in "abc"}


async def test_a_failed_saga_refuses_later_steps(scene, serve):
    async def script(order):
        async def lodging():
            await book(saga, "cabin", order)
            await workflow.wait_condition(lambda: has_failed)
            await book(saga, "sauna", order)

        has_failed = False
        try:
            async with Saga(**options()) as saga:
                branch = asyncio.create_task(lodging())
                await book(saga, "cabin", order)
                await book(saga, "ferry", order)
        except ActivityError:
            has_failed = True
        with pytest.raises(SagaEnded):
            await branch

    scene.fault("ferry", "decline")
    async with serve():
        await scene.run(script)
    assert scene.ledger == ["cabin", "uncabin"]


async def test_a_failed_saga_cancels_steps_in_flight_and_undoes_them(scene, serve):
    async def script(order):
        try:
            async with Saga(**options()) as saga:
                steps = [
                    asyncio.create_task(book(saga, "cabin", order)),
                    asyncio.create_task(saga.step("sauna", order)),
                ]
                await book(saga, "ferry", order)
        except ActivityError:
            return [step.done() for step in steps]

    scene.fault("cabin", "reply held")
    scene.fault("sauna", *["request dropped"] * 100)
    scene.fault("ferry", "request dropped", "decline")  # which gives the others time to be sent
    async with serve():
        assert await scene.run(script) == [True, True]
    assert scene.ledger == ["cabin", "uncabin"]


async def test_steps_may_follow_an_explicit_compensation(scene, serve):
    async def script(order):
        async with Saga(**options()) as saga:
            await book(saga, "cabin", order)
            await saga.compensate()
            await book(saga, "sauna", order)

    async with serve():
        await scene.run(script)
    assert scene.ledger == ["cabin", "uncabin", "sauna"]


async def test_any_exception_that_is_caught_outside_has_run_the_undos(scene, serve):
    async def script(order):
        try:
            async with Saga(**options()) as saga:
                await book(saga, "cabin", order)
                raise LookupError
        except LookupError:
            return await workflow.execute_activity("sauna", order, **options())

    async with serve():
        await scene.run(script)
    assert scene.ledger == ["cabin", "uncabin", "sauna"]


def holiday(code):
    async def script(order):
        async with Saga(**options(timeout=3)) as saga:
            await book(saga, "cabin", order)
            if extra := code["extra"]:
                await book(saga, extra, order)

    return script


async def test_an_uncaught_bug_fails_the_workflow_with_everything_undone(scene, serve):
    async with serve():
        assert (await failure_of(await scene.start(holiday({})))).type == "KeyError"
    assert scene.ledger == ["cabin", "uncabin"]


@pytest.mark.parametrize("extra", ["sauna", None])
async def test_a_deploy_that_mends_the_bug_during_the_undos_is_not_stuck(scene, serve, extra):
    code = {}
    scene.fault("uncabin", "request dropped")
    scene.provider.look_up_down.add("1042")
    async with serve():
        handle = await scene.start(holiday(code))
        await scene.sent("uncabin")
    code["extra"] = extra
    scene.provider.look_up_down.clear()
    async with serve():
        assert (await failure_of(handle)).type == "SagaEnded"
    assert scene.ledger == ["cabin", "uncabin"]


async def test_a_bug_with_nothing_to_undo_waits_for_a_mended_deploy(scene, serve):
    async def script(order):
        async with Saga(**options()) as saga:
            await book(saga, code["step"], order)

    async def has_failed_a_task():
        events = (await handle.fetch_history()).events
        return any(event.HasField("workflow_task_failed_event_attributes") for event in events)

    code = {}
    async with serve():
        handle = await scene.start(script)
        await eventually(has_failed_a_task)
        code["step"] = "cabin"
        await handle.result()
    assert scene.ledger == ["cabin"]


async def test_an_unguarded_step_fails_and_the_others_are_undone(scene, serve):
    async def script(order):
        async with Saga(**options(2)) as saga:
            await book(saga, "cabin", order)
            await saga.step("notify", order)

    scene.fault("notify", "request dropped", "request dropped")
    async with serve(scene.gateway.plain("notify")):
        assert (await failure_of(await scene.start(script))).cause.type == "TimeoutError"
    assert scene.ledger == ["cabin", "uncabin"]
