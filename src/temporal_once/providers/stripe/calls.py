"""Single requests to Stripe, and what each way of failing says about the effect."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar

import stripe

from temporal_once import Declined, NotFound, NotSent, Pending, current_operation

T = TypeVar("T")

OPERATION_FIELD = "temporal_once_operation"
# The guard decides when to send again, so the SDK must not, however its client was set up.
ONE_TRY: stripe.RequestOptions = {"max_network_retries": 0}
_STORED_ERROR = "stripe_stored_error"
_REFUSALS = (stripe.CardError, stripe.InvalidRequestError)
_TURNED_AWAY = (stripe.AuthenticationError, stripe.PermissionError, stripe.RateLimitError)


async def within(timeout: timedelta, request: Awaitable[T]) -> T:
    """An HTTP client's own timeout restarts with each byte."""
    async with asyncio.timeout(timeout.total_seconds()):
        return await request


async def harmless(request: Awaitable[T]) -> T:
    """A request that moves no money, made before any that does: it cannot cause a doubt."""
    try:
        return await request
    except _REFUSALS as error:
        raise _declined(error) from error
    except (stripe.StripeError, TimeoutError) as error:
        raise NotSent(f"No money was moved. Stripe gave {error!r}.") from error


def keyed(step: str) -> stripe.RequestOptions:
    return {**ONE_TRY, "idempotency_key": f"{current_operation().id}:{step}"}


async def effect(
    step: str, timeout: timedelta, send: Callable[[stripe.RequestOptions], Awaitable[T]]
) -> T:
    """A request that may move money. Any error but `Declined` and `NotSent` leaves a doubt."""
    try:
        return await within(timeout, send(keyed(step)))
    except _REFUSALS as error:
        raise _declined(error) from error
    except _TURNED_AWAY as error:
        raise NotSent(f"Stripe turned the {step} away: {error!r}.") from error
    except stripe.APIError as error:
        if _is_stored(error):
            await current_operation().checkpoint(_STORED_ERROR, error.request_id)
        raise


def no_sign_yet() -> NotFound | Pending:
    """After an error that it stored under the key, Stripe may finish the request at any time."""
    return Pending() if _STORED_ERROR in current_operation().checkpoints else NotFound()


def field_of(stripe_object: Any, name: str) -> Any:
    """The SDK raises for a field that a reply leaves out."""
    return getattr(stripe_object, name, None)


def _is_stored(error: stripe.APIError) -> bool:
    headers = {name.lower(): value for name, value in (error.headers or {}).items()}
    return (error.http_status or 0) >= 500 and (
        headers.get("stripe-should-retry") == "false"
        or headers.get("idempotent-replayed") == "true"
    )


def _declined(error: stripe.StripeError) -> Declined:
    code = field_of(error.error, "decline_code") or error.code
    return Declined(error.user_message or "Stripe refused the request.", code)
