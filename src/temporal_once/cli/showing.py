"""Prints one operation or review for a person. Commands import it when they run."""

import json
from collections.abc import Sequence

import click

from temporal_once.cli.common import cell, print_table, say
from temporal_once.operator import Content, OperationDetail, ReviewDetail, wording

_LONGEST_PAYLOAD = 2_000


def headline(detail: OperationDetail) -> str:
    return f"{detail.operation.name} {cell(detail.operation.key)}: {wording.verdict(detail)}"


def print_operation(detail: OperationDetail) -> None:
    operation, undo = detail.operation, detail.undo
    say(headline(detail))
    _facts(
        ("id", operation.id),
        ("reference", operation.reference),
        ("state", operation.state),
        ("revision", operation.revision),
        ("attempts sent", operation.sends),
        ("workflow", operation.workflow_id),
        ("task queue", f"{operation.namespace}/{operation.task_queue}"),
        ("unattended", "No sweeper has come for it." if operation.unattended else None),
        ("undo", f"{undo.name} {undo.id}, {undo.state}" if undo else operation.undo),
        *((name, _content(content)) for name, content in detail.payloads.items()),
        *(
            (f"review {r.id}", f"{r.kind}, {r.resolution or 'open'}. {r.summary}")
            for r in detail.reviews
        ),
    )
    click.echo()
    print_table(["at", "state", "what happened"], map(_step, wording.steps(detail.timeline)))


def print_review(detail: ReviewDetail) -> None:
    review, subject = detail.review, detail.subject
    say(f"Review {review.id} ({review.kind}): {review.summary}")
    _facts(
        ("opened", review.opened_at),
        ("closed", review.closed_at),
        ("resolution", review.resolution),
        ("by", review.closed_by),
        ("reason", review.reason),
        ("what to do", None if review.closed_at else review.kind.handling.advice),
        ("reference", review.operation if review.lacks_record else None),
        *(("in the books", entry) for entry in wording.book_entries(detail)),
    )
    if detail.operation:
        click.echo()
        print_operation(detail.operation)
    if subject:
        _facts(
            ("source", subject.source),
            ("subject", subject.subject),
            ("stored state", subject.state),
            ("version", subject.version),
            ("data", _content(subject.data)),
            ("revision", review.revision),
        )
    if detail.claims:
        click.echo()
        print_table(
            ["claim", "at", "event", "subject", "version", "state", "data"],
            (
                [c.number, c.at, c.id, c.subject, c.version, c.state, _content(c.data)]
                for c in detail.claims
            ),
        )
    if not review.closed_at:
        _print_choices(detail)


def _print_choices(detail: ReviewDetail) -> None:
    review = detail.review
    click.echo()
    say(
        f"To decide: temporal-once reviews resolve {review.id} DECISION --seen {review.revision} "
        "--by NAME --reason WHY"
    )
    if detail.subject:
        _facts(
            ("keep", "The stored state stands."),
            (
                "claim",
                "With --claim NUMBER: that delivery is the truth."
                if None in detail.refusals.values()
                else None,
            ),
            ("replace", "With --state STATE, and --version and --data if it has them."),
        )
        return
    undoing = wording.asks_about_undo(detail)
    pattern = f", like {json.dumps(detail.result_shape)}" if detail.result_shape else ""
    meanings = {
        "applied": "The undo happened." if undoing else f"With --result JSON{pattern}.",
        "not_applied": "It may then be sent again.",
        "acknowledged": "Closes the review, and changes nothing else.",
    }
    _facts(
        *(
            (name.replace("_", "-"), f"Not now. {refusal}" if refusal else meanings[name])
            for name, refusal in detail.refusals.items()
        )
    )


def _facts(*facts: tuple[str, object]) -> None:
    click.echo()
    print_table(["", ""], (fact for fact in facts if fact[1] is not None))


def _step(step: wording.Step) -> Sequence[object]:
    text = step.text
    if step.times > 1:
        text += f", {step.times} times until {cell(step.until)}"
    if step.detail:
        text += f" ({cell(step.detail)})"
    if step.evidence:
        text += f": {_content(step.evidence)}"
    return step.at, step.state, text


def _content(content: Content | None) -> str | None:
    if content is None or content.unreadable:
        return content.unreadable if content else None
    text = json.dumps(content.value, ensure_ascii=False)
    if len(text) > _LONGEST_PAYLOAD:
        return f"{text[:_LONGEST_PAYLOAD]}... (--json prints it whole)"
    return text
