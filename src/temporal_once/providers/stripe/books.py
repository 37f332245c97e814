"""Stripe's books for a period, as entries for an audit. Amounts are in Stripe's smallest unit."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import stripe

from temporal_once import BookEntry, Compare
from temporal_once.providers.stripe.calls import ONE_TRY, TIMEOUT, field_of, within
from temporal_once.providers.stripe.reading import has_failed, operation_of

# Lists, unlike searches, have no lag. This leaves time for a request that is still in transit.
BOOKS_LAG = timedelta(minutes=10)
AS_REQUESTED = Compare(amount="request.amount", currency="request.currency", id="result.id")
AS_RETURNED = Compare(amount="result.amount", currency="result.currency", id="result.id")
# A capture or a cancellation also succeeds if the payment was in that state already.
AS_SENT = Compare(id="result.id", missing=False)
_EVENTS = {"capture": "payment_intent.succeeded", "cancel": "payment_intent.canceled"}


class StripeBooks:
    """It reads the whole account's objects. The audit sets aside those of others."""

    def __init__(self, client: stripe.StripeClient, timeout: timedelta = TIMEOUT) -> None:
        self._api = client.v1
        self._timeout = timeout

    async def authorisations(self, since: datetime, until: datetime) -> AsyncIterator[BookEntry]:
        """The PaymentIntents that hold money or have taken it."""
        async for intent in self._created(self._api.payment_intents.list_async, since, until):
            if intent.status in ("requires_capture", "succeeded"):
                yield _entry(intent)

    async def refunds(self, since: datetime, until: datetime) -> AsyncIterator[BookEntry]:
        async for refund in self._created(self._api.refunds.list_async, since, until):
            if not has_failed(refund):
                yield _entry(refund)

    async def steps(self, step: str, since: datetime, until: datetime) -> AsyncIterator[BookEntry]:
        """Of "capture" or "cancel". Only their events, which last 30 days, show our reference."""
        listing, kind = self._api.events.list_async, _EVENTS[step]
        async for event in self._created(listing, since, until, type=kind):
            key = field_of(field_of(event, "request"), "idempotency_key") or ""
            reference, _, rest = key.partition(":")
            if rest.partition(":")[0] == step:
                at = datetime.fromtimestamp(event.created, UTC)
                yield BookEntry(reference, event.data.object.id, at=at)

    async def _created(
        self,
        list_page: Callable[..., Awaitable[Any]],
        since: datetime,
        until: datetime,
        **more: str,
    ) -> AsyncIterator[Any]:
        created = {"gte": int(since.timestamp()), "lte": int(until.timestamp())}
        parameters = {"created": created, "limit": 100, **more}
        while True:
            page = await within(self._timeout, list_page(parameters, ONE_TRY))
            for found in page.data:
                yield found
            if not page.has_more:
                return
            parameters["starting_after"] = page.data[-1].id


def _entry(found: Any) -> BookEntry:
    at = datetime.fromtimestamp(found.created, UTC)
    return BookEntry(operation_of(found), found.id, found.amount, found.currency, at)
