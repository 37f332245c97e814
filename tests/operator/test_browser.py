"""`temporal-once console`, as a process, in headless Chromium."""

import asyncio
import os
import shutil
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.operator.scene import SIGNED

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '"><img src=x onerror=alert(1)></textarea></title><script>alert(2)</script>{{7*7}}'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH; set CHROMIUM")
expect.set_options(timeout=30_000)


@asynccontextmanager
async def browsing(url):
    """A signed-in page. It fails if anything is loaded from elsewhere, or blocked by the policy."""
    command = ["-m", "temporal_once.cli", "console", "--db", url, "--port", "0"]
    console = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE)
    try:
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
            page = await browser.new_page(viewport={"width": 1280, "height": 860})
            link = (await console.stdout.readline()).decode().strip()
            assert link.startswith("http://127.0.0.1:")
            requests, complaints = [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            await page.goto(link)
            assert "token" not in page.url
            yield page
            assert all(request.startswith(link.partition("?")[0]) for request in requests)
            assert not [text for text in complaints if "409" not in text]
    finally:
        console.terminate()
        await console.wait()


async def search(page, text):
    await page.get_by_label("Search").fill(text)
    await page.keyboard.press("Enter")


async def decide(page, choice, result=None):
    await page.get_by_role("radio", name=choice).check()
    if result:
        await page.get_by_label("What the activity would have returned").fill(result)
    await page.get_by_label("Your name").fill(SIGNED["by"])
    await page.get_by_label("Reason", exact=True).fill(SIGNED["reason"])
    await page.get_by_role("button", name="Close the review").click()


async def test_an_order_is_looked_up_and_its_review_settled(scene):
    await scene.ambiguous("1042", "two charges match")
    await scene.attempt("charge", "1043", "decline")
    async with browsing(scene.url) as page:
        await expect(page.get_by_role("img", name="1 doubts opened and 0 settled")).to_be_visible()
        await search(page, "1042")
        await page.wait_for_url("**/operations?q=1042")
        await page.get_by_role("link", name="charge").click()
        await expect(page.get_by_text("It may or may not have been applied.")).to_be_visible()
        await expect(page.get_by_text("two charges match")).to_be_visible()
        await expect(page.get_by_role("link", name="order-1042").last).to_have_attribute(
            "href", "http://localhost:8233/namespaces/default/workflows/order-1042"
        )
        await page.get_by_role("button", name="Ask the provider again").click()
        await expect(page.get_by_role("status")).to_contain_text("will ask the provider")

        await page.get_by_role("link", name="Review 1").click()
        await expect(page.get_by_role("radio", name="Acknowledge")).to_be_disabled()
        await decide(page, "It was applied", '{"id": "by hand", "amount": "12.50"}')
        await expect(page.get_by_text("A person decided that it was applied")).to_be_visible()

        await page.get_by_role("link", name="Operations").click()
        await page.get_by_label("State").select_option("declined")
        await page.get_by_role("button", name="Filter").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await page.get_by_role("link", name="charge").click()
        await expect(page.get_by_role("button", name="Ask the provider again")).to_be_disabled()
        await expect(page.get_by_label("Your name")).to_have_value("on call")
        await page.get_by_label("Reason").fill("the customer has a new card")
        await page.get_by_role("button", name="Reopen").click()
        await expect(page.get_by_text("A person reopened it")).to_be_visible()
    assert (await scene.call("charge", "1042")).id == "by hand"
    await scene.call("charge", "1043")
    assert [order for order, _ in scene.shop.ledger["charge"]] == ["1042", "1043"]


async def test_claims_stand_side_by_side_and_a_stale_decision_is_refused(scene):
    await scene.conflict("order-7/parcel")
    async with browsing(scene.url) as page:
        await page.get_by_role("link", name="Review 1").click()
        claims = page.locator(".claim")
        await expect(claims.locator(".differs").first).to_have_text("delivered")
        await expect(claims.last).to_contain_text("depot")
        left, right = [await claim.bounding_box() for claim in await claims.all()]
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

        await scene.notify("order-7/parcel", "third", 4, "returned")
        await decide(page, "Delivery 2 is right")
        await expect(page.get_by_role("alert")).to_contain_text("has changed since you looked")
        await expect(claims).to_have_count(3)
        await expect(page.get_by_role("radio", checked=True)).to_have_count(0)

        await decide(page, "Delivery 3 is right")
        await expect(page.get_by_role("status")).to_contain_text("closed")
        await page.get_by_role("link", name="The whole log").click()
        await expect(page.locator("tbody tr").nth(1)).to_contain_text("Its version came before")
        await expect(page.locator("tbody tr").last).to_contain_text("returned")
        await expect(page.get_by_text("verified", exact=True)).to_be_visible()


async def test_providers_text_stays_text_and_pages_fit_a_phone_in_both_themes(scene):
    of_operation = await scene.ambiguous(MARKUP, MARKUP, name="charge")
    of_subject = await scene.conflict(MARKUP, second=MARKUP + "x" * 300)
    async with browsing(scene.url) as page:
        home = page.url
        await page.set_viewport_size({"width": 390, "height": 800})

        async def check():
            await expect(page.locator("main")).to_contain_text(MARKUP)
            await expect(page.locator("script, main img")).to_have_count(0)
            assert await page.evaluate("document.documentElement.scrollWidth") <= 390, page.url

        for path in ("", "reviews", f"operations/{of_operation.operation}"):
            await page.goto(home + path)
            await check()
        for review in (of_operation, of_subject):
            await page.goto(f"{home}reviews/{review.id}")
            await check()
        await page.get_by_role("link", name="The whole log").click()
        await page.wait_for_url("**/subject?*")
        await check()
        await search(page, MARKUP)
        await page.wait_for_url("**/operations?*")
        await check()

        for scheme, is_bright in (("light", True), ("dark", False)):
            await page.emulate_media(color_scheme=scheme)
            colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert (int(colour.removeprefix("rgb(").split(",")[0]) > 128) is is_bright
