import asyncio
import random
from collections import Counter
from datetime import timedelta

import pytest

from temporal_once import ConfigurationError
from temporal_once.inbox import Event, Inbox, InvalidEvent, Source
from tests.inbox.support import LATE, LATE_DECISIONS, decisions, event, standing
from tests.support.codec import encrypting, everything_in

LEDGER = Source("tool", deltas=lambda total, delta: (total or 0) + delta)


@pytest.mark.parametrize("together", [True, False])
async def test_late_repeated_and_conflicting_events(inbox, together):
    receipts = (
        await inbox.receive_many(LATE) if together else [await inbox.receive(e) for e in LATE]
    )

    assert [receipt.decision for receipt in receipts] == LATE_DECISIONS
    assert [entry.decision for entry in await inbox.log()] == LATE_DECISIONS
    assert await standing(inbox, "J1") == (4, "completed", ["conflict", "no_version"])
    assert await standing(inbox, "J2") == (1, "pending", [])
    assert [s.subject for s in await inbox.subjects(awaiting_verification=True)] == ["J1"]
    conflict = (await inbox.reviews())[0]
    assert conflict.history[0].detail["deliveries"] == [1, 5]


async def test_each_delivery_is_judged_against_all_before_it(inbox):
    steps = [
        (event("a", 5), "applied:newer_version"),
        (event("b", 5), "duplicate:known_version"),
        (event("c", 2, "new"), "stale:older_version"),
        (event("d", 2, "new"), "duplicate:known_version"),
        (event("e", 2, "void"), "review:version_conflict"),
        (event("e", 2, "void"), "duplicate:repeat"),
        (event("f", 2, "new"), "review:version_conflict"),
        (event("a", 9), "review:id_conflict"),
        (event("a", 9), "duplicate:repeat"),
        (event("a", 5), "duplicate:repeat"),
        (event("g", 5, data={"amount": 1}), "review:version_conflict"),
        (event("h", 6, "shipped"), "applied:newer_version"),
    ]
    for sent, expected in steps:
        assert await decisions(inbox, sent) == [expected], sent
    assert await standing(inbox) == (6, "shipped", ["conflict"])


async def test_an_id_used_for_two_subjects_makes_both_provisional(inbox):
    await inbox.receive(event("a", 1, subject="one"))
    await inbox.receive(event("a", 1, subject="two"))

    assert await standing(inbox, "one") == (1, "paid", ["conflict"])
    assert await standing(inbox, "two") == (None, None, ["conflict"])


async def test_versions_are_of_any_size_and_belong_to_one_source_and_subject(inbox):
    huge = 10**3000
    assert (
        await decisions(
            inbox, event("a", huge + 1), event("b", 1, subject="t"), event("a", 1, source="other")
        )
        == ["applied:newer_version"] * 3
    )
    assert await decisions(inbox, event("c", huge), event("d", huge + 1)) == [
        "stale:older_version",
        "duplicate:known_version",
    ]
    assert (await inbox.log())[0].version == (await inbox.subject("tool", "s")).version == huge + 1
    assert [s.source for s in await inbox.subjects(subject="s")] == ["other", "tool"]


async def test_form_is_not_content(inbox):
    first = event("7", 1, data={"a": 10, "b": "\u00e9"})
    again = Event(
        source="tool",
        id=7,
        subject="s",
        version="1",
        state="paid",
        data={"b": "e\u0301", "a": 10.0},
    )

    assert await decisions(inbox, first, again) == ["applied:newer_version", "duplicate:repeat"]


async def test_a_source_maps_its_own_versions_and_is_not_misread_without_them(open_inbox):
    inbox = await open_inbox(Source("tool", versions=lambda text: int(text, 16)))
    await inbox.receive_many([event("a", "0010"), event("b", "F", "old")])

    assert await standing(inbox) == (16, "paid", [])
    with pytest.raises(InvalidEvent, match="--sources"):
        await (await open_inbox()).receive(event("c", "20"))


async def test_a_receiver_without_declarations_follows_the_stored_ones(open_inbox):
    await open_inbox(Source("tool", versions=False, lag=timedelta(0)))
    inbox = await open_inbox()

    assert await decisions(inbox, event("a", None)) == ["applied:hint"]
    found = await inbox.subject("tool", "s")
    assert (found.state, found.awaiting_verification, found.open_reviews) == (None, True, 0)


async def test_only_the_next_delta_applies(open_inbox):
    inbox = await open_inbox(LEDGER)
    await inbox.receive(event("a", 1, data=10))

    assert await decisions(
        inbox, event("a", 1, data=10), event("c", 3, data=1), event("b", 2, data=5)
    ) == [
        "duplicate:repeat",
        "review:gap",
        "applied:newer_version",
    ]
    assert await inbox.data(await inbox.subject("tool", "s")) == 15
    assert await standing(inbox) == (2, "paid", ["gap"])


async def test_receivers_that_race_over_deltas_add_each_once(open_inbox):
    async def consume(inbox):
        for version in range(1, 16):
            await inbox.receive(event(f"e{version}", version, data=version))

    inboxes = [await open_inbox(LEDGER) for _ in range(3)]
    await asyncio.gather(*map(consume, inboxes))

    assert await inboxes[0].data(await inboxes[0].subject("tool", "s")) == sum(range(16))


async def test_a_bad_call_does_not_fail_those_that_share_its_commit(open_inbox):
    inbox = await open_inbox(LEDGER)
    calls = [
        event(name, 1, subject=name, data=data)
        for name, data in zip("abc", [1, "x", 3], strict=True)
    ]

    first, second, third = await asyncio.gather(*map(inbox.receive, calls), return_exceptions=True)

    assert first.decision == third.decision == "applied"
    assert "deltas= function" in str(second)


@pytest.mark.parametrize("order", [1, -1])
async def test_a_success_that_fails_later_applies_and_opens_a_review(open_inbox, order):
    inbox = await open_inbox(Source("tool", reversals=[("succeeded", "failed")]))
    for each in [event("a", 1, "succeeded"), event("b", 2, "failed")][::order]:
        await inbox.receive(each)
    retried = [event("c", 1, "failed", "t"), event("d", 2, "succeeded", "t")]
    await inbox.receive_many(retried[::order])

    assert await standing(inbox) == (2, "failed", ["reversal"])
    assert await standing(inbox, "t") == (2, "succeeded", [])


async def test_receivers_writing_at_once_agree(open_inbox):
    events = [
        event(f"{subject}{version}", version, f"step {version}", subject, source)
        for source in ("tool", "other")
        for subject in "abcde"
        for version in range(12)
    ]

    async def consume(seed):
        mine = random.Random(seed).sample(events, len(events))
        async with asyncio.TaskGroup() as group:
            for start in range(0, len(mine), 8):
                group.create_task(inboxes[seed].receive_many(mine[start : start + 8]))
                await asyncio.sleep(0.005)

    inboxes = await asyncio.gather(*(open_inbox() for _ in range(4)))
    await asyncio.gather(*map(consume, range(4)))

    log = await inboxes[0].log(limit=1000)
    firsts = Counter((entry.source, entry.id) for entry in log if entry.decision != "duplicate")
    assert (len(log), len(firsts), set(firsts.values())) == (4 * len(events), len(events), {1})
    assert {(s.version, s.state, s.open_reviews) for s in await inboxes[0].subjects()} == {
        (11, "step 11", 0)
    }


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": " "}, "id must be text"),
        ({"subject": None}, "subject must be text"),
        ({"state": "a\0"}, "NUL"),
        ({"subject": "é" * 601}, "at most 1200 bytes"),
        ({"id": "\ud800"}, "not valid Unicode"),
        ({"version": 1.5}, "must be an integer"),
        ({"version": True}, "must be an integer"),
        ({"version": "2024-01-01"}, "versions="),
        ({"version": 10**4000}, "4000 digits"),
        ({"data": object()}, "JSON"),
        ({"data": "x" * 2**20}, "reference"),
        ({"data": nested(65)}, "64 levels"),
    ],
)
async def test_an_invalid_event_stores_nothing_of_its_call(sqlite_url, change, message):
    async with Inbox(sqlite_url) as inbox:
        with pytest.raises(InvalidEvent, match=message):
            await inbox.receive_many([event("a", 1), event("b", 2) | change])
        assert await inbox.log() == []


async def test_events_at_the_limits_are_stored_whole(open_inbox):
    def noise(size):
        return random.Random(size).randbytes(size // 2).hex()

    name, long = noise(200), noise(1200)
    inbox = await open_inbox(Source(name, workflow=lambda _: noise(1000)))
    data = {"deep": nested(63), "wide": noise(1_000_000), "odd": "\0'\\:x"}

    await inbox.receive(event(long, 10**4000 - 1, long, long, name, data=data))

    assert await inbox.data(await inbox.subject(name, long)) == data


async def test_with_a_codec_the_database_holds_no_data(open_inbox, database_url):
    await (await open_inbox()).receive(event("before the codec", 1))
    assert b"json/plain" in await everything_in(database_url)
    inbox = await open_inbox(Source("tool", workflow=str), data_converter=encrypting)

    await inbox.receive_many([event("a", 2, data="IBAN-DE89"), event("b", 2, data="IBAN-FR14")])

    stored = await everything_in(database_url)
    assert b"IBAN" not in stored
    assert b"json/plain" not in stored, "the key of the digests is serialized too"
    reader = await open_inbox(data_converter=encrypting)
    assert [await reader.data(entry) for entry in await reader.log()] == [
        None,
        "IBAN-DE89",
        "IBAN-FR14",
    ]
    assert await decisions(reader, event("before the codec", 1)) == ["duplicate:repeat"]
    with pytest.raises(ConfigurationError, match="--codec"):
        await (await open_inbox()).receive(event("c", 3, data="IBAN-NL91"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"versions": False}, "lag="),
        ({"versions": False, "lag": timedelta(0), "deltas": max}, "without versions"),
        ({"deltas": True}, "takes a function"),
        ({"lag": 5}, "timedelta"),
        ({"reversals": ("ok", "no")}, "pairs"),
    ],
)
def test_a_source_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        Source("tool", **options)
