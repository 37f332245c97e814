"""The bodies and status queries of Stripe operations, for use inside guarded activities."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from types import MappingProxyType
from typing import Any, TypeVar, cast

import stripe
from stripe import PaymentIntent

from temporal_once import (
    Applied,
    ConfigurationError,
    Declined,
    NeedsReview,
    NotFound,
    NotSent,
    OutcomeUnknown,
    Pending,
    current_operation,
)
from temporal_once.providers.stripe.calls import (
    ONE_TRY,
    OPERATION_FIELD,
    effect,
    field_of,
    harmless,
    keyed,
    no_sign_yet,
    within,
)
from temporal_once.providers.stripe.models import Authorisation, Capture, Payment, Refund

T = TypeVar("T")
Answer = Applied[T] | Declined | Pending | NotFound | NeedsReview

# Stripe publishes no limit on a request's time. Its SDK waits 80 s, and reading by id has no lag.
ABSENT_AFTER = timedelta(minutes=2)
# A PaymentIntent is charged, captured and cancelled once at most, whatever becomes of the keys.
INTENT_DEDUPES_FOR = timedelta(days=3650)
# Nothing but its key stops a second refund, and Stripe may prune a key after this long.
KEY_LIFETIME = timedelta(hours=24)

# A worker has no browser to redirect, and no customer at hand to authenticate.
_CREATE: Mapping[str, Any] = MappingProxyType(
    {"automatic_payment_methods": {"enabled": True, "allow_redirects": "never"}}
)
_CONFIRM: Mapping[str, Any] = MappingProxyType({"off_session": True})
_INTENT, _DECLINE = "stripe_payment_intent", "stripe_decline"


class StripeGateway:
    """Each method belongs in a guarded activity, and its `find_` twin in that one's status query.

    Args:
        create: Further parameters for creating a PaymentIntent. They replace the defaults.
        confirm: The same, for confirming it.
        timeout: How long one request may take.
    """

    def __init__(
        self,
        client: stripe.StripeClient,
        *,
        create: Mapping[str, Any] = _CREATE,
        confirm: Mapping[str, Any] = _CONFIRM,
        timeout: timedelta = timedelta(seconds=20),
    ) -> None:
        # Each of these would let a request move money at a step that is taken to move none,
        # or let a repeated confirmation charge after a decline.
        unsafe = {"confirm", "capture_method", "payment_method", "payment_method_data"}
        if given := sorted((unsafe | {"confirmation_token"}) & {*create, *confirm}):
            raise ConfigurationError(
                f"Remove {', '.join(given)} from `create` and `confirm`: a payment is created "
                "with the request's payment method, then confirmed, then captured."
            )
        self._intents = client.v1.payment_intents
        self._refunds = client.v1.refunds
        self._create = dict(create)
        self._confirm: Any = dict(confirm)
        self._timeout = timeout

    async def authorise(self, request: Authorisation) -> Payment:
        """Create, checkpoint, confirm. An intent whose id was lost is never confirmed."""
        operation = current_operation()
        if _INTENT in operation.checkpoints:
            intent = await harmless(self._read(operation.checkpoints[_INTENT]))
        else:
            intent = await harmless(self._create_intent(request))
            await operation.checkpoint(_INTENT, intent.id)
        refusal = None
        if intent.status == "requires_confirmation":
            intent, refusal = await self._advance(
                intent, "confirm", self._intents.confirm_async, self._confirm
            )
        if intent.status in ("requires_confirmation", "requires_payment_method"):
            # Cancelling clears the intent's error, and stops a confirmation in transit.
            refusal = refusal or _decline_of(intent)
            await operation.checkpoint(_DECLINE, [refusal.reason, *refusal.details])
            intent, _ = await self._advance(intent, "abandon", self._intents.cancel_async, {})
        return _outcome(_authorised(intent))

    async def find_authorisation(self) -> Answer[Payment]:
        intent = current_operation().checkpoints.get(_INTENT)
        return _authorised(await self._read(intent)) if intent else NotFound()

    async def capture(self, request: Capture) -> Payment:
        intent, refusal = await harmless(self._read(request.payment_intent)), None
        if intent.status == "requires_capture":
            amount = {"amount_to_capture": request.amount} if request.amount else {}
            intent, refusal = await self._advance(
                intent, "capture", self._intents.capture_async, amount
            )
        return _outcome(_captured(intent, request), refusal)

    async def find_capture(self, request: Capture) -> Answer[Payment]:
        return _captured(await self._read(request.payment_intent), request)

    async def cancel(self, payment_intent: str) -> Payment:
        """Release the hold. It is refused if money was captured and has not all been refunded."""
        intent, refusal = await harmless(self._read(payment_intent)), None
        if intent.status == "processing":
            raise NotSent(f"{intent.id} cannot be cancelled while Stripe is processing it.")
        if intent.status not in ("canceled", "succeeded"):
            intent, refusal = await self._advance(intent, "cancel", self._intents.cancel_async, {})
        return _outcome(await harmless(self._cancelled(intent)), refusal)

    async def find_cancellation(self, payment_intent: str) -> Answer[Payment]:
        return await self._cancelled(await self._read(payment_intent))

    async def refund(self, payment_intent: str, amount: int | None = None) -> Refund:
        """Give back `amount`, or all that is left."""
        refunds = await harmless(self._own_refunds(payment_intent))
        if not refunds:
            parameters: Any = {"payment_intent": payment_intent, "metadata": _mark()}
            if amount is not None:
                parameters["amount"] = amount
            refunds = [
                await effect(
                    "refund", self._timeout, lambda key: self._refunds.create_async(parameters, key)
                )
            ]
        return _outcome(_refunded(refunds))

    async def find_refund(self, payment_intent: str) -> Answer[Refund]:
        return _refunded(await self._own_refunds(payment_intent))

    async def _create_intent(self, request: Authorisation) -> PaymentIntent:
        optional = {"customer": request.customer, "description": request.description}
        parameters = {
            **self._create,
            **{name: value for name, value in optional.items() if value is not None},
            "amount": request.amount,
            "currency": request.currency.lower(),
            "payment_method": request.payment_method,
            "capture_method": "manual",
            "metadata": {**self._create.get("metadata", {}), **request.metadata, **_mark()},
        }
        creating = self._intents.create_async(cast(Any, parameters), keyed("create"))
        return await within(self._timeout, creating)

    async def _read(self, intent: str) -> PaymentIntent:
        return await within(self._timeout, self._intents.retrieve_async(intent, options=ONE_TRY))

    async def _advance(
        self,
        intent: PaymentIntent,
        step: str,
        send: Callable[..., Awaitable[PaymentIntent]],
        parameters: Mapping[str, Any],
    ) -> tuple[PaymentIntent, Declined | None]:
        """A refusal may only mean that an earlier request got there first, so read again."""
        try:
            sent = await effect(step, self._timeout, lambda key: send(intent.id, parameters, key))
        except Declined as refusal:
            return await harmless(self._read(intent.id)), refusal
        return sent, None

    async def _cancelled(self, intent: PaymentIntent) -> Answer[Payment]:
        if intent.status not in ("canceled", "succeeded"):
            return no_sign_yet()
        payment = _payment(intent)
        if intent.status == "succeeded":
            refunds = await self._all_refunds(intent.id)
            kept = payment.amount - sum(each.amount for each in refunds if not _has_failed(each))
            if kept > 0:
                return Declined(f"{intent.id} was captured, and {kept} of it is not refunded.")
        return Applied(payment)

    async def _all_refunds(self, intent: str) -> list[stripe.Refund]:
        """Listed by payment, because search lags and refunds cannot be filtered by metadata."""
        refunds: list[stripe.Refund] = []
        parameters: Any = {"payment_intent": intent, "limit": 100}
        while True:
            page = await within(self._timeout, self._refunds.list_async(parameters, ONE_TRY))
            refunds += page.data
            if not page.has_more:
                return refunds
            parameters["starting_after"] = refunds[-1].id

    async def _own_refunds(self, intent: str) -> list[stripe.Refund]:
        ours, refunds = current_operation().id, await self._all_refunds(intent)
        return [each for each in refunds if field_of(each.metadata, OPERATION_FIELD) == ours]


def _authorised(intent: PaymentIntent) -> Answer[Payment]:
    match intent.status:
        case "requires_capture" | "succeeded":
            return Applied(Payment(intent.id, intent.amount, intent.currency))
        case "requires_confirmation":
            return no_sign_yet()
        case "requires_payment_method" | "canceled":
            return _decline_of(intent)
    return Pending()


def _captured(intent: PaymentIntent, request: Capture) -> Answer[Payment]:
    match intent.status:
        case "succeeded":
            payment, asked = _payment(intent), request.amount or intent.amount
            if payment.amount != asked:
                return NeedsReview(f"{intent.id} was captured for {payment.amount}, not {asked}.")
            return Applied(payment)
        case "requires_capture":
            return no_sign_yet()
        case "processing":
            return Pending()
    return Declined(f"{intent.id} holds nothing to capture: its status is {intent.status}.")


def _refunded(refunds: list[stripe.Refund]) -> Answer[Refund]:
    match refunds:
        case []:
            return no_sign_yet()
        case [refund] if refund.status == "succeeded":
            return Applied(Refund(refund.id, refund.amount, refund.currency))
        case [refund] if _has_failed(refund):
            why = field_of(refund, "failure_reason") or refund.status
            return NeedsReview(f"{refund.id} did not reach the customer ({why}).")
        case [_]:
            return Pending()
    return NeedsReview(f"Stripe has several refunds for this: {[each.id for each in refunds]}.")


def _outcome(answer: Answer[T], refusal: Declined | None = None) -> T:
    """What a body returns or raises. It stores no review: the status query that follows does."""
    if isinstance(answer, Applied):
        return answer.result
    if isinstance(answer, Declined):
        raise answer
    if refusal and isinstance(answer, NotFound):
        raise refusal
    raise OutcomeUnknown(f"Stripe has not settled the request: {answer}")


def _decline_of(intent: PaymentIntent) -> Declined:
    if stored := current_operation().checkpoints.get(_DECLINE):
        return Declined(*stored)
    error = field_of(intent, "last_payment_error")
    reason = field_of(error, "message") or f"{intent.id} has the status {intent.status}."
    return Declined(reason, field_of(error, "decline_code") or field_of(error, "code"))


def _payment(intent: PaymentIntent) -> Payment:
    return Payment(intent.id, field_of(intent, "amount_received") or intent.amount, intent.currency)


def _has_failed(refund: stripe.Refund) -> bool:
    return refund.status in ("failed", "canceled")


def _mark() -> dict[str, str]:
    return {OPERATION_FIELD: current_operation().id}
