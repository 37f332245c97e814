"""An error that several calls share must not mix up their operations."""

import asyncio

import pytest
from temporalio import activity

from temporal_once import NotSent, StoreUnavailable, guarded
from temporal_once._store.store import SqlStore
from temporal_once.testing import OnceEnvironment

BUSY = NotSent("Try later.")


@guarded(key="order")
@activity.defn
async def charge(order: str) -> None:
    if order != "before":
        raise BUSY


@pytest.mark.parametrize("shared", [StoreUnavailable("It is down."), BUSY], ids=["commit", "body"])
async def test_each_call_is_told_of_its_own_operation(shared, sqlite_url, monkeypatch):
    environment = OnceEnvironment(database=sqlite_url)
    await environment.run(charge, "before")

    async def fail(store, change):
        raise shared

    if shared is not BUSY:
        monkeypatch.setattr(SqlStore, "write", fail)
    calls = (environment.run(charge, order) for order in ("first", "second"))
    errors = await asyncio.gather(*calls, return_exceptions=True)

    assert [(type(error), error.message) for error in errors] == [
        (type(shared), shared.message)
    ] * 2
    assert len({error.operation for error in errors} - {""}) == 2
    assert shared.operation == ""
