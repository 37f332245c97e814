"""Finds the PaymentIntents of an operation whose checkpoint is missing, by their metadata."""

import asyncio
from datetime import timedelta
from typing import Any

import stripe

from temporal_once.providers.stripe.calls import ONE_TRY, OPERATION_FIELD, within
from temporal_once.providers.stripe.reading import operation_of

_SEARCH_LAG = 2 * 3600  # twice what Stripe allows its search in an outage
_OVERLAP = 120  # a slow request's intent can join the list behind newer ones


class SearchRefused(Exception):
    """Stripe offers some accounts no search, so only their recent intents can be found."""


class IntentFinder:
    """The list has no lag and no filter by metadata. Search has both, so it covers the older ones.

    What was listed is remembered, since after a restore every payment asks.
    """

    def __init__(self, client: stripe.StripeClient, timeout: timedelta) -> None:
        self._intents = client.v1.payment_intents
        self._timeout = timeout
        self._listed: dict[str, tuple[str | None, int]] = {}  # each intent's operation and time
        self._newest = 0  # times are Stripe's own, so the worker's clock does not matter
        self._has_all = False
        self._listing: asyncio.Task[None] | None = None

    def seen(self, operation: str) -> set[str]:
        return {id for id, (of, _) in self._listed.items() if of == operation}

    async def ids_of(self, operation: str) -> set[str]:
        if self._listing and not self._listing.done():
            await asyncio.wait([self._listing])  # it began earlier, so it proves no absence
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        await asyncio.shield(self._listing)  # a long first listing outlives its query's timeout
        found = self.seen(operation)
        if self._has_all:
            return found
        query: Any = {"query": f"metadata['{OPERATION_FIELD}']:'{operation}'", "limit": 100}
        while True:
            try:
                page = await within(self._timeout, self._intents.search_async(query, ONE_TRY))
            except stripe.InvalidRequestError as error:
                raise SearchRefused from error
            found |= {intent.id for intent in page.data}
            if not page.has_more:
                return found
            query["page"] = page.next_page

    async def _list(self) -> None:
        listed: dict[str, tuple[str | None, int]] = {}
        newest = self._newest
        parameters: Any = {"limit": 100}
        while True:
            page = await within(self._timeout, self._intents.list_async(parameters, ONE_TRY))
            listed |= {each.id: (operation_of(each), each.created) for each in page.data}
            newest = max([newest, *(each.created for each in page.data)])
            horizon = newest - _SEARCH_LAG
            if not page.has_more or page.data[-1].created < max(horizon, self._newest - _OVERLAP):
                break
            parameters["starting_after"] = page.data[-1].id
        recent = {id: known for id, known in self._listed.items() if known[1] >= horizon}
        self._listed, self._newest, self._has_all = recent | listed, newest, not page.has_more
