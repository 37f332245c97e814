"""The table that a run ends with."""

from collections import Counter

from rich.console import Console
from rich.table import Table

from sandbox.faults import BATCH_FAULTS, CALL_FAULTS, WEBHOOK_FAULTS
from tests.chaos.plain import is_plain
from tests.chaos.verdict import failed_by_the_deploy


def figures(outcome):
    faults, verdict, stories = outcome.faults, outcome.verdict, outcome.stories
    doubts, breaks = verdict.doubts, Counter(each["kind"] for each in outcome.breaks)

    def of(names, total):
        return f"{sum(faults[name] for name in names)} of {faults[total]}"

    rows = {
        "Orders": len(stories),
        "Seconds": round(outcome.seconds),
        "Workers killed / frozen": (faults["kill_worker"], faults["freeze_worker"]),
        "Temporal restarts": faults["restart_temporal"] + 2 * faults["refuse_to_list"],
        "Workflows reset / cancelled / terminated": (
            faults["reset"],
            faults["cancel"] + faults["cancel_workflow"],
            faults["terminate"],
        ),
        "Provider calls faulted": of(CALL_FAULTS + BATCH_FAULTS, "calls"),
        "Effects in the ledger": verdict.effects.total(),
        "Tickets / copies of e-mails among them": (
            verdict.effects["ticket"],
            sum("-copy-" in effect.item for effect in outcome.evidence.effects),
        ),
        "Doubled effects within the limit": verdict.count("doubled"),
    }
    if not doubts:
        return rows
    return rows | {
        "Lost effects": verdict.count("lost"),
        "Wrong totals of money or stock": verdict.count("unbalanced", "stock"),
        "Orders stuck without a review": verdict.count("stuck"),
        "Orders delivered / refunded": (verdict.endings["delivered"], verdict.effects["refund"]),
        "Orders on plain execute_activity": sum(is_plain(story.order.id) for story in stories),
        "Orders with a run timeout": sum(bool(story.run_timeout) for story in stories),
        "Ended by a retry / timed out for good": (faults["retry"], faults["timeout"]),
        "Workers that lacked activities": faults["add_a_partial_worker"],
        "Spells in which Temporal refused to list": faults["refuse_to_list"],
        "PostgreSQL crashes": faults["crash_postgres"],
        "Times that every connection went silent": faults["silence_connections"],
        "Receivers killed": faults["kill_receiver"],
        "Look-ups faulted": of(["look_up_error"], "look_ups"),
        "Webhooks disordered": of(WEBHOOK_FAULTS, "webhooks"),
        "Stored requests that a deploy could not read": outcome.evidence.unreadable,
        "Orders that it called off": sum(
            failed_by_the_deploy(account.status) for account in outcome.evidence.accounts.values()
        ),
        "Operations that the failover rolled back": len(outcome.evidence.lost.operations),
        "Effects that it left with no record": len(verdict.unrecorded),
        "Orders whose stock it left wrong": verdict.stock_lost,
        "Doubts with a status query": doubts.settled + len(doubts.unsettled),
        "Settled with no person": f"{doubts.settled} ({doubts.share_settled:.1%})",
        "E-mail doubts in review / settled": (doubts.mail_in_review, doubts.mail_settled),
        "Doubts about copies, sent at most once": doubts.copies,
        "Copies in review because of the failover": doubts.copies_in_review,
        "Notification reviews left open": len(doubts.other_reviews),
        "Orders with a request past the limit": sum(bool(story.late) for story in stories),
        "Their wrong effects / those with no review": (
            len(verdict.late_effects),
            verdict.count("unreviewed"),
        ),
        "Audit: doubled / denied / unknown": (
            breaks["doubled"],
            breaks["denied"],
            breaks["unknown"],
        ),
    }


def show(outcomes, seed):
    def cell(value):
        return " / ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    columns = {title: figures(outcome) for title, outcome in outcomes.items()}
    table = Table(f"Seed {seed}", *columns, box=None)
    for name in max(columns.values(), key=len):
        table.add_row(name, *(cell(column.get(name, "")) for column in columns.values()))
    Console().print(table)
