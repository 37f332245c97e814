"""What the judge is given. Effects come from the providers' ledger, and doubts from the store."""

from dataclasses import dataclass, field

from sqlalchemy import exists, or_, select

from storefront.audit import Account, Finding, audit
from temporal_once._store.schema.tables import journal, operations
from temporal_once.operator import Operator, Review
from tests.chaos.servers import LostCommits
from workflows.state import OrderStatus


@dataclass(frozen=True)
class Record:
    id: str
    name: str
    key: str
    state: str
    doubted: bool  # its outcome was unknown at some time
    suspected: bool = False  # The failover may have taken a send of it.


@dataclass
class Evidence:
    accounts: dict[str, Account]  # by order
    findings: list[Finding] = field(default_factory=list)  # of the shop as a whole
    records: list[Record] = field(default_factory=list)
    reviews: list[Review] = field(default_factory=list)  # the open ones
    unreadable: int = 0  # reviews, open or closed, of requests that a release could not read
    lost: LostCommits = field(default_factory=LostCommits)

    @property
    def effects(self):
        return [effect for account in self.accounts.values() for effect in account.effects]


async def gather(deployment, stories, statuses, postgres):
    statuses = {story.order.id: statuses.get(story.order.id, OrderStatus()) for story in stories}
    books = await audit(deployment, [story.order for story in stories], statuses)
    evidence = Evidence(books.accounts, [each for each in books.findings if not each.order])
    if deployment.guarded:
        async with Operator(deployment.shop.settings.database) as operator:
            reviews = await operator.reviews(include_closed=True)
        evidence.reviews = [review for review in reviews if not review.closed_at]
        evidence.unreadable = sum("types cannot read" in review.summary for review in reviews)
        evidence.records, evidence.lost = await _records(deployment), postgres.lost
    return evidence


async def _records(deployment):
    # A status query can also settle the operation of a dead worker before its lease has run out.
    sign = or_(journal.c.state == "in_doubt", journal.c.event.startswith("found_"))
    doubted = exists().where(journal.c.operation == operations.c.serial, sign)
    suspected = exists().where(
        journal.c.operation == operations.c.serial, journal.c.event == "suspected"
    )
    query = select(operations.c["id", "name", "key", "state"], doubted, suspected)
    async with deployment.shop.engine.connect() as connection:
        return [Record(*row) for row in await connection.execute(query)]
