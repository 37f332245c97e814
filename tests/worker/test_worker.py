"""Start-up, and what the plugin does to a worker."""

import asyncio
import dataclasses
import logging
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from sqlalchemy import text
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue, RetryPolicy
from temporalio.converter import DataConverter
from temporalio.exceptions import CancelledError
from temporalio.worker import Worker

from storefront.stack import free_port
from temporal_once import (
    Applied,
    ConfigurationError,
    OncePlugin,
    PluginMissing,
    guarded,
    status_query,
)
from temporal_once._store.store import SqlStore
from temporal_once.operator import Operator
from temporal_once.workflow import execute, failed_with
from tests.support.codec import Cipher
from tests.support.waiting import eventually


@workflow.defn(sandboxed=False)
class Run:
    @workflow.run
    async def run(self, order: str, timeout: float = 30, heartbeat: float = 0, attempts: int = 1):
        return await workflow.execute_activity(
            "act",
            order,
            start_to_close_timeout=timedelta(seconds=timeout),
            heartbeat_timeout=timedelta(seconds=heartbeat),
            retry_policy=RetryPolicy(
                maximum_attempts=attempts, non_retryable_error_types=["OutcomeUnknown"]
            ),
        )


def acting(function, key="order"):
    return guarded(key=key)(activity.defn(name="act")(function))


def harmless():
    async def act(order: str) -> str:
        return order

    return act


@pytest.fixture
def serve(client, task_queue, sqlite_url):
    def worker(function, database=sqlite_url, lease=30, **options):
        plugin = OncePlugin(database, sweep_every=None, lease=timedelta(seconds=lease))
        options = {"plugins": [plugin], "workflows": [Run], **options}
        return Worker(client, task_queue=task_queue, activities=[function], **options)

    return worker


@pytest.fixture
def run(client, task_queue):
    return lambda *args: client.execute_workflow(
        Run.run, args=args, id=str(uuid.uuid4()), task_queue=task_queue
    )


async def test_a_wrong_key_path_stops_the_worker(serve):
    with pytest.raises(ConfigurationError, match="no field 'order_id'"):
        serve(acting(harmless(), key="order_id"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("once.db", "cannot be read"),
        ("sqlite://once.db", "names no file"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite:////no/such/folder/once.db", "unable to open"),
        ("mysql://app:hunter2@127.0.0.1/once", "not supported"),
        ("postgresql://app:hunter2@127.0.0.1:port/once", "cannot be read"),
        ("postgresql://app:a@hunter2@127.0.0.1:{port}/once", "write it as %40"),
        ("postgresql://app:hunter2@127.0.0.1:{port}/once", "refused"),
        ("postgresql://app@127.0.0.1:{port}/once?password=hunter2", "refused"),
    ],
)
async def test_a_wrong_url_stops_the_worker_and_shows_no_password(serve, caplog, url, message):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ConfigurationError, match=message) as raised:
        async with serve(acting(harmless()), url.format(port=free_port())):
            await asyncio.Event().wait()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("limit", [None, "4194304", 0])
def test_a_wrong_result_limit_is_refused_before_any_effect(sqlite_url, limit):
    with pytest.raises(ConfigurationError, match="max_result_bytes"):
        OncePlugin(sqlite_url, max_result_bytes=limit)


async def test_a_newer_schema_stops_the_worker(serve, sqlite_url):
    store = SqlStore(sqlite_url)
    await store.open()
    newer = text("UPDATE once_schema_version SET version_num = '9999'")
    await store.database.write(lambda connection: connection.execute(newer).close())
    await store.close()
    with pytest.raises(ConfigurationError, match="Upgrade temporal-once"):
        await serve(acting(harmless())).run()


async def test_without_the_plugin_the_body_does_not_run(serve, run):
    async with serve(acting(harmless()), plugins=[]):
        with pytest.raises(WorkflowFailureError) as raised:
            await run("1042")
    assert failed_with(raised.value.cause, PluginMissing)


async def test_on_the_client_it_keeps_the_codec_and_serves_split_workers(
    temporal_address, task_queue, sqlite_url
):
    calls = []

    async def act(order: str) -> Decimal:
        calls.append(order)
        return Decimal("1.50")

    codec, plugin = Cipher(), OncePlugin(sqlite_url)
    converter = dataclasses.replace(DataConverter.default, payload_codec=codec)
    client = await Client.connect(temporal_address, data_converter=converter, plugins=[plugin])
    assert client.data_converter.payload_codec is codec
    workflows = Worker(client, task_queue=task_queue, workflows=[Run])
    assert not workflows.config(active_config=True)["activities"]
    async with workflows, Worker(client, task_queue=task_queue, activities=[acting(act)]):
        for id in "ab":
            options = {"id": f"{task_queue}-{id}", "task_queue": task_queue}
            assert await client.execute_workflow(Run.run, "1042", **options) == "1.50"
    assert calls == ["1042"]
    with pytest.raises(ConfigurationError, match="not to both"), pytest.warns(UserWarning):
        Worker(client, task_queue=task_queue, activities=[acting(harmless())], plugins=[plugin])


@workflow.defn(sandboxed=False)
class ExactAmount:
    @workflow.run
    async def run(self) -> str:
        # A JSON number with more digits than a float, as a custom converter may write it.
        amount = Payload(metadata={"encoding": b"json/plain"}, data=b"0.12345678901234567890123")
        options = {"start_to_close_timeout": timedelta(seconds=30)}
        return await execute("act", args=["1042", RawValue(amount)], **options)


async def test_the_status_query_gets_the_arguments_exactly_as_they_were_sent(
    serve, client, task_queue
):
    @acting
    async def act(order: str, amount: RawValue) -> str:
        raise TimeoutError

    @status_query(act, absent_after=timedelta(seconds=30))
    async def act_status(order, amount):
        return Applied(amount.payload.data.decode())

    async with serve(act, workflows=[ExactAmount]):
        found = await client.execute_workflow(ExactAmount.run, id=task_queue, task_queue=task_queue)
    assert found == "0.12345678901234567890123"


async def test_it_heartbeats_for_an_activity_that_does_not(serve, run):
    async def act(order: str) -> str:
        await asyncio.sleep(5)
        return "done"

    async with serve(acting(act)):
        assert await run("1042", 30, 3) == "done"


async def test_a_thread_that_was_queued_past_its_timeout_does_not_start(serve, run, sqlite_url):
    started, free = [], threading.Event()

    def act(order: str) -> None:
        started.append(order)

    store = SqlStore(sqlite_url)
    await store.open()
    await store.close()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(free.wait, 60)
        async with serve(acting(act), activity_executor=pool, max_concurrent_activities=1):
            failing = asyncio.ensure_future(run("1042", 2))
            async with Operator(sqlite_url) as operator:
                await eventually(lambda: operator.operations(state="running"))
                await asyncio.sleep(3)
                free.set()
                with pytest.raises(WorkflowFailureError):
                    await failing
                assert await operator.operations(state="open")
    assert started == []


async def test_a_thread_is_cancelled_when_its_lease_cannot_be_renewed(serve, run, sqlite_url):
    running, cancelled = threading.Event(), threading.Event()

    def act(order: str) -> None:
        running.set()
        try:
            while True:
                threading.Event().wait(0.01)
        except CancelledError:
            cancelled.set()
            raise

    store = SqlStore(sqlite_url)
    with ThreadPoolExecutor(1) as pool:
        async with serve(acting(act), lease=3, activity_executor=pool, max_concurrent_activities=1):
            running_workflow = asyncio.ensure_future(run("1042"))
            await eventually(running.is_set)
            assert await store.database.write(lambda _: cancelled.wait(20))  # holds the write lock
            with pytest.raises(WorkflowFailureError):
                await running_workflow
    await store.close()
