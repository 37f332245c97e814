"""`temporal-once reviews resolve`: one decision, or a file of them."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from temporal_once._rules.review_groups import TAKE_BACK, USUAL
from temporal_once.cli.exit_status import Exit, Failure, run_async
from temporal_once.cli.options import (
    InputFile,
    codec_option,
    db_option,
    given_result,
    json_option,
    members_options,
    named_operations,
    result_options,
    seen_option,
    signature_options,
)
from temporal_once.cli.output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from temporalio.converter import DataConverter

    from temporal_once.operator import DecisionRow, Operator, RowOutcome

_DECISIONS = [option.word for option in USUAL.values()]
# A paragraph that begins with \b is one that click does not wrap.
_MEANINGS = "\n".join(["\b", *(f"{option.word:14}{option.stores}" for option in USUAL.values())])


@click.command(epilog=_MEANINGS)
@click.argument("id", type=int, required=False)
@click.argument("decision", type=click.Choice(_DECISIONS), metavar="[DECISION]", required=False)
@click.option(
    "--file", type=InputFile("rb"), help="Many decisions, in CSV or JSON Lines. - reads the input."
)
@click.option("--dry-run", is_flag=True, help="Say what would be stored or refused, and stop.")
@result_options
@members_options
@click.option("--claim", type=int, metavar="NUMBER", help="The delivery that tells the truth.")
@click.option("--state", help="The subject's true state.")
@click.option("--version", type=int, help="Its version, if later than the stored one.")
@click.option("--data", metavar="JSON", help="Its data. By default, the stored data stays.")
@seen_option(required=False)
@signature_options
@db_option
@codec_option
@json_option
@run_async
async def resolve(
    file: BinaryIO | None,
    dry_run: bool,
    by: str,
    reason: str,
    db: str,
    data_converter: "DataConverter",
    as_json: bool,
    **one: Any,
) -> None:
    """Close a review with a decision, or many with the rows of --file.

    `reviews show` says which decisions a review takes, and what each means there.

    A row has review, seen, decision, and where needed result, claim, state, version, data,
    confirm and operation. `reviews export` writes a file to fill in.
    """
    from temporal_once.operator import Operator

    operator = Operator(db, data_converter=data_converter)
    signed: dict[str, Any] = {"by": by, "reason": reason, "dry_run": dry_run}
    one["operations"] = named_operations(one["operations"], one.pop("all_members"))
    one = {name: value for name, value in one.items() if value not in (None, ())}
    if file is None:
        await resolve_one(operator, _row(**one), as_json, signed)
    elif one:
        raise click.UsageError("With --file, each row has its own review, seen and decision.")
    else:
        await _resolve_file(operator, file, as_json, signed)


def _row(
    id: int | None = None,
    decision: str | None = None,
    seen: int | None = None,
    confirm: bool = False,
    **given: Any,
) -> "DecisionRow":
    """Build a decision from the options. One that does not suit the decision is a usage error."""
    from temporal_once.operator import DecisionRow
    from temporal_once.operator.deciding import choices
    from temporal_once.operator.deciding.typed_json import parse_json

    if id is None or decision is None or seen is None:
        raise click.UsageError(
            "Give ID, DECISION and --seen, or give --file. `reviews show ID` prints the revision "
            "to pass as --seen."
        )
    given |= given_result(given.pop("result", None), given.pop("result_file", None))
    option = USUAL[decision.replace("-", "_")]
    if stray := choices.stray_field(option, given):
        raise click.UsageError(f"--{stray.removesuffix('s')} does not go with {decision}.")
    if missing := choices.missing_field(option, given):
        raise click.UsageError(f"{decision} needs --{missing}.")
    if "data" in given:
        given["data"] = parse_json("data", given["data"])
    return DecisionRow(review=id, seen=seen, decision=decision, confirm=confirm, **given)


async def resolve_one(
    operator: "Operator", row: "DecisionRow", as_json: bool, signed: dict[str, Any]
) -> None:
    from temporal_once.cli.showing import headline

    async with operator:
        preview = await operator.decide(row, **signed)
        review = await operator.review(row.review)
        if as_json:
            print_json({**review.model_dump(mode="json"), "preview": preview})
            return
        if preview.decision == TAKE_BACK.decision:
            done = "would be taken back" if signed["dry_run"] else "is taken back"
            say(f"The decision on review {review.id} {done}.")
        elif review.id not in preview.closes:
            done = "would be decided" if signed["dry_run"] else "are decided"
            say(f"Those operations {done}. Review {review.id} is open while any other is left.")
        elif signed["dry_run"]:
            say(f"Review {review.id} would close.")
        else:
            now = (
                f" {headline(await operator.show(review.operation or ''))}"
                if review.name and not review.is_shared
                else ""
            )
            say(f"Review {review.id} is closed.{now}")
        say(f"{preview}{' Nothing was changed.' if signed['dry_run'] else ''}")


async def _resolve_file(
    operator: "Operator", file: BinaryIO, as_json: bool, signed: dict[str, Any]
) -> None:
    from temporal_once.operator import RowOutcome, read_decisions, wording
    from temporal_once.operator.deciding.decision_files import LARGEST_FILE

    rows = read_decisions(file.read(LARGEST_FILE + 1))
    statuses = Counter[str]()
    async with operator:
        with progress("Deciding", len(rows)) as advance:

            def report(outcome: RowOutcome) -> None:
                statuses[outcome.status] += 1
                advance(statuses.total())
                if as_json:
                    print_json(outcome)

            outcomes = await operator.resolve_many(rows, **signed, progress=report)
    if not as_json and (shown := [each for each in outcomes if each.status != "left open"]):
        print_table(
            [
                "line",
                "review",
                "decision",
                "outcome",
                "about",
                "given",
                "what is stored, or why not",
            ],
            (
                [
                    *(o.line, o.review, o.decision, o.status),
                    o.target,
                    _given(o),
                    o.why or o.preview,
                ]
                for o in shown
            ),
        )
    summary = wording.tally(statuses) + (" Nothing was changed." if signed["dry_run"] else "")
    if statuses["refused"]:
        raise Failure(f"{summary} Mend the refused rows, and run the file again.", Exit.REFUSED)
    say(summary, err=as_json)


def _given(outcome: "RowOutcome") -> str | None:
    """Show an accepted row's values as they were read, so that a person can spot a wrong one."""
    given = outcome.preview.given if outcome.preview else {}
    shown = (
        f"{name} {json.dumps(value, ensure_ascii=False, default=str)}"
        for name, value in given.items()
        if name != "operations"
    )
    return ", ".join(shown) or None
