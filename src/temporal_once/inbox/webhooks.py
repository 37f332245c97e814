"""An ASGI app that verifies webhooks, and acknowledges each one after its commit."""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
from standardwebhooks import Webhook
from standardwebhooks.webhooks import EmptyWebhookSecretError, WebhookVerificationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from temporal_once._bulkhead import Bulkhead, TooManyHungQueries
from temporal_once._rules.notifications import Reason
from temporal_once.errors import ConfigurationError, StoreUnavailable
from temporal_once.inbox.api import Inbox
from temporal_once.inbox.events import MAX_DATA_BYTES, InvalidEvent, Receipt, event_from, read_json
from temporal_once.inbox.secrets import Secrets, listed_secrets
from temporal_once.inbox.sources import BadSignature, Headers, Source, takes_url

logger = logging.getLogger("temporal_once")
Verifier = Callable[[bytes, Headers], object]
_SECONDS_FOR_A_FUNCTION = 20  # providers stop waiting after 10 to 30


class _Webhook(NamedTuple):
    body: bytes
    headers: Headers
    request: Request


def standard_webhooks(secrets: Secrets) -> Verifier:
    expected = "the provider's, which looks like whsec_..."
    listed = listed_secrets(secrets, expected)
    try:
        keys = [Webhook(secret.strip()) for secret in listed]
    except (EmptyWebhookSecretError, ValueError):
        raise ConfigurationError(
            f"A webhook secret is empty or not base 64. Give {expected}"
        ) from None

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
        self._bulkheads: defaultdict[str, Bulkhead] = defaultdict(Bulkhead)  # by source
        if not (
            self._verifiers or self._for_any_source or any(s.verify for s in inbox.sources.values())
        ):
            raise ConfigurationError(
                "The receiver would believe anyone. Give secrets=, or a source with verify=."
            )
        self._app = Router(
            routes=[Route("/{source:path}", self._receive, methods=["POST"])],
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        # A mounted app has no lifespan. Its inbox then opens at the first webhook.
        async with self._inbox:
            yield

    async def _receive(self, request: Request) -> Response:
        name = request.path_params["source"].removesuffix("/")
        source = self._inbox.sources.get(name)
        try:
            webhook = await self._authenticate(name, source, request)
            if source and source.parse:
                receipts = await self._receive_batch(source, source.parse, webhook)
            else:
                defaults = {"id": webhook.headers.get("webhook-id")}
                event = event_from(name, defaults | read_json(webhook.body))
                receipts = [await self._inbox.receive(event)]
        except HTTPException as error:
            return _refusal(error.status_code, error.detail)
        except BadSignature as error:
            return _refusal(401, str(error))
        except ClientDisconnect:
            return _refusal(400, "The body was cut short.")
        except InvalidEvent as error:
            # The sender is genuine and may give up on this event, so it must not pass unseen.
            logger.warning("A signed webhook from %r was refused: %r", name, str(error))
            return _refusal(400, str(error))
        except (StoreUnavailable, ConfigurationError) as error:
            logger.error("A webhook from %r was not stored: %s", name, error)
            return _refusal(503, "The event was not stored. Send it again.")
        if source and (reply := source.reply):
            return Response(reply.body, reply.status, media_type=reply.content_type)
        decisions = [{"id": r.id, "decision": r.decision, "reason": r.reason} for r in receipts]
        return Response(msgspec.json.encode({"received": decisions}), media_type="application/json")

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body:
                raise HTTPException(413, f"The body is over {self._max_body} bytes.")
        return bytes(body)

    async def _authenticate(self, name: str, source: Source | None, request: Request) -> _Webhook:
        standard = self._verifiers.get(name, self._for_any_source)
        if not (standard or (source and source.verify)):
            raise HTTPException(404, "This receiver does not take that source.")
        headers = dict(reversed(request.headers.items()))  # of a repeated header, the first
        webhook = _Webhook(await self._read_body(request), headers, request)
        if source and source.verify:
            await self._verify(source, source.verify, webhook)
        elif standard:
            standard(webhook.body, webhook.headers)
        return webhook

    async def _verify(self, source: Source, verify: Callable[..., Any], webhook: _Webhook) -> None:
        try:
            verdict = await self._call(source, verify, webhook)
        except BadSignature:
            raise
        except Exception as error:
            logger.error("A webhook was not checked: %s", source.failure("verify", error))
            raise HTTPException(503, "The signature could not be checked. Send it again.") from None
        if verdict is not None and not verdict:
            raise BadSignature("The signature does not match.")

    async def _receive_batch(
        self, source: Source, parse: Callable[..., Any], webhook: _Webhook
    ) -> list[Receipt]:
        items: list[object] = []
        try:
            parsed: Iterable[object] = await self._call(source, parse, webhook)
            if isinstance(parsed, Mapping | str | bytes):
                raise InvalidEvent("parse= must return a list of events, even for one.")
            if isinstance(parsed, list):
                items = parsed
            else:  # a generator does its work now, and what it yields before it fails is kept
                bulkhead = self._bulkheads[source.name]
                await bulkhead.call(items.extend, parsed, timeout=_SECONDS_FOR_A_FUNCTION)
        except BadSignature:
            raise
        except (TimeoutError, TooManyHungQueries):  # no fault of the body's
            logger.error("The parse= function of source %r is not returning.", source.name)
            raise HTTPException(503, "The body could not be read in time. Send it again.") from None
        except Exception as error:
            # Kept, in case the provider gives up, and refused, so that a mended `parse` gets it.
            failure = source.failure("parse", error)
            await self._inbox.receive_batch(source.name, items)
            body = webhook.body.decode(errors="backslashreplace")
            await self._inbox.keep_unusable(source.name, body, failure)
            raise failure from None
        receipts = await self._inbox.receive_batch(source.name, items)
        if any(receipt.reason is Reason.UNUSABLE for receipt in receipts):
            logger.warning("A webhook from %r has an unusable item. See its review.", source.name)
        return receipts

    async def _call(self, source: Source, function: Callable[..., Any], webhook: _Webhook) -> Any:
        """It may call the provider, which must hold up no other webhook."""
        if takes_url(function):
            function = partial(function, url=_url(webhook.request, source))
        return await self._bulkheads[source.name].call(
            function, webhook.body, webhook.headers, timeout=_SECONDS_FOR_A_FUNCTION
        )


def _url(request: Request, source: Source) -> str:
    """As the provider spelt it. Starlette's own has the path decoded."""
    if source.url:
        address = source.url.partition("?")[0]
    else:
        path = request.scope.get("raw_path") or request.scope["path"].encode()
        address = f"{request.url.scheme}://{request.url.netloc}{path.decode('latin-1')}"
    query = request.scope["query_string"].decode("latin-1")
    return f"{address}?{query}" if query else address


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
