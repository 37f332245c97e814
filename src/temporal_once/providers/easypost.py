"""EasyPost's webhooks. They have no version, and a carrier's scans come in any order, so each one
only prompts a read.
"""

import hmac
import json
import unicodedata
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from temporal_once.http import AsyncClient
from temporal_once.inbox import BadSignature, Event, Snapshot, Source
from temporal_once.inbox.secrets import Secrets, listed_secrets

API_URL = "https://api.easypost.com/v2"
# By the prefix of an id: where the object is read, and the field that holds its state.
_KINDS = {
    "trk": ("trackers", "status"),
    "rfnd": ("refunds", "status"),
    "batch": ("batches", "state"),
}
_KEPT = ("tracking_code", "carrier", "shipment_id", "status_detail")  # not who signed, or where


def easypost_source(
    client: AsyncClient,
    *,
    secrets: Secrets,
    name: str = "easypost",
    workflow: Callable[[str], str | None] | None = None,
    lag: timedelta = timedelta(seconds=5),
) -> Source:
    """A subject is the id of a tracker, refund or batch, and its state is EasyPost's own.

    Args:
        client: `AsyncClient(API_URL, auth=(api_key, ""))`.
        secrets: The webhook's secret, or several during a rotation.
        workflow: As for `Source`. Workflows that `watch` a subject are told without it.
        lag: How far a read can trail a webhook. EasyPost publishes no figure.
    """
    listed = listed_secrets(secrets, "the webhook_secret that you gave EasyPost")
    keys = [unicodedata.normalize("NFKD", secret).encode() for secret in listed]

    def verify(body: bytes, headers: Mapping[str, str]) -> None:
        given = headers.get("x-hmac-signature", "").encode()
        signatures = (f"hmac-sha256-hex={hmac.digest(key, body, 'sha256').hex()}" for key in keys)
        if not any(hmac.compare_digest(signature.encode(), given) for signature in signatures):
            raise BadSignature("X-Hmac-Signature is missing or wrong.")

    async def query(subject: str) -> Snapshot | None:
        if not (kind := _kind_of(subject)):
            return None
        collection, state = kind
        response = await client.get(f"/{collection}/{quote(subject, safe='')}", accept={404})
        if response.status_code == 404:
            return None
        found = response.json()
        return Snapshot(found[state], data={name: found[name] for name in _KEPT if name in found})

    return Source(
        name,
        versions=False,
        lag=lag,
        query=query,
        workflow=workflow,
        reversals=[("delivered", "return_to_sender"), ("delivered", "failure")],
        alarms=["rejected"],  # a label's refund, which comes weeks after it was asked for
        contradicts=lambda subject, _: subject.state in ("return_to_sender", "failure"),
        verify=verify,
        parse=lambda body, _: _events(name, json.loads(body)),
    )


def _kind_of(id: str) -> tuple[str, str] | None:
    return _KINDS.get(id.partition("_")[0])


def _events(source: str, sent: dict[str, Any]) -> list[Event]:
    subject = sent["result"].get("id") or ""
    if not _kind_of(subject):
        return []
    return [Event(source=source, id=sent["id"], subject=subject, state=sent["description"])]
