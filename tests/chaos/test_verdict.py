"""The judge must be able to fail a run."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from sandbox.models import Entry
from storefront.audit import Account, Finding
from tests.app.rig import an_order
from tests.chaos.orders import MEDDLING, Story, stories
from tests.chaos.verdict import MAIL, Doubts, Verdict, findings_for
from workflows.state import OrderStatus, ParcelStatus

ORDER = an_order("order-1", {"teapot": 1})
SENT = ["authorisation", "label", "capture", "dispatch", "email"]
TARGETS = {"capture": "authorisation", "dispatch": "label"}


def problems(kinds, stage="delivered", closed=True, reviews=(), meddling=()):
    usual = {"order": ORDER.id, "item": "parcel-1", "reference": "", "state": "succeeded"}
    sale = {"amount": "19.99", "currency": "EUR", "goods": {"teapot": 1}}
    entries = [Entry(id=k, kind=k, target=TARGETS.get(k), **usual, **sale) for k in kinds]
    parcel = ParcelStatus(number=1, goods=sale["goods"], stage=stage, waits_until=datetime.now(UTC))
    account = Account(ORDER, entries, None, OrderStatus(parcels=[parcel], closed=closed), reviews)
    return {finding.problem for finding in findings_for(Story(ORDER, meddling), account)}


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


def test_an_order_that_has_not_ended_needs_a_review_of_what_holds_it_up():
    assert problems([], "paying", closed=False) == {"stuck"}
    assert problems([], "paying", closed=False, reviews=[MAIL]) == {"stuck"}
    assert problems([], "paying", closed=False, reviews=["authorise_payment"]) == set()
    assert problems(["label"] * 2, "paying", closed=False, reviews=["buy_label"]) == {"doubled"}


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


def test_the_seed_fixes_the_orders_and_the_smallest_run_has_all_meddling():
    assert list(stories(10, 1)) == list(stories(10, 1)) != list(stories(10, 2))
    assert {story.meddling for story in stories(10, 1)} == set(MEDDLING)
