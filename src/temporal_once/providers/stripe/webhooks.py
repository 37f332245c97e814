"""Stripe's webhooks. They have no version and no order, so each one only prompts a read."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import stripe

from temporal_once import ConfigurationError
from temporal_once.inbox import BadSignature, Event, Snapshot, Source
from temporal_once.providers.stripe.calls import ONE_TRY, OPERATION_FIELD

_SUBJECTS = ("payment_intent", "refund")
# A refund's money can come back to the account up to a month after it succeeded.
_REVERSALS = [(earlier, "failed") for earlier in (None, "succeeded", "pending", "requires_action")]


def stripe_source(
    client: stripe.StripeClient,
    *,
    secrets: str | Sequence[str],
    name: str = "stripe",
    workflow: Callable[[str], str | None] | None = None,
) -> Source:
    """A subject is the id of a PaymentIntent or a refund, and its state is Stripe's status.

    Args:
        secrets: The endpoint's signing secret, or several during a rotation.
        workflow: As for `Source`. Workflows that `watch` a subject are told without it.
    """
    keys = [secret.strip() for secret in ([secrets] if isinstance(secrets, str) else secrets or ())]
    if not keys or not all(key.startswith("whsec_") and key != "whsec_" for key in keys):
        raise ConfigurationError(
            "`secrets` must be the webhook endpoint's signing secret, which looks like whsec_..."
        )

    def verify(body: bytes, headers: Mapping[str, str]) -> None:
        if not any(_is_signed(body, headers.get("stripe-signature"), key) for key in keys):
            # Not the SDK's message, which can quote the end of the secret.
            raise BadSignature("Stripe-Signature is missing, wrong or over five minutes old.")

    async def query(subject: str) -> Snapshot | None:
        service = client.v1.payment_intents if subject.startswith("pi_") else client.v1.refunds
        try:
            found = await service.retrieve_async(subject, options=ONE_TRY)
        except stripe.InvalidRequestError as error:
            if error.http_status == 404:
                return None
            raise
        return Snapshot(str(found.status))

    return Source(
        name,
        versions=False,
        lag=timedelta(0),  # unlike search, reading by id trails nothing
        query=query,
        workflow=workflow,
        operation=lambda event: event.data["operation"],
        reversals=_REVERSALS,
        contradicts=lambda subject, _: subject.state == "failed",
        verify=verify,
        parse=lambda body, _: _events(name, json.loads(body)),
    )


def _is_signed(body: bytes, header: str | None, secret: str) -> bool:
    try:
        # The SDK checks no age unless it is given a tolerance.
        stripe.WebhookSignature.verify_header(
            body, header, secret, stripe.Webhook.DEFAULT_TOLERANCE
        )
    except (stripe.SignatureVerificationError, UnicodeError):
        return False
    return True


def _events(source: str, sent: dict[str, Any]) -> list[Event]:
    """Only ids are kept: the body holds the customer's details and the intent's client secret."""
    if sent["object"] == "v2.core.event":
        about = sent.get("related_object") or {}
        kind = about.get("type")
    else:
        about = sent["data"]["object"]
        kind = about.get("object")
    if kind not in _SUBJECTS:
        return []
    data = {"operation": (about.get("metadata") or {}).get(OPERATION_FIELD)}
    return [Event(source=source, id=sent["id"], subject=about["id"], state=sent["type"], data=data)]
