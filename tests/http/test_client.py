import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
from temporalio import activity, workflow
from temporalio.worker import Worker

from temporal_once import (
    Applied,
    ConfigurationError,
    Declined,
    NotSent,
    OncePlugin,
    OutcomeUnknown,
    guarded,
    status_query,
)
from temporal_once.http import AsyncClient, Client, NoReply, UnexpectedReply, retry_after
from temporal_once.testing import OnceEnvironment
from tests.http.wire import close, drip, reply, reset, stall
from tests.support.waiting import eventually

BRIEF = timedelta(seconds=2)


async def test_a_refused_connection_is_not_sent_and_the_next_attempt_sends(rig, wire, refusing):
    http = rig.client()

    assert type(await rig.attempt(lambda: http.post(refusing))) is NotSent
    assert await rig.states() == ["open"]
    assert await rig.attempt(lambda: http.post("/pay")) == 200
    assert len(wire.ledger) == 1


@pytest.mark.parametrize("status", [303, 307])
async def test_a_redirect_is_not_followed(rig, wire, refusing, status):
    wire.script = [reply(status, Location=refusing)]
    http = rig.client(refusals=lambda response: True)

    error = await rig.attempt(lambda: http.post("/pay"))

    assert (type(error), error.response.status_code) == (UnexpectedReply, status)
    assert (len(wire.ledger), await rig.states()) == (1, ["in_doubt"])


@pytest.mark.parametrize("fault", [close, reset, stall, drip])
async def test_a_broken_reply_is_unknown(rig, wire, fault):
    wire.script = [fault]
    http = rig.client(timeout=BRIEF) if fault in (stall, drip) else rig.client()

    assert type(await rig.attempt(lambda: http.post("/pay"))) is NoReply
    assert (len(wire.ledger), await rig.states()) == (1, ["in_doubt"])


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
async def test_a_reused_connection_that_drops_is_unknown_and_not_retried(rig, wire, method):
    wire.script = [reply(200), close]
    http = rig.client()
    await rig.attempt(lambda: http.post("/pay"), key="earlier")

    assert type(await rig.attempt(lambda: http.request(method, "/pay"))) is NoReply
    assert (len(wire.ledger), len(wire.connections)) == (2, 1)


async def test_a_full_pool_is_not_sent(rig, wire):
    wire.script = [stall]
    http = rig.client(limits=httpx.Limits(max_connections=1), timeout=timedelta(minutes=1))
    holder = asyncio.create_task(rig.attempt(lambda: http.post("/pay"), key="holder"))
    await eventually(lambda: wire.ledger)

    assert type(await rig.attempt(lambda: http.post("/pay"), seconds=1.5)) is NotSent
    assert len(wire.ledger) == 1
    wire.connections[0].close()
    await holder


async def test_a_proxy_that_refuses_the_tunnel_is_not_sent(rig, wire, refusing):
    wire.script = [reply(403)]
    http = rig.client(proxy=wire.url)

    assert type(await rig.attempt(lambda: http.post(refusing.replace("http", "https")))) is NotSent
    assert [head.split()[0] for head in wire.ledger] == ["connect"]


async def test_a_handshake_that_never_ends_is_not_sent(rig, wire):
    http = rig.client(timeout=BRIEF)

    assert type(await rig.attempt(lambda: http.post(wire.url.replace("http", "https")))) is NotSent


@pytest.mark.parametrize(
    "bad",
    [{"headers": {"X-Name": "secret\r\nX-Admin: 1"}}, {"json": {1j}}, {"follow_redirects": True}],
)
async def test_a_request_that_cannot_be_written_is_not_sent(rig, wire, bad):
    http = rig.client()

    error = await rig.attempt(lambda: http.post("/pay", **bad))

    assert (type(error), wire.ledger) == (NotSent, [])
    assert "secret" not in f"{error} {error.__cause__}"


async def test_after_any_request_of_the_attempt_has_left_nothing_is_not_sent(rig, wire, refusing):
    one, other = rig.client(), rig.client()

    error = await rig.attempt(lambda: one.post("/pay"), lambda: other.post(refusing))

    assert (type(error), await rig.states()) == (NoReply, ["in_doubt"])


async def test_after_not_sent_nothing_of_the_attempt_leaves(rig, wire, refusing):
    http = rig.client()

    error = await rig.attempt(
        lambda: http.post(refusing), lambda: http.post("/pay"), swallow=NotSent
    )

    assert (type(error), wire.ledger) == (NotSent, [])


async def test_a_request_that_an_auth_flow_builds_is_counted(rig, wire, refusing):
    class Signing(httpx.Auth):
        def auth_flow(self, request):
            yield httpx.Request(request.method, request.url)
            yield httpx.Request("POST", refusing)

    http = rig.client(auth=Signing())

    assert type(await rig.attempt(lambda: http.post("/pay"))) is NoReply


async def test_a_request_under_way_in_another_task_rules_out_not_sent(wire, refusing):
    @guarded(key="order")
    @activity.defn
    async def pay(order: str) -> None:
        results = await asyncio.gather(
            http.post(refusing), http.post("/pay"), return_exceptions=True
        )
        raise results[0]

    async with AsyncClient(wire.url, trust_env=False) as http:
        with pytest.raises(OutcomeUnknown):
            await OnceEnvironment(timeout=timedelta(minutes=1)).run(pay, "order-1")
    assert len(wire.ledger) == 1


async def test_a_thread_that_the_guard_cannot_see_may_not_post(wire):
    with (
        Client(wire.url, trust_env=False) as http,
        ThreadPoolExecutor(1) as pool,
        pytest.raises(ConfigurationError, match="copy_context"),
    ):
        await asyncio.wrap_future(pool.submit(http.post, "/pay"))
    assert wire.ledger == []


async def test_the_activitys_deadline_ends_a_request_and_its_connection(rig, wire):
    wire.script = [drip]
    http = rig.client(timeout=timedelta(days=1))

    assert type(await rig.attempt(lambda: http.post("/pay"), seconds=2)) is NoReply
    await eventually(wire.connections[0].is_closing)


@workflow.defn(sandboxed=False)
class Pay:
    @workflow.run
    async def run(self) -> None:
        timeouts = {"start_to_close_timeout": timedelta(days=1), "heartbeat_timeout": BRIEF}
        await workflow.execute_activity("pay", "order-1", **timeouts)


async def test_ending_a_sync_activity_ends_its_request(wire, client, task_queue, sqlite_url):
    @guarded(key="order")
    @activity.defn
    def pay(order: str) -> None:
        http.post("/pay")

    wire.script = [drip]
    options = {"workflows": [Pay], "activities": [pay], "plugins": [OncePlugin(sqlite_url)]}
    with (
        Client(wire.url, timeout=timedelta(days=1), trust_env=False) as http,
        ThreadPoolExecutor(100) as threads,
    ):
        async with Worker(client, task_queue=task_queue, activity_executor=threads, **options):
            handle = await client.start_workflow(Pay.run, id=task_queue, task_queue=task_queue)
            await eventually(lambda: wire.ledger)
            await handle.terminate()

            await eventually(wire.connections[0].is_closing)
    assert len(wire.ledger) == 1


async def test_a_request_outlasts_a_lease_that_is_renewed(wire):
    async def slowly(writer):
        await asyncio.sleep(3.5)
        await reply(201)(writer)

    @guarded(key="order")
    @activity.defn
    async def pay(order: str) -> int:
        return (await http.post("/pay")).status_code

    wire.script = [slowly]
    environment = OnceEnvironment(lease=timedelta(seconds=3), timeout=timedelta(minutes=1))
    async with AsyncClient(wire.url, trust_env=False) as http:
        assert await environment.run(pay, "order-1") == 201


async def test_only_declared_replies_are_refusals(rig, wire):
    def refused(response):
        return response.json().get("refusalReason")

    http = rig.client(refusals=range(402, 500))
    cases = [
        (reply(402, b"no funds"), {}, Declined),
        (reply(400), {}, UnexpectedReply),
        (reply(429), {}, UnexpectedReply),
        (reply(200, b'{"refusalReason": "expired"}'), {"refusals": refused}, Declined),
        (reply(502, b"<html>"), {"refusals": refused}, UnexpectedReply),
        (reply(404), {"accept": {404}}, int),
    ]
    wire.script = [behaviour for behaviour, _, _ in cases]

    outcomes = [
        await rig.attempt(lambda options=options: http.post("/pay", **options), key=str(number))
        for number, (_, options, _) in enumerate(cases)
    ]

    assert list(map(type, outcomes)) == [expected for _, _, expected in cases]
    assert (list(outcomes[0].details), outcomes[3].reason) == (["no funds"], "expired")
    assert await rig.states() == ["declined"] * 2 + ["in_doubt"] * 3 + ["succeeded"]


async def test_a_refusal_of_the_bodys_own_retry_is_unknown(rig, wire):
    wire.script = [close, reply(409)]
    http = rig.client(refusals={409})

    await rig.attempt(*[lambda: http.post("/pay")] * 2, swallow=NoReply)

    assert (len(wire.ledger), await rig.states()) == (2, ["in_doubt"])


async def test_the_operations_id_goes_in_the_named_header_unless_the_call_sets_it(rig, wire):
    http = rig.client(operation_header="Idempotency-Key")

    await rig.attempt(
        lambda: http.post("/pay"), lambda: http.post("/pay", headers={"idempotency-key": "own"})
    )

    [operation] = await rig.operations()
    assert f"idempotency-key: {operation.id}\r\n" in wire.ledger[0]
    assert "idempotency-key: own\r\n" in wire.ledger[1]


async def test_retry_after_delays_the_retry_and_holds_back_other_operations(rig, wire):
    wire.script = [reply(429, Retry_After=600)]
    http = rig.client()

    await rig.attempt(lambda: http.post("/pay"))
    assert rig.seen_by_temporal.next_retry_delay == timedelta(minutes=10)

    held = await rig.attempt(lambda: http.post("/pay"), key="order-2")
    assert (type(held), len(wire.ledger)) == (NotSent, 1)
    assert timedelta(0) < held.next_retry_delay <= timedelta(minutes=10)
    assert await rig.attempt(lambda: http.post("/refund"), key="order-3") == 200


@pytest.mark.parametrize(
    ("answer", "asks_again"), [(reply(429, Retry_After=600), False), (reply(402), True)]
)
async def test_a_look_up_is_never_refused_carries_no_key_and_pauses(wire, answer, asks_again):
    @guarded(key="order")
    @activity.defn
    async def pay(order: str) -> int:
        return (await http.post("/pay")).status_code

    @status_query(pay, absent_after=timedelta(0))
    async def find(order: str):
        # Another path each time, so that only the guard's own pause can hold it back.
        return Applied((await http.post(f"/search/{len(wire.ledger)}")).status_code)

    wire.script = [close, answer]
    environment = OnceEnvironment(timeout=timedelta(seconds=60 if asks_again else 2))
    options = {"refusals": {402}, "operation_header": "Idempotency-Key", "trust_env": False}
    async with AsyncClient(wire.url, **options) as http:
        outcomes = [
            await asyncio.gather(environment.run(pay, "order-1"), return_exceptions=True)
            for _ in range(2)
        ]

    assert type(outcomes[1][0]) is (int if asks_again else OutcomeUnknown)
    assert ["idempotency-key" in head for head in wire.ledger] == [True] + [False] * (
        1 + asks_again
    )


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120", 120),
        ("1.5", 1.5),
        ("9" * 400, 86_400),
        ("Wed, 21 Oct 2015 07:30:00 GMT", 120),
        ("Wed Oct 21 07:30:00 2015", 120),
        *((value, None) for value in ("Wed, 21 Oct 2015 07:00:00 GMT", "0", "-1", "nan", "soon")),
    ],
)
def test_retry_after_is_seconds_or_a_date(value, seconds):
    delay = retry_after({"Retry-After": value, "Date": "Wed, 21 Oct 2015 07:28:00 GMT"})

    assert delay == (seconds and timedelta(seconds=seconds))


@pytest.mark.parametrize("kind", [AsyncClient, Client])
@pytest.mark.parametrize(
    "option",
    [
        {"follow_redirects": True},
        {"transport": None},
        {"http2": True},
        {"timeout": 10},
        {"refusals": 402},
        {"refusals": {500}},
        {"operation_header": "Idempotency-Key: 1"},
    ],
)
def test_an_unsafe_option_is_named(kind, option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        kind(**option)


def test_without_httpx_the_extra_is_named():
    program = "import sys; sys.modules['httpx'] = None; import temporal_once.http"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert 'pip install ".[http]"' in failed.stderr
