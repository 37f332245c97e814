"""The judge must be able to fail a run."""

import asyncio
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError

from sandbox.models import Entry
from storefront.audit import Account, Finding, Movement
from tests.app.rig import an_order
from tests.chaos import releases
from tests.chaos.evidence import Evidence, Record
from tests.chaos.orders import MEDDLING, Story, stories, through_outages
from tests.chaos.servers import LostCommits
from tests.chaos.verdict import (
    COPY,
    MAIL,
    Doubts,
    Verdict,
    disagreements,
    doubts_in,
    findings_for,
    judge,
)
from workflows.state import OrderStatus, ParcelStatus

ORDER = an_order("order-1", {"teapot": 1})
SENT = ["authorisation", "label", "capture", "dispatch", "email"]
TARGETS = {"capture": "authorisation", "dispatch": "label"}
RESERVED = Movement("reserve", "teapot", -1)


def account_of(kinds, stage="delivered", closed=True, reviews=(), moves=None):
    """Each effect's kind serves as its id and its reference."""
    usual = {"order": ORDER.id, "item": "parcel-1", "state": "succeeded"}
    sale = {"amount": "19.99", "currency": "EUR", "goods": {"teapot": 1}}
    entries = [
        Entry(id=k, kind=k, reference=k, target=TARGETS.get(k), **usual, **sale) for k in kinds
    ]
    parcel = ParcelStatus(number=1, goods=sale["goods"], stage=stage, waits_until=datetime.now(UTC))
    return Account(ORDER, entries, moves, OrderStatus(parcels=[parcel], closed=closed), reviews)


def problems(*books, meddling=(), **more):
    found = findings_for(Story(ORDER, meddling), account_of(*books, **more))
    return {finding.problem for finding in found}


def verdict_on(account, *, late=None, reviews=None, recorded=SENT, lost=None, meddling=()):
    """`reviews` has the kind of review by operation or subject, and under None the store's."""
    opened = [
        SimpleNamespace(operation=None, kind=kind, subject=about)
        if "/" in (about or "")
        else SimpleNamespace(operation=about, kind=kind, subject=None)
        for about, kind in (reviews or {}).items()
    ]
    account.reviews = [review.operation for review in opened if review.operation]
    evidence = Evidence(
        {ORDER.id: account},
        records=[Record(id, id, "", "succeeded", doubted=True) for id in recorded],
        reviews=opened,
        lost=lost or LostCommits(),
    )
    return judge([Story(ORDER, meddling, late=late)], evidence)


def problems_in(verdict):
    return {finding.problem for finding in verdict.findings}


def test_an_order_is_judged_by_its_ledger():
    assert problems(SENT) == set()
    assert problems([*SENT, "email"], reviews=[MAIL]) == {"doubled"}
    assert problems(SENT[:-1]) == {"lost"}
    assert problems(SENT[:-1], reviews=[MAIL]) == set()


def test_a_review_does_not_excuse_an_order_that_says_it_is_done():
    unpaid = [kind for kind in SENT if kind != "capture"]

    assert problems(unpaid, reviews=["order-1/capture/parcel-1"]) == {"unbalanced", "lost"}


def test_an_order_may_be_called_off_only_for_a_reason():
    assert problems([], "failed") == {"lost"}
    assert problems([], "cancelled", meddling=("reset",)) == {"lost"}
    assert problems([], "cancelled", meddling=("cancel", "reset")) == set()


def test_an_order_that_the_deploy_called_off_must_have_everything_undone():
    for kinds, found in (([], set()), (["authorisation", "capture"], {"unbalanced"})):
        account = account_of(kinds, "failed")
        account.status.parcels[0].reason = "... for a request that today's types cannot decode"

        assert problems_in(verdict_on(account)) == found


def test_an_order_that_has_not_ended_needs_a_review_of_what_holds_it_up():
    assert problems([], "paying", closed=False) == {"stuck"}
    assert problems([], "paying", closed=False, reviews=[MAIL]) == {"stuck"}
    assert problems([], "paying", closed=False, reviews=["authorise_payment"]) == set()
    assert problems(["label"] * 2, "paying", closed=False, reviews=["buy_label"]) == {"doubled"}


def test_a_late_request_may_double_its_own_effect_once_if_a_review_says_so():
    def judged(extra, review):
        return verdict_on(account_of(SENT + extra), late="capture", reviews={"capture": review})

    assert judged(["capture"], "second_effect").failures() == []
    assert judged(["capture"], "second_effect").late_effects == {"capture"}
    assert problems_in(judged(["capture"], "overdue")) == {"unreviewed"}
    assert "doubled" in problems_in(judged(["capture"] * 2, "second_effect"))
    assert "doubled" in problems_in(judged(["label"], "second_effect"))


def test_a_review_excuses_no_double_within_the_limit():
    verdict = verdict_on(account_of([*SENT, "label"]), reviews={"label": "second_effect"})

    assert problems_in(verdict) == {"doubled"}


def test_a_late_effect_on_an_order_that_was_called_off_needs_a_review():
    def judged(reviews):
        account = account_of(["label"], "cancelled")
        return problems_in(verdict_on(account, late="label", reviews=reviews, meddling=["cancel"]))

    assert judged({"label": "late_effect"}) == set()
    assert judged({}) == {"unreviewed"}


@pytest.mark.parametrize(("review", "found"), [("ambiguous", set()), ("second_effect", {"stuck"})])
def test_a_late_request_holds_an_order_up_only_for_a_persons_decision(review, found):
    account = account_of(["label"] * 2, "paying", closed=False)

    assert problems_in(verdict_on(account, late="label", reviews={"label": review})) == found


@pytest.mark.parametrize(("about", "found"), [("label", set()), ("capture", {"stuck"})])
def test_a_late_request_may_hold_an_order_up_by_a_conflict_on_its_own_subject(about, found):
    account = account_of(["label"] * 2, "paying", closed=False)
    reviews = {"label": "second_effect", f"order-1/{about}/parcel-1": "conflict"}

    assert problems_in(verdict_on(account, late="label", reviews=reviews)) == found


def test_only_a_failover_that_was_noticed_excuses_a_missing_record():
    def judged(taken, reviews):
        lost = LostCommits(operations=taken)
        return problems_in(
            verdict_on(account_of(SENT), recorded=SENT[1:], lost=lost, reviews=reviews)
        )

    noticed = {None: "lost_commits"}
    assert judged({"authorisation"}, noticed) == set()
    assert judged({"label"}, noticed) == {"lost"}
    assert judged({"authorisation"}, {}) == {"unnoticed"}
    assert problems_in(verdict_on(account_of(SENT), reviews=noticed)) == {"unnoticed"}


def test_stock_may_be_wrong_by_just_what_the_failover_took():
    def judged(kept, taken):
        verdict = verdict_on(
            account_of(SENT, moves=kept), lost=LostCommits(moves={ORDER.id: taken})
        )
        return problems_in(verdict), verdict.stock_lost

    assert judged([], [RESERVED]) == (set(), 1)
    assert judged([RESERVED], [RESERVED]) == (set(), 0)  # a retry made it again
    assert judged([], []) == ({"stock"}, 0)
    assert judged([RESERVED] * 2, [RESERVED]) == ({"stock"}, 0)


def test_the_audit_must_find_what_the_judge_finds_and_no_more():
    verdict = Verdict(Counter(), Counter(), [], late_effects={"late"}, unrecorded={"lost"})
    late = {"reference": "late", "kind": "doubled", "review": 1}
    lost = {"reference": "lost", "kind": "unknown", "review": 2}

    assert disagreements(verdict, [late, lost]) == []
    for breaks in (
        [late],
        [lost],
        [late | {"review": None}, lost],
        [late | {"kind": "mismatch"}, lost],
        [late, lost, lost | {"kind": "doubled"}],
        [late, lost, late | {"reference": "other"}],
    ):
        assert len(disagreements(verdict, breaks)) == 1
    assert disagreements(replace(verdict, late_effects=set()), [late, lost])


@pytest.mark.parametrize("release", releases.EDITS)
def test_a_releases_edits_still_fit_the_app(release, tmp_path):
    releases.build(release, tmp_path)


@pytest.mark.parametrize(
    ("doubts", "passes"),
    [
        (Doubts(settled=99, unsettled=["a"], mail_in_review=30), True),
        (Doubts(settled=98, unsettled=["a"]), False),
        (Doubts(settled=99, unsettled=["a"], other_reviews=["b"]), False),
        (Doubts(settled=999, unseen=["a"]), False),
        (Doubts(), False),
    ],
)
def test_a_run_needs_doubts_and_99_percent_of_them_settled(doubts, passes):
    assert (not Verdict(Counter(), Counter(), [], doubts).failures()) is passes


def test_a_double_fails_the_guarded_run_and_is_required_of_the_other():
    double = [Finding("doubled", "order-1", "2 x capture")]

    assert Verdict(Counter(), Counter(), double, Doubts(settled=1)).failures()
    assert not Verdict(Counter(), Counter(), double).failures()
    assert Verdict(Counter(), Counter(), []).failures()


async def test_a_deadline_ends_a_customers_wait_for_an_update():
    calls = []

    async def update():
        calls.append(asyncio.current_task().cancel())
        assert len(calls) == 1
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            raise WorkflowUpdateRPCTimeoutOrCancelledError from None

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(through_outages(update))


def test_the_seed_fixes_the_orders_and_the_smallest_run_has_all_meddling():
    assert list(stories(10, 1)) == list(stories(10, 1)) != list(stories(10, 2))
    assert {story.meddling for story in stories(10, 1)} == set(MEDDLING)
    assert any(story.late for story in stories(10, 1))
    assert any(story.attendees for story in stories(10, 1))
    assert any(story.order.copy_to for story in stories(10, 1))


def test_a_copy_that_is_assumed_sent_does_not_count_as_a_settled_doubt():
    records = [Record(name, name, "", "succeeded", doubted=True) for name in (COPY, "issue_ticket")]

    assert doubts_in(Evidence({}, records=records), set()) == Doubts(settled=1, copies=1)


@pytest.mark.parametrize("suspected", [True, False])
def test_only_a_failover_excuses_the_review_of_a_copy(suspected):
    copy = Record("id", COPY, "", "in_doubt", doubted=True, suspected=suspected)
    review = SimpleNamespace(operation="id", kind="no_proof", subject=None)

    doubts = doubts_in(Evidence({}, records=[copy], reviews=[review]), set())

    assert (doubts.copies_in_review, len(doubts.unsettled)) == (suspected, not suspected)
