"""Runs the examples of docs/providers.md against the sandbox."""

import re
import runpy
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from storefront.stack import sandbox_process
from temporal_once import Declined, OutcomeUnknown

PAGE = Path(__file__).parents[2] / "docs" / "providers.md"


@pytest.fixture
async def sandbox(tmp_path):
    async with sandbox_process(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
async def page(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PROVIDER_URL", sandbox.url)
    examples = tmp_path / "examples.py"
    examples.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)))
    page = SimpleNamespace(**runpy.run_path(str(examples)))
    async with page.http:
        yield page


async def put_in_doubt(attempts, sandbox, activity, parcel, kind, fault):
    await sandbox.fault(fault, kind, parcel.order)
    with pytest.raises(OutcomeUnknown):
        await attempts.attempt(activity, parcel)


async def test_a_provider_that_dedupes(page, sandbox, attempts):
    await sandbox.behave(keys_last=3600)
    soon, late = page.Parcel("soon", "1"), page.Parcel("late", "1")

    await put_in_doubt(attempts, sandbox, page.buy_label, soon, "label", "error_after")
    label = await attempts.attempt(page.buy_label, soon)
    await put_in_doubt(attempts, sandbox, page.buy_label, late, "label", "error_before")
    attempts.let_pass(timedelta(hours=23))
    await attempts.stays_unknown(page.buy_label, late, until=attempts.reviews)

    assert [entry.id for entry in await sandbox.ledger()] == [label]
    assert (await sandbox.counts())["calls"] == 3


async def test_a_provider_that_can_only_be_looked_up(page, sandbox, attempts):
    holds = []
    for fault in ("error_after", "lagging_look_up", "pending", "error_before"):
        parcel = page.Parcel(fault, "1")
        await put_in_doubt(attempts, sandbox, page.authorise, parcel, "authorisation", fault)
        if fault == "error_before":
            attempts.let_pass(timedelta(minutes=2))
        holds.append(await attempts.attempt(page.authorise, parcel))

    assert [entry.id for entry in await sandbox.ledger()] == holds

    await sandbox.fault("decline", "authorisation")
    with pytest.raises(Declined):
        await attempts.attempt(page.authorise, page.Parcel("declined", "1"))


async def test_a_provider_that_offers_neither(page, sandbox, attempts):
    parcel = page.Parcel("order-1", "1")
    await put_in_doubt(attempts, sandbox, page.issue_tickets, parcel, "tickets", "error_after")

    await attempts.stays_unknown(page.issue_tickets, parcel, until=attempts.reviews)

    assert await attempts.reviews() == ["no_proof"]
    assert len(await sandbox.ledger()) == 1
