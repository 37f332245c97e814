"""Serves the inbox's webhook receiver for the shop's sources."""

import uvicorn

from activities.provider import Provider
from storefront.client import Refused, Shop
from temporal_once.inbox import Inbox, WebhookReceiver
from worker import sources


async def receive_webhooks(shop: Shop, host: str, port: int) -> None:
    settings = shop.settings
    if not (secrets := settings.webhook_secrets.split()):
        raise Refused("Set SHOP_WEBHOOK_SECRETS to the secret that signs the webhooks.")
    declared = sources(settings, Provider(settings.provider_url))
    async with Inbox(settings.database, sources=declared, client=shop.client) as inbox:
        receiver = WebhookReceiver(inbox, secrets=secrets)
        await uvicorn.Server(uvicorn.Config(receiver, host, port, access_log=False)).serve()
