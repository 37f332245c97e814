import asyncio
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_once import ConfigurationError, Declined, current_operation, guarded, status_query
from temporal_once.testing import FakeActivity
from temporal_once.workflow import Saga, execute, failed_with
from tests.support.waiting import eventually
from tests.workflow.conftest import (  # noqa: F401 (fixtures)
    failure_of,
    options,
    provider,
    skipping,
    url,
)


class Payments:
    @guarded(key="order")
    @activity.defn
    async def charge(self, order: str, cents: int = 100) -> str:
        raise AssertionError

    @status_query(charge, absent_after=timedelta(minutes=10))
    async def charge_status(self, order, cents):
        raise AssertionError

    @guarded(key="order", undoes=charge, transactional=True)
    @activity.defn
    def refund(self, order: str) -> None:
        raise AssertionError(current_operation())


@pytest.fixture
def scene(skipping):  # noqa: F811
    return skipping


@pytest.fixture
def charge():
    return FakeActivity(Payments.charge, returns="receipt")


def pay(order):
    return execute(Payments.charge, order, **options())


@pytest.mark.parametrize("call", [workflow.execute_activity_method, execute])
async def test_no_fault_doubles_the_effect(scene, charge, call):
    faults = {
        "reply": (charge.lose_reply, 1),
        "request": (lambda: charge.drop_request(times=2), 3),
        "pending": (lambda: charge.stay_pending(queries=3), 1),
    }
    async with scene.worker(charge.activity):
        for order, (fault, sends) in faults.items():
            fault()
            charge.sends = 0
            assert (
                await scene.run(lambda o: call(Payments.charge, o, **options()), order) == "receipt"
            )
            assert charge.sends == sends
    assert charge.effects == [(order, 100) for order in faults]


async def test_it_declines(scene, charge):
    charge.decline("no funds")
    async with scene.worker(charge.activity):
        failure = await failure_of(await scene.start(pay))
    assert failed_with(failure, Declined) and failure.cause.message == "no funds"
    assert charge.effects == []


async def test_it_stays_pending_until_it_is_settled(scene, charge):
    charge.stay_pending()
    async with scene.worker(charge.activity):
        paying = asyncio.create_task(scene.run(pay))
        await eventually(lambda: charge.sends)
        await eventually(scene.reviews)  # it is overdue: an hour has been skipped
        assert not paying.done() and charge.effects == []
        charge.settle()
        assert await paying == "receipt"
    assert charge.effects == [("1042", 100)]


async def test_a_fake_undo_reverses_its_fake_original(scene, charge):
    async def script(order):
        async with Saga(**options()) as saga:
            await saga.step(Payments.charge, order, undo=Payments.refund)
            raise ApplicationError("out of tea")

    refund = FakeActivity(Payments.refund)
    refund.lose_reply()
    async with scene.worker(charge.activity, refund.activity):
        assert (await failure_of(await scene.start(script))).message == "out of tea"
    assert (len(charge.effects), refund.effects) == (1, ["1042"])


def test_a_result_is_required_if_the_activity_has_one():
    with pytest.raises(ConfigurationError, match="returns="):
        FakeActivity(Payments.charge)
