"""An ASGI app that verifies webhooks, and acknowledges each one after its commit."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from standardwebhooks import Webhook
from standardwebhooks.webhooks import EmptyWebhookSecretError, WebhookVerificationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from temporal_once.errors import ConfigurationError, StoreUnavailable
from temporal_once.inbox.api import Inbox
from temporal_once.inbox.events import MAX_DATA_BYTES, Event, InvalidEvent, as_event, read_json
from temporal_once.inbox.sources import BadSignature, Headers

logger = logging.getLogger("temporal_once")
Secrets = str | Sequence[str]
Verifier = Callable[[bytes, Headers], object]


def standard_webhooks(secrets: Secrets) -> Verifier:
    try:
        listed = [secrets] if isinstance(secrets, str) else secrets
        keys = [Webhook(secret.strip()) for secret in listed]
    except (EmptyWebhookSecretError, ValueError, TypeError, AttributeError):
        keys = []
    if not keys:
        raise ConfigurationError(
            "A webhook secret is missing, empty or not base 64. Give the provider's, which looks "
            "like whsec_..."
        )

    def verify(body: bytes, headers: Headers) -> None:
        for key in keys:
            try:
                key.verify(body, dict(headers), json_parse=False)
            except WebhookVerificationError as error:
                problem = str(error)
            else:
                return
        raise BadSignature(f"{problem}.")

    return verify


class WebhookReceiver:
    """Takes `POST /<source>`. Mount it in another app, or give it to an ASGI server.

    Args:
        secrets: A Standard Webhooks secret, several during a rotation, or either by source name.
            A source with its own `verify` needs none. Without names, they serve the inbox's
            sources, or any source if it declares none.
        max_body: The largest body that is read, in bytes.
    """

    def __init__(
        self,
        inbox: Inbox,
        *,
        secrets: Secrets | Mapping[str, Secrets] | None = None,
        max_body: int = MAX_DATA_BYTES,
    ) -> None:
        self._inbox = inbox
        self._max_body = max_body
        self._verifiers: dict[str, Verifier] = {}
        self._for_any_source: Verifier | None = None
        if isinstance(secrets, Mapping):
            self._verifiers = {name: standard_webhooks(each) for name, each in secrets.items()}
        elif secrets is not None:
            shared = standard_webhooks(secrets)
            self._verifiers = dict.fromkeys(inbox.sources, shared)
            self._for_any_source = None if inbox.sources else shared
        self._verifiers |= {name: s.verify for name, s in inbox.sources.items() if s.verify}
        if not (self._verifiers or self._for_any_source):
            raise ConfigurationError(
                "The receiver would believe anyone. Give secrets=, or a source with verify=."
            )
        self._app = Starlette(
            routes=[Route("/{source:path}", self._receive, methods=["POST"])],
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        # A mounted app has no lifespan. Its inbox then opens at the first webhook.
        async with self._inbox:
            yield

    async def _receive(self, request: Request) -> Response:
        source = request.path_params["source"].removesuffix("/")
        try:
            verify = self._verifiers.get(source, self._for_any_source)
            if verify is None:
                raise HTTPException(404, "This receiver does not take that source.")
            body, headers = await self._read_body(request), dict(request.headers)
            _insist(verify(body, headers))
            receipts = await self._inbox.receive_many(self._events(source, body, headers))
        except HTTPException as error:
            return _refusal(error.status_code, error.detail)
        except BadSignature as error:
            return _refusal(401, str(error))
        except ClientDisconnect:
            return _refusal(400, "The body was cut short.")
        except InvalidEvent as error:
            # The sender is genuine and may give up on this event, so it must not pass unseen.
            logger.warning("A signed webhook from %r was refused: %r", source, str(error))
            return _refusal(400, str(error))
        except (StoreUnavailable, ConfigurationError) as error:
            logger.error("A webhook from %r was not stored: %s", source, error)
            return _refusal(503, "The event was not stored. Send it again.")
        decisions = [{"id": r.id, "decision": r.decision, "reason": r.reason} for r in receipts]
        return JSONResponse({"received": decisions})

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body:
                raise HTTPException(413, f"The body is over {self._max_body} bytes.")
        return bytes(body)

    def _events(self, name: str, body: bytes, headers: Headers) -> list[Event]:
        source = self._inbox.sources.get(name)
        if source and source.parse:
            events = [as_event(each) for each in source.call("parse", body, headers)]
        else:
            defaults = {"source": name, "id": headers.get("webhook-id")}
            events = [as_event(defaults | read_json(body))]
        if any(event.source != name for event in events):
            raise InvalidEvent("The event names another source than its URL does.")
        return events


def _insist(verdict: Any) -> None:
    """A verifier that answers with False, or was never awaited, must not pass for a yes."""
    if verdict is False:
        raise BadSignature("The signature does not match.")
    if hasattr(verdict, "__await__"):
        raise ConfigurationError("A source's verify= must be a plain function, not an async one.")


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
