"""Judges a run. Effects are counted in the providers' ledger, and doubts in the guard's journal."""

from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import exists, or_, select

from storefront.audit import Account, Finding, audit
from temporal_once._store.tables import journal, operations
from temporal_once.operator import Operator
from workflows.state import OrderStatus

MAIL = "send_confirmation"  # the one operation with no status query
SETTLED_SHARE = 0.99


@dataclass
class Doubts:
    """Operations whose outcome was unknown at some time."""

    settled: int = 0
    unsettled: list[str] = field(default_factory=list)
    mail_settled: int = 0  # by the late word of the attempt itself
    mail_in_review: int = 0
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
    crashes: list[str] = field(default_factory=list)

    def count(self, *problems):
        return sum(finding.problem in problems for finding in self.findings)

    def failures(self):
        if self.doubts is None:
            return [] if self.count("doubled") else ["Without the guard, nothing was doubled."]
        failures = [f"{each.order}: {each.problem}: {each.detail}" for each in self.findings]
        failures += [f"{each} is unsettled, and has no review" for each in self.doubts.unseen]
        failures += [f"a process ended by itself: see {log}" for log in self.crashes]
        if self.doubts.share_settled < SETTLED_SHARE:
            failures.append(f"only {self.doubts.share_settled:.1%} of doubts settled by themselves")
        return failures


async def read_doubts(deployment):
    async with Operator(deployment.shop.settings.database) as operator:
        reviews = await operator.reviews()
    reviewed = {review.operation for review in reviews}
    # A status query can also settle the operation of a dead worker before its lease has run out.
    sign = or_(journal.c.state == "in_doubt", journal.c.event.startswith("found_"))
    doubted = exists().where(journal.c.operation == operations.c.serial, sign).label("doubted")
    query = select(operations.c["id", "name", "key", "state"], doubted)
    async with deployment.shop.engine.connect() as connection:
        rows = (await connection.execute(query)).all()
    doubts = Doubts()
    for row in rows:
        label, has_review = f"{row.name} {row.key} ({row.state})", row.id in reviewed
        waits = row.state in ("running", "in_doubt", "undoing")
        if waits and not has_review:
            doubts.unseen.append(label)
        if row.name == MAIL:
            doubts.mail_in_review += has_review
            doubts.mail_settled += row.doubted and not (waits or has_review)
        elif waits or has_review:
            doubts.unsettled.append(label)
        else:
            doubts.settled += row.doubted
    doubts.other_reviews = [f"{r.subject} ({r.kind})" for r in reviews if r.operation is None]
    return doubts


def findings_for(story, account):
    """Stricter than the shop's audit: an order that ended is held to its books, reviewed or not."""
    status = account.status
    if status.closed and status.stage != "under_review":
        mail = [review for review in account.reviews if review == MAIL]
        found = Account(account.order, account.effects, account.moves, status, mail).findings()
        if status.stage not in story.endings:
            reasons = [parcel.reason for parcel in status.parcels]
            found.append(Finding("lost", story.order.id, f"it ended as {status.stage}: {reasons}"))
        return found
    found = [finding for finding in account.findings() if finding.problem == "doubled"]
    if not set(account.reviews) - {MAIL}:
        found.append(Finding("stuck", story.order.id, "it has neither ended nor a review"))
    return found


async def judge(deployment, stories, statuses, crashes):
    statuses = {story.order.id: statuses.get(story.order.id, OrderStatus()) for story in stories}
    books = await audit(deployment, [story.order for story in stories], statuses)
    findings = [finding for finding in books.findings if not finding.order]
    for story in stories:
        findings += findings_for(story, books.accounts[story.order.id])
    return Verdict(
        Counter(entry.kind for account in books.accounts.values() for entry in account.effects),
        Counter(status.stage if status.closed else "not ended" for status in statuses.values()),
        findings,
        await read_doubts(deployment) if deployment.guarded else None,
        crashes,
    )
