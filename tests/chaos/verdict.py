"""Judges a run by its evidence."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field
from itertools import product

from storefront.audit import Account, Finding
from tests.chaos.statements import reference_of

# These two operations have no status query. A copy is sent at most once. It needs a review only
# after a failover, when the store cannot say whether it was ever sent.
MAIL, COPY = "send_confirmation", "send_copy"
SETTLED_SHARE = 0.99
# The reviews that tell a person of an effect too many.
WARNINGS = {"second_effect", "late_effect", "ambiguous"}


@dataclass
class Doubts:
    """Operations whose outcome was unknown at some time."""

    settled: int = 0
    unsettled: list[str] = field(default_factory=list)
    mail_settled: int = 0  # by the late word of the attempt itself
    mail_in_review: int = 0
    copies: int = 0  # These were not sent again, though nothing could say whether they had left.
    copies_in_review: int = 0
    unseen: list[str] = field(default_factory=list)  # unsettled, with no review to say so
    other_reviews: list[str] = field(default_factory=list)

    @property
    def share_settled(self):
        """Any other open review needs a person too, so it counts against the share."""
        return self.settled / max(self.settled + len(self.unsettled) + len(self.other_reviews), 1)

    @property
    def at_rest(self):
        return not (self.unsettled or self.unseen or self.other_reviews)


@dataclass
class Verdict:
    effects: Counter  # by kind
    endings: Counter
    findings: list[Finding]
    doubts: Doubts | None = None  # None without the guard
    late_effects: set[str] = field(default_factory=set)  # wrong ones, by reference
    unrecorded: set[str] = field(default_factory=set)  # the references of effects with no record
    stock_lost: int = 0  # orders whose stock is wrong by just what the failover took

    def count(self, *problems):
        return sum(finding.problem in problems for finding in self.findings)

    def failures(self):
        if self.doubts is None:
            return [] if self.count("doubled") else ["Without the guard, nothing was doubled."]
        failures = [f"{each.order}: {each.problem}: {each.detail}" for each in self.findings]
        failures += [f"{each} is unsettled, and has no review" for each in self.doubts.unseen]
        if self.doubts.share_settled < SETTLED_SHARE:
            failures.append(f"only {self.doubts.share_settled:.1%} of doubts settled by themselves")
        return failures


def judge(stories, evidence, *, guarded=True):
    statuses = [account.status for account in evidence.accounts.values()]
    verdict = Verdict(
        Counter(effect.kind for effect in evidence.effects),
        Counter(status.stage if status.closed else "not ended" for status in statuses),
        list(evidence.findings),
    )
    for story in stories:
        _judge_order(story, evidence, verdict)
    if guarded:
        verdict.doubts = doubts_in(evidence, verdict.late_effects)
        _judge_failover(evidence, verdict)
    return verdict


def _judge_order(story, evidence, verdict):
    """An order may be wrong by its late request, or by the stock that a failover took. No more."""
    account, lost_moves = evidence.accounts[story.order.id], evidence.lost.moves[story.order.id]
    late = [effect for effect in reversed(account.effects) if effect.kind == story.late]
    for extra, restored in product([None, *late], [[], lost_moves]):
        mended = copy(account)
        mended.effects = [effect for effect in account.effects if effect is not extra]
        mended.moves = account.moves + restored if restored else account.moves
        if not findings_for(story, mended):
            verdict.stock_lost += bool(restored)
            if extra:
                verdict.late_effects.add(reference_of(extra))
                verdict.findings += _findings_past_the_limit(extra, account, evidence)
            return
    verdict.findings += findings_for(story, account)


def _findings_past_the_limit(effect, account, evidence):
    reference = reference_of(effect)
    kinds = {review.kind for review in evidence.reviews if review.operation == reference}
    # A failover may take the note to ask again. Then only the audit can find the effect.
    if not (kinds & WARNINGS or reference in evidence.lost.operations):
        yield Finding("unreviewed", effect.order, f"a late {effect.kind} stands, with no review")
    # Two effects under one subject each count their own versions. If the later has the lower one,
    # no status query can close the conflict, and the order rightly waits for a person.
    is_disputed = any(
        r.subject == effect.subject and r.kind == "conflict" for r in evidence.reviews
    )
    if not (account.status.closed or "ambiguous" in kinds or is_disputed):
        yield Finding("stuck", effect.order, "it has not ended, and waits for no review")


def _judge_failover(evidence, verdict):
    recorded = {record.id for record in evidence.records}
    for effect in evidence.effects:
        if (reference := reference_of(effect)) not in recorded:
            verdict.unrecorded.add(reference)
            if reference not in evidence.lost.operations:
                detail = f"its {effect.kind} has no record, and no failover took one"
                verdict.findings.append(Finding("lost", effect.order, detail))
    noticed = sum(review.kind == "lost_commits" for review in evidence.reviews)
    if noticed != bool(evidence.lost.operations):
        detail = f"{noticed} reviews for {len(evidence.lost.operations)} operations rolled back"
        verdict.findings.append(Finding("unnoticed", "the store", detail))


def disagreements(verdict, breaks):
    """The audit must open a review of each wrong or unrecorded effect, and report nothing else."""
    due = verdict.late_effects | verdict.unrecorded
    reviewed = {each["reference"] for each in breaks if each["review"]}
    found = [f"the audit opened no review of {reference}" for reference in sorted(due - reviewed)]
    causes = dict.fromkeys(("doubled", "denied"), verdict.late_effects)
    causes["unknown"] = verdict.unrecorded
    for each in breaks:
        if each["reference"] not in causes.get(each["kind"], ()):
            found.append(f"the audit finds {each['reference']} {each['kind']}, with no excuse")
    return found


def doubts_in(evidence, late_effects):
    """Those within the limit."""
    reviewed = {review.operation: review.kind for review in evidence.reviews}
    doubts = Doubts()
    for record in evidence.records:
        label, has_review = f"{record.name} {record.key} ({record.state})", record.id in reviewed
        waits = record.state in ("running", "in_doubt", "undoing")
        if waits and not has_review:
            doubts.unseen.append(label)
        if record.id in late_effects:
            continue
        if record.name == MAIL:
            doubts.mail_in_review += has_review
            doubts.mail_settled += record.doubted and not (waits or has_review)
        elif record.name == COPY and record.suspected and has_review:
            doubts.copies_in_review += 1
        elif waits or has_review:
            doubts.unsettled.append(f"{label}, {reviewed.get(record.id, 'no review')}")
        elif record.name == COPY:
            doubts.copies += record.doubted
        else:
            doubts.settled += record.doubted
    doubts.other_reviews = [f"{r.subject} ({r.kind})" for r in evidence.reviews if r.subject]
    return doubts


def failed_by_the_deploy(status):
    """A new call, as after a reset, is refused if its release cannot read the stored request."""
    reasons = (parcel.reason or "" for parcel in status.parcels)
    return status.stage == "failed" and any("types cannot decode" in each for each in reasons)


def findings_for(story, account):
    """Stricter than the shop's audit: an order that ended is held to its books, reviewed or not."""
    status = account.status
    if status.closed and status.stage != "under_review":
        mail = [review for review in account.reviews if review == MAIL]
        found = Account(account.order, account.effects, account.moves, status, mail).findings()
        if status.stage not in story.endings and not failed_by_the_deploy(status):
            reasons = [parcel.reason for parcel in status.parcels]
            found.append(Finding("lost", story.order.id, f"it ended as {status.stage}: {reasons}"))
        return found
    found = [finding for finding in account.findings() if finding.problem == "doubled"]
    if not set(account.reviews) - {MAIL}:
        found.append(Finding("stuck", story.order.id, "it has neither ended nor a review"))
    return found
