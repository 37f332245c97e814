import asyncio
from datetime import timedelta

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from temporal_once import ConfigurationError
from temporal_once.inbox import BadSignature, Event, Inbox, Source, WebhookReceiver
from tests.inbox.support import NEW, OLD, OTHER, body_of, event, signed
from tests.support.postgres import Cluster, find_binaries

GOOD = body_of(event("a", 1))


async def post(app, body, headers=None, path="/tool"):
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test"
    ) as http:
        return await http.post(
            path, content=body, headers=signed(body) if headers is None else headers
        )


@pytest.fixture
async def inbox(sqlite_url):
    inbox = Inbox(sqlite_url, sources=[Source("tool"), Source("other")])
    yield inbox
    await inbox.close()


async def test_mounted_it_takes_either_secret_of_a_rotation(inbox):
    app = Starlette(routes=[Mount("/hooks", WebhookReceiver(inbox, secrets=[NEW, OLD]))])

    replies = [await post(app, GOOD, signed(GOOD, secret), "/hooks/tool") for secret in (OLD, NEW)]

    assert [r.json()["received"][0]["decision"] for r in replies] == ["applied", "duplicate"]
    assert len(await inbox.log()) == 2


async def test_source_and_id_default_to_the_path_and_header(inbox):
    await post(WebhookReceiver(inbox, secrets=NEW), b'{"subject": "s", "version": 1, "state": "x"}')

    assert [(entry.source, entry.id) for entry in await inbox.log()] == [("tool", "msg_1")]


async def test_what_is_refused_changes_nothing(inbox):
    app = WebhookReceiver(inbox, secrets={"tool": NEW, "other": OTHER}, max_body=10_000)
    cases = [
        (401, GOOD, {}),
        (401, GOOD, signed(GOOD, OTHER)),
        (401, GOOD + b" ", signed(GOOD)),
        (401, GOOD, signed(GOOD) | {"webhook-signature": "nonsense"}),
        (401, GOOD, signed(GOOD) | {"webhook-timestamp": "noon"}),
        (401, GOOD, signed(GOOD, age=timedelta(minutes=6))),
        (401, GOOD, signed(GOOD, age=timedelta(hours=-1))),
        (400, b"{", None),
        (400, b"", None),
        (400, b"[]", None),
        (400, b"[" * 9_000, None),
        (400, b'{"subject": "\xff"}', None),
        (400, b'{"subject": "s"}', None),
        (400, body_of(event("a", 1, source="other")), None),
        (413, GOOD + b" " * 10_000, None),
    ]
    for status, body, headers in cases:
        reply = await post(app, body, headers)
        assert (reply.status_code, bool(reply.json()["error"])) == (status, True), body[:50]
    assert (await post(app, GOOD, path="/unknown")).status_code == 404
    assert await inbox.log() == await inbox.subjects() == []


async def test_an_endless_body_is_not_read_to_its_end(inbox):
    async def endless():
        while True:
            yield b" " * 65_536

    assert (await post(WebhookReceiver(inbox, secrets=NEW), endless(), {})).status_code == 413


@pytest.mark.parametrize(
    "secrets", [None, "", "whsec_", [], [NEW, ""], {}, {"tool": None}, "whsec_a"]
)
async def test_it_does_not_start_without_a_secret(inbox, secrets):
    with pytest.raises(ConfigurationError, match="secret"):
        WebhookReceiver(inbox, secrets=secrets)


async def test_a_source_brings_its_own_signature_and_body(sqlite_url):
    def verify(body, headers):
        if "x-length" not in headers:
            raise BadSignature("No signature.")
        return headers["x-length"] == str(len(body))

    def parse(body, headers):
        return [
            Event(source="tool", id=w, subject=w, version=1, state="x")
            for w in body.decode().split()
        ]

    async with Inbox(sqlite_url, sources=[Source("tool", verify=verify, parse=parse)]) as inbox:
        app = WebhookReceiver(inbox)
        cases = [(b"a b", "3"), (b"", "0"), (b"c", "9"), (b"\xff", "1")]
        replies = [await post(app, body, {"X-Length": length}) for body, length in cases]

        assert [reply.status_code for reply in replies] == [200, 200, 401, 400]
        assert (await post(app, b"d", {})).status_code == 401
        assert [entry.id for entry in await inbox.log()] == ["a", "b"]


@pytest.mark.skipif(not find_binaries(), reason="PostgreSQL's server binaries are not installed")
async def test_with_the_store_down_the_provider_is_told_to_retry():
    with Cluster() as cluster:
        inbox = Inbox(cluster.url())
        app = WebhookReceiver(inbox, secrets=NEW)
        for decision in ("applied", "duplicate"):  # down before the first webhook, then after it
            await asyncio.to_thread(cluster.crash)
            assert (await post(app, GOOD)).status_code == 503
            await asyncio.to_thread(cluster.start)
            assert (await post(app, GOOD)).json()["received"][0]["decision"] == decision
        await inbox.close()
