"""Metrics from a real Prometheus endpoint of Temporal's runtime, and the library's logs."""

import logging
import re
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from temporalio.client import Client, WorkflowFailureError
from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig
from temporalio.worker import Worker

from storefront.stack import free_port
from temporal_once import OncePlugin
from temporal_once.inbox import Inbox
from tests.operator.scene import CARD, SIGNED
from tests.operator.workflows import Careful, Plain
from tests.support.waiting import eventually

RUNBOOK = Path(__file__).parents[2] / "docs" / "runbook.md"


async def scrape(address):
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"http://{address}/metrics")).text
    families = text_string_to_metric_families(text)
    names = set(re.findall(r"^temporal_once_\w+", text, re.MULTILINE))
    return names, [s for f in families for s in f.samples if s.name.startswith("temporal_once_")]


def value(samples, name, **labels):
    # The parser adds _total to counters.
    return sum(
        sample.value
        for sample in samples
        if sample.name.removesuffix("_total") == f"temporal_once_{name}"
        and labels.items() <= sample.labels.items()
    )


async def test_metrics_and_logs_tell_the_story_without_payloads(
    scene, temporal_address, task_queue, caplog
):
    caplog.set_level(logging.DEBUG, "temporal_once")
    address, shop = f"127.0.0.1:{free_port()}", scene.shop
    runtime = Runtime(telemetry=TelemetryConfig(metrics=PrometheusConfig(bind_address=address)))
    plugin = OncePlugin(scene.url, sweep_every=timedelta(seconds=1))
    client = await Client.connect(temporal_address, runtime=runtime, plugins=[plugin])

    async def start(activity, order_id, fault=None, workflow=Plain):
        shop.faults = [fault] if fault else []
        order = {"order_id": f"unbounded-{order_id}", "card": CARD}
        return await client.start_workflow(
            workflow.run,
            args=[activity, order],
            id=f"{task_queue}-{order_id}",
            task_queue=task_queue,
        )

    async def gauges_show(**expected):
        _, samples = await scrape(address)
        return all(value(samples, name) == number for name, number in expected.items())

    options = {"workflows": [Plain, Careful], "activities": shop.activities}
    async with Worker(client, task_queue=task_queue, **options):
        for _ in range(2):
            await (await start("charge", "clean")).result()
        with pytest.raises(WorkflowFailureError):
            await (await start("charge", "refused", "decline")).result()
        shop.answer = ConnectionError(f"cannot look up {CARD}")
        lost = await start("charge", "lost", "lose reply")
        await eventually(lambda: shop.queries)
        shop.answer = None
        await lost.result()

        waiting = await start("email", "stuck", "lose reply", Careful)
        await eventually(lambda: gauges_show(open_reviews=1, in_doubt=1), every=0.2)
        async with Inbox(scene.url, client=client) as inbox:
            event = {"source": "unbounded-source", "id": "1", "subject": "unbounded-subject"}
            await inbox.receive_many([event | {"version": 1, "state": "paid", "data": CARD}] * 2)
        names, samples = await scrape(address)

        async with scene.operator() as operator:
            [review] = await operator.reviews()
            receipt = {"id": "by hand", "amount": "12.50"}
            decision = {"seen": review.revision, "result": receipt, **SIGNED}
            await operator.resolve(review.id, "applied", **decision)
        assert await waiting.result() == receipt
        await eventually(lambda: gauges_show(open_reviews=0, oldest_doubt_seconds=0), every=0.2)

    for outcome, calls in {
        "succeeded": 1,
        "replayed": 2,
        "Declined": 1,
        "OutcomeUnknown": 1,
    }.items():
        assert value(samples, "calls", operation="charge", outcome=outcome) == calls
    assert value(samples, "doubts", operation="charge") == 1
    assert value(samples, "doubts", operation="email") == 1
    assert value(samples, "oldest_doubt_seconds") > 0
    assert value(samples, "oldest_review_seconds") > 0
    assert value(samples, "status_queries", answer="error") >= 1
    assert value(samples, "status_queries", answer="applied") >= 1
    assert value(samples, "time_to_settle_count", operation="charge") >= 1
    assert value(samples, "result_size_sum", operation="charge") > len("ch_unbounded-clean")
    assert value(samples, "store_latency_count") >= 8
    assert value(samples, "notifications", decision="applied") == 1
    assert value(samples, "notifications", decision="duplicate") == 1
    assert "unbounded" not in str(samples)

    documented = set(re.findall(r"\btemporal_once_[a-z_]+", RUNBOOK.read_text()))
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
    assert families <= documented <= names | families

    ours = [record for record in caplog.records if record.name.startswith("temporal_once")]
    logged = "\n".join(map(logging.Formatter().format, ours))
    [reference] = shop.effects("charge", "unbounded-lost")
    for said in ("is in doubt", "could not tell: ConnectionError", "is now succeeded"):
        assert f"{reference} {said}" in logged
    assert CARD not in logged and "12.50" not in logged
