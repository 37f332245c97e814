"""Single requests to Stripe, and what each way of failing says about the effect."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar
from uuid import uuid4

import stripe
from temporalio.exceptions import ApplicationError

from temporal_once import Declined, NotFound, NotSent, Pending, current_operation
from temporal_once._cancellation import cancelled_once
from temporal_once.http import retry_after

T = TypeVar("T")

OPERATION_FIELD = "temporal_once_operation"
# The guard decides when to send again, so the SDK must not, however its client was set up.
ONE_TRY: stripe.RequestOptions = {"max_network_retries": 0}
TIMEOUT = timedelta(seconds=20)
_STORED_ERROR = "stripe_stored_error"
_REFUSALS = (stripe.CardError, stripe.InvalidRequestError)
_TURNED_AWAY = (stripe.AuthenticationError, stripe.PermissionError, stripe.RateLimitError)


class RateLimited(ApplicationError):
    """Raised in a status query, its delay pauses the queries of that activity or source."""


async def within(timeout: timedelta, request: Awaitable[T]) -> T:
    """An HTTP client's own timeout restarts with each byte."""
    try:
        async with asyncio.timeout(timeout.total_seconds()):
            return await cancelled_once(request)
    except stripe.StripeError as error:
        delay = retry_after(error.headers or {})
        if delay is None or error.http_status not in (429, 503):
            raise
        message = f"Stripe answered {error.http_status} and asked for a pause."
        raise RateLimited(message, type="RateLimited", next_retry_delay=delay) from error


async def harmless(request: Awaitable[T]) -> T:
    """A request that moves no money, made before any that does: it cannot cause a doubt."""
    try:
        return await request
    except _REFUSALS as error:
        raise _declined(error) from error
    except (stripe.StripeError, RateLimited, TimeoutError) as error:
        raise not_sent("No money was moved", error) from error


def fresh_key(step: str) -> stripe.RequestOptions:
    """For a step that is safe to repeat. Under a fixed key, Stripe would replay a 500 for a day."""
    return {**ONE_TRY, "idempotency_key": f"{current_operation().id}:{step}:{uuid4().hex}"}


async def effect(
    step: str, timeout: timedelta, send: Callable[[stripe.RequestOptions], Awaitable[T]]
) -> T:
    """A request that may move money. Any error but `Declined` and `NotSent` leaves a doubt."""
    operation = current_operation()
    is_repeatable = step == "cancel"
    fixed_key: stripe.RequestOptions = {**ONE_TRY, "idempotency_key": f"{operation.id}:{step}"}
    try:
        return await within(timeout, send(fresh_key(step) if is_repeatable else fixed_key))
    except _REFUSALS as error:
        raise _declined(error) from error
    except (stripe.StripeError, RateLimited) as error:
        reply = error.__cause__ if isinstance(error, RateLimited) else error
        if isinstance(reply, _TURNED_AWAY):
            raise not_sent(f"Stripe turned the {step} away", error) from error
        if isinstance(reply, stripe.APIError) and _is_stored(reply) and not is_repeatable:
            await operation.checkpoint(_STORED_ERROR, reply.request_id)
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


def not_sent(summary: str, error: Exception) -> NotSent:
    delay = error.next_retry_delay if isinstance(error, RateLimited) else None
    return NotSent(f"{summary}: {error!r}.", next_retry_delay=delay)


def _declined(error: stripe.StripeError) -> Declined:
    code = field_of(error.error, "decline_code") or error.code
    return Declined(error.user_message or "Stripe refused the request.", code)
