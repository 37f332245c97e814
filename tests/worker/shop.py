"""A small user of the library: payments at the sandbox, over HTTP."""

import asyncio
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from temporal_once import (
    Applied,
    Declined,
    NotFound,
    NotSent,
    Pending,
    current_operation,
    guarded,
    status_query,
)
from temporal_once.workflow import Saga, execute

with workflow.unsafe.imports_passed_through():
    import httpx

ABSENT_AFTER = timedelta(seconds=4)
TIMEOUT = timedelta(seconds=30)


@dataclass
class Payment:
    order: str
    card: str = "tok_visa"


@dataclass
class Receipt:
    id: str


def receipt(entry):
    if entry["state"] == "declined":
        raise Declined(entry["reason"])
    if entry["state"] == "pending":
        raise TimeoutError
    return Receipt(entry["id"])


def answer(entries):
    if not entries:
        return NotFound()
    return Pending() if entries[0]["state"] == "pending" else Applied(receipt(entries[0]))


def body(payment, **more):
    reference = current_operation().id
    return {"order": payment.order, "item": "1", "reference": reference, **more}


class Payments:
    def __init__(self, url):
        options = {
            "base_url": f"{url.rstrip('/')}/v1/",
            "timeout": 2.5,
            "trust_env": False,
            "verify": False,
        }
        self.http, self.sync_http = httpx.AsyncClient(**options), httpx.Client(**options)
        self.after_charging = lambda: None
        self.unreachable = 0

    @property
    def activities(self):
        return [self.charge, self.charge_sync, self.void, self.mail]

    @guarded(key="order")
    @activity.defn
    async def charge(self, payment: Payment) -> Receipt:
        if self.unreachable:
            self.unreachable -= 1
            raise NotSent("connection refused")
        reply = await self.http.post("authorisation", json=body(payment, card=payment.card))
        self.after_charging()
        return receipt(reply.json())

    @status_query(charge, absent_after=ABSENT_AFTER)
    async def charge_status(self, payment):
        return answer(await self._look_up("authorisation", payment))

    @guarded(key="order")
    @activity.defn
    def charge_sync(self, payment: Payment) -> Receipt:
        return receipt(self.sync_http.post("authorisation", json=body(payment)).json())

    @status_query(charge_sync, absent_after=ABSENT_AFTER)
    def charge_sync_status(self, payment):
        query = {"reference": current_operation().id}
        return answer(self.sync_http.get("authorisation", params=query).json())

    @guarded(key="order", undoes=charge)
    @activity.defn
    async def void(self, payment: Payment) -> Receipt:
        target = current_operation().original.result.id
        return receipt((await self.http.post("void", json=body(payment, target=target))).json())

    @status_query(void, absent_after=ABSENT_AFTER)
    async def void_status(self, payment):
        return answer(await self._look_up("void", payment))

    @guarded(key="order")
    @activity.defn
    async def mail(self, payment: Payment) -> Receipt:
        return receipt((await self.http.post("email", json=body(payment))).json())

    async def _look_up(self, kind, payment):
        query = {"reference": current_operation().id, "order": payment.order}
        return (await self.http.get(kind, params=query)).raise_for_status().json()


@dataclass
class Plan:
    payment: Payment
    how: str = "execute"  # or plain, or local
    activity: str = "charge"
    attempts: int = 0
    then: str = "return"


@workflow.defn
class Pay:
    @workflow.run
    async def run(self, plan: Plan) -> Receipt:
        runner = {
            "execute": execute,
            "plain": workflow.execute_activity_method,
            "local": workflow.execute_local_activity_method,
        }[plan.how]
        result = await runner(
            getattr(Payments, plan.activity),
            plan.payment,
            start_to_close_timeout=TIMEOUT,
            retry_policy=RetryPolicy(timedelta(seconds=0.2), maximum_attempts=plan.attempts),
            **({} if plan.how == "local" else {"heartbeat_timeout": timedelta(seconds=4)}),
        )
        assert isinstance(result, Receipt)
        if plan.then == "continue as new":
            plan.then = "return"
            workflow.continue_as_new(plan)
        if plan.then == "fail once" and workflow.info().attempt == 1:
            raise ApplicationError("out of tea")
        return result


@workflow.defn
class Checkout:
    def __init__(self):
        self.ending = None

    @workflow.signal
    def end(self, how: str):
        self.ending = how

    @workflow.run
    async def run(self, payment: Payment, undo_of: Payment) -> None:
        async with Saga(start_to_close_timeout=TIMEOUT) as saga:
            await saga.step(Payments.charge, payment, undo=Payments.void, undo_arg=undo_of)
            await workflow.wait_condition(lambda: self.ending is not None)
            if self.ending == "fail":
                raise ApplicationError("out of tea")


@workflow.defn
class Impatient:
    given_up = False

    @workflow.signal
    def give_up(self):
        self.given_up = True

    @workflow.run
    async def run(self, payment: Payment) -> bool:
        mail = execute(Payments.mail, payment, start_to_close_timeout=TIMEOUT)
        mailing = asyncio.create_task(mail)
        await workflow.wait_condition(lambda: self.given_up)
        mailing.cancel()
        await workflow.wait_condition(mailing.done)
        return mailing.cancelled()


def worker(client, task_queue, payments, **options):
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[Pay, Checkout, Impatient],
        activities=payments.activities,
        activity_executor=ThreadPoolExecutor(100),
        # With no cache every task replays, so any nondeterminism shows.
        **{"max_cached_workflows": 0, **options},
    )


async def serve(address, task_queue, database, provider, fate):
    from temporal_once import OncePlugin

    payments = Payments(provider)
    if fate == "dies after charging":
        payments.after_charging = lambda: os.kill(os.getpid(), signal.SIGKILL)
    client = await Client.connect(address, data_converter=pydantic_data_converter)
    plugin = OncePlugin(database, lease=timedelta(minutes=10), sweep_every=None)
    cache = 0 if fate == "dies after charging" else 100
    async with worker(client, task_queue, payments, plugins=[plugin], max_cached_workflows=cache):
        print("polling", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    from tests.worker import shop

    asyncio.run(shop.serve(*sys.argv[1:]))
