"""Every signature here is made by Adyen's SDK."""

import json
from itertools import permutations

import pytest
from Adyen.util import generate_notification_sig

from temporal_once import ConfigurationError
from temporal_once.inbox import Inbox, WebhookReceiver
from temporal_once.providers.adyen import adyen_source
from tests.inbox.support import post, standing

NEW, OLD, OTHER = "A1" * 32, "b2" * 32, "c3" * 32


def item(code="AUTHORISATION", reference="PSP1", success="true", key=NEW, **fields):
    fields = {
        "eventCode": code,
        "pspReference": reference,
        "success": success,
        "merchantAccountCode": "Shop",
        "merchantReference": "café:1\\2",
        "amount": {"value": 1999, "currency": "EUR"},
        "eventDate": "2026-01-01T10:00:00+01:00",
        **fields,
    }
    signature = generate_notification_sig(fields, key).decode()
    return {**fields, "additionalData": {"hmacSignature": signature, "cardSummary": "4242"}}


@pytest.fixture
async def inbox(sqlite_url):
    async with Inbox(sqlite_url, sources=[adyen_source(secrets=[NEW, OLD])]) as inbox:
        yield inbox


async def deliver(inbox, *items):
    batch = {"live": "false", "notificationItems": [{"NotificationRequestItem": i} for i in items]}
    return await post(WebhookReceiver(inbox), json.dumps(batch), {}, "/adyen")


async def test_a_batch_is_stored_with_only_its_signed_fields(inbox):
    reply = await deliver(inbox, item(), item("CAPTURE", "PSP2", key=OLD, originalReference="PSP1"))

    assert (reply.status_code, reply.text) == (200, "[accepted]")
    payment, capture = await inbox.subjects()
    assert (payment.subject, payment.state, capture.state) == ("PSP1", "authorisation", "capture")
    assert await inbox.data(capture) == {
        "pspReference": "PSP2",
        "originalReference": "PSP1",
        "merchantAccountCode": "Shop",
        "merchantReference": "café:1\\2",
        "value": 1999,
        "currency": "EUR",
        "eventCode": "CAPTURE",
        "success": "true",
    }


async def test_every_item_must_be_signed_not_only_the_first(inbox):
    good = item()
    forgeries = [
        item(key=OTHER),
        {**good, "amount": {"value": 1, "currency": "EUR"}},
        {**good, "success": "false"},
        {**good, "additionalData": {}},
        {**good, "additionalData": {"hmacSignature": "é"}},
        {**good, "merchantAccountCode": "Shop:café", "merchantReference": "1\\2"},
        "text",
    ]

    replies = [await deliver(inbox, good, forged) for forged in forgeries]
    replies += [await deliver(inbox), await post(WebhookReceiver(inbox), "a=b", {}, "/adyen")]

    assert {reply.status_code for reply in replies} == {401}
    assert await inbox.log() == []


@pytest.mark.parametrize(
    ("life", "state", "reviews"),
    [
        ([("PENDING", "true"), ("AUTHORISATION", "true")], "authorisation", []),
        ([("AUTHORISATION", "true"), ("NOTIFICATION_OF_FRAUD", "true")], "authorisation", []),
        ([("AUTHORISATION", "false")], "authorisation_refused", []),
        ([("AUTHORISATION", "false"), ("AUTHORISATION", "true")], "authorisation", ["reversal"]),
        ([("CAPTURE", "true"), ("CAPTURE_FAILED", "true")], "capture_failed", ["reversal"]),
        ([("REFUND", "false")], "refund_refused", ["reversal"]),
        ([("CHARGEBACK", "true")], "chargeback", ["reversal"]),
        (
            [
                ("CHARGEBACK", "true"),
                ("CHARGEBACK_REVERSED", "true"),
                ("SECOND_CHARGEBACK", "true"),
            ],
            "second_chargeback",
            ["reversal"],
        ),
    ],
)
async def test_neither_arrival_nor_the_unsigned_date_sets_the_order(inbox, life, state, reviews):
    for number, order in enumerate(permutations(life)):
        reference = f"PSP{number}"
        for day, (code, success) in enumerate([*order, order[0]], start=1):
            sent = item(code, reference, success)
            await deliver(inbox, {**sent, "eventDate": f"2026-01-0{day}T10:00:00+01:00"})

        assert (await standing(inbox, reference, "adyen"))[1:] == (state, reviews)


async def test_odd_items_hold_up_no_payment(inbox):
    report = item("REPORT_AVAILABLE", "settlement_1.csv", merchantReference="")

    reply = await deliver(inbox, report, item(reference=""), item("INVENTED"), item())

    assert reply.status_code == 200
    assert (await standing(inbox, "PSP1", "adyen"))[1:] == ("authorisation", [])
    assert sorted(review.kind for review in await inbox.reviews()) == ["no_version", "unusable"]


@pytest.mark.parametrize("secrets", ["", [], None, "abc", "not hex", [NEW, " "]])
def test_a_key_that_is_not_hexadecimal_is_refused(secrets):
    with pytest.raises(ConfigurationError, match="HMAC key"):
        adyen_source(secrets=secrets)
