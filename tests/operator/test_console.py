"""The console over HTTP: who gets in, and what bad requests get."""

import re
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from temporal_once import ConfigurationError
from temporal_once.console import Console, access
from tests.operator.scene import CARD, SIGNED, Scene
from tests.support.codec import encrypting

TOKEN = "a token of some length"


@asynccontextmanager
async def visiting(url, *, under="", **options):
    console = Console(url, token=TOKEN, **options)
    app = Starlette(routes=[Mount(under, console)]) if under else console
    transport, base = httpx.ASGITransport(app), f"http://localhost{under}"
    try:
        async with httpx.AsyncClient(transport=transport, base_url=base) as browser:
            browser.follow_redirects = True
            await browser.get("/", params={"token": TOKEN})
            yield browser
    finally:
        await console.__aexit__()


async def filled_in(browser, review, **fields):
    page = await browser.get(f"/reviews/{review.id}")
    hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="(\w+)"', page.text))
    return {**hidden, **SIGNED, "decision": "not_applied", **fields}


async def is_open(scene, review):
    async with scene.operator() as operator:
        return (await operator.review(review.id)).closed_at is None


async def test_nothing_is_shown_or_changed_without_the_token(scene):
    review = await scene.unproven("1042")
    async with visiting(scene.url) as browser:
        form, path = await filled_in(browser, review), f"/reviews/{review.id}"
        browser.cookies.clear()
        for response in (
            await browser.get("/operations"),
            await browser.get(f"/operations/{review.operation}"),
            await browser.get(path, params={"token": "wröng"}),
            await browser.post(path, data=form),
            await browser.post(path, data={"token": TOKEN[:-1]}),
        ):
            assert response.status_code == 401 and "1042" not in response.text
        assert await is_open(scene, review)

        signed_in = await browser.post("/operations?q=1042", data={"token": f"{TOKEN}\n"})
        assert signed_in.url == "http://localhost/operations?q=1042"
        assert review.operation in signed_in.text
        cookie = signed_in.history[0].headers["set-cookie"]
        assert "HttpOnly" in cookie and TOKEN not in cookie
        assert "frame-ancestors 'none'" in signed_in.headers["content-security-policy"]


def test_the_token_is_random_unless_a_long_one_is_given(sqlite_url):
    assert Console(sqlite_url).token != Console(sqlite_url).token
    for options in ({"token": ""}, {"token": "short"}, {"temporal_ui": "localhost:8233"}):
        with pytest.raises(ConfigurationError):
            Console(sqlite_url, **options)


@pytest.mark.parametrize("sign_in", [True, False])
async def test_only_its_own_forms_and_host_names_are_accepted(scene, sign_in):
    review = await scene.unproven("1")
    async with visiting(scene.url, sign_in=sign_in) as browser:
        form, path = await filled_in(browser, review), f"/reviews/{review.id}"
        for changed, headers in (
            ({"csrf": ""}, {}),
            ({"csrf": "0" * 64}, {}),
            ({}, {"origin": "http://localhost:9"}),
            ({}, {"origin": "null"}),
            ({}, {"sec-fetch-site": "same-site"}),
        ):
            response = await browser.post(path, data=form | changed, headers=headers)
            assert response.status_code == 403
        for host in ("shop.example", "localhost.shop.example"):
            assert (await browser.get("/", headers={"host": host})).status_code == 400
        assert (await browser.get("/", headers={"host": "[::1]:8234"})).status_code == 200
        assert await is_open(scene, review)
        await browser.post(path, data=form, headers={"origin": "http://localhost"})
        assert not await is_open(scene, review)


async def test_read_only_offers_and_accepts_no_decision(scene):
    review = await scene.unproven("1")
    async with visiting(scene.url) as browser:
        form = await filled_in(browser, review)
    async with visiting(scene.url, read_only=True) as browser:
        for path in (f"/reviews/{review.id}", f"/operations/{review.operation}"):
            assert "<button" not in (await browser.get(path)).text
            assert (await browser.post(path, data=form)).status_code == 403
    assert await is_open(scene, review)


async def test_it_works_when_mounted_under_a_prefix(scene_on_each):
    scene = scene_on_each
    review = await scene.unproven("1")
    await scene.conflict("order-1/parcel?#&")
    async with visiting(scene.url, under="/admin/once") as browser:
        seen, waiting = set(), {"/admin/once/"}
        while waiting:
            seen.add(path := waiting.pop())
            page = await browser.get(f"http://localhost{path}")
            assert page.status_code == 200, path
            links = re.findall(r'(?:href|src|action)="([^"]+)"', page.text)
            waiting |= {link.replace("&amp;", "&") for link in links} - seen
        assert all(path.startswith("/admin/once/") for path in seen)
        assert any("/subject?" in path for path in seen)
        closed = await browser.post(f"/reviews/{review.id}", data=await filled_in(browser, review))
        assert closed.url.path == f"/admin/once/reviews/{review.id}"
        assert "The review is closed" in closed.text


async def test_bad_requests_get_a_message_and_change_nothing(scene_on_each):
    scene = scene_on_each
    review = await scene.unproven("1")
    path, huge = f"/reviews/{review.id}", 10**30
    async with visiting(scene.url) as browser:
        for address, status in {
            "/nowhere": 404,
            "/operations/1042": 404,
            f"/reviews/{huge}": 404,
            "/reviews/one": 400,
            "/subject?source=%00&subject=%ff": 404,
            "/operations?state=paid": 400,
            "/operations?older_than=soon": 400,
            "/operations?older_than=999999d&newer_than=999999d": 200,
            f"/operations?q=%00&tenant=%00&name=%00&workflow=%00&before={huge}": 200,
            "/operations?q=%00&self=1": 200,
            f"/operations?before=-{huge}": 200,
            f"/reviews?after={huge}": 200,
            "/?span=never": 200,
        }.items():
            assert (await browser.get(address)).status_code == status, address
        form = await filled_in(browser, review)
        for changed, status in (
            ({"reason": " "}, 409),
            ({"decision": "paid"}, 409),
            ({"decision": "applied"}, 409),
            ({"seen": ""}, 400),
            ({"result": "x" * access.MAX_FORM_BYTES}, 413),
        ):
            assert (await browser.post(path, data=form | changed)).status_code == status
        mistyped = await browser.post(path, data=form | {"decision": "applied", "result": "{id: 7"})
        assert "not JSON" in mistyped.text and "{id: 7</textarea>" in mistyped.text
    assert await is_open(scene, review)


async def test_a_missing_database_is_a_page_until_it_is_there(scene, tmp_path):
    async with visiting(scene.url) as browser:
        page = await browser.get("/")
        assert page.status_code == 503 and "Check the path" in page.text
        assert not list(tmp_path.iterdir())
        await scene.call("charge", "1")
        assert (await browser.get("/")).status_code == 200


async def test_payloads_are_shown_only_with_the_codec(sqlite_url):
    review = await Scene(sqlite_url, encrypting).unproven("1")
    async with visiting(sqlite_url) as browser:
        page = (await browser.get(f"/reviews/{review.id}")).text
        assert CARD not in page and re.search(r'value="applied" required disabled', page)
    async with visiting(sqlite_url, data_converter=encrypting) as browser:
        assert CARD in (await browser.get(f"/reviews/{review.id}")).text


async def test_a_gap_is_shown_and_acknowledged_as_it_was_seen(scene, cli):
    await scene.call("charge", "1")
    await cli("restored")
    async with visiting(scene.url) as browser, scene.operator() as operator:
        [review] = await operator.reviews()
        assert "the store" in await cli("reviews", "list")
        assert "marked as restored" in await cli("reviews", "show", review.id)
        assert "marked as restored" in (await browser.get("/reviews")).text
        stale = await filled_in(browser, review, decision="acknowledged")
        await cli("restored")
        await browser.post(f"/reviews/{review.id}", data=stale)
        assert await is_open(scene, review)
        form = await filled_in(browser, review, decision="acknowledged")
        assert (await browser.post(f"/reviews/{review.id}", data=form)).status_code == 200
        assert not await is_open(scene, review)
