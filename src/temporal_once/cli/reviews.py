"""`temporal-once reviews`."""

from typing import TYPE_CHECKING, Any, BinaryIO

import click

from temporal_once._rules.reviews import ReviewKind
from temporal_once.cli.common import (
    Exit,
    Failure,
    cell,
    codec_option,
    db_option,
    json_option,
    print_items,
    print_json,
    run_async,
    say,
)
from temporal_once.cli.options import limit_option, signed

if TYPE_CHECKING:
    from temporalio.converter import DataConverter

    from temporal_once.operator import Review

# Each decision, and the options that go with it. For a subject, the first is required.
_OF_OPERATIONS = {"applied": ("result", "any_shape"), "not-applied": (), "acknowledged": ()}
_OF_SUBJECTS = {"keep": (), "claim": ("claim",), "replace": ("state", "version", "data")}
_DECISIONS: dict[str, tuple[str, ...]] = {**_OF_OPERATIONS, **_OF_SUBJECTS}
_LARGEST_RESULT_FILE = 16 * 1024 * 1024


@click.group()
def reviews() -> None:
    """Work through what needs a person's decision."""


def _about(review: "Review") -> str:
    if review.lacks_record:
        return f"reference {review.operation}"
    if review.operation:
        return f"{review.name} {cell(review.key)}"
    return "the store" if review.is_of_the_store else f"{review.source} {review.subject}"


@reviews.command("list")
@click.option("--all", "include_closed", is_flag=True, help="Closed ones too.")
@click.option("--kind", help="Such as no_proof or conflict.")
@click.option("--after", type=int, default=0, metavar="ID", help="Go on from an earlier listing.")
@limit_option
@db_option
@json_option
@run_async
async def list_(
    include_closed: bool, kind: str | None, after: int, limit: int, db: str, as_json: bool
) -> None:
    """List the open reviews of operations and subjects, oldest first."""
    from temporal_once.operator import Operator, wording

    kinds = list(ReviewKind)
    if kind is not None and kind not in kinds:
        raise click.BadParameter(f"Choose from {', '.join(kinds)}.", param_hint="--kind")
    async with Operator(db) as operator:
        found = await operator.reviews(
            include_closed=include_closed, kind=kind, after=after, limit=limit + 1
        )
    columns = {
        "id": lambda review: review.id,
        "age": lambda review: wording.age(review.opened_at),
        "kind": lambda review: review.kind,
        **({"resolution": lambda review: review.resolution} if include_closed else {}),
        "about": _about,
        "summary": lambda review: review.summary,
    }
    print_items(found[:limit], columns, as_json=as_json, empty="No reviews.")
    if len(found) > limit:
        say(f"There are more. Add --after {found[limit - 1].id}, or raise --limit.", err=True)


@reviews.command()
@click.argument("id", type=int)
@db_option
@codec_option
@json_option
@run_async
async def show(id: int, db: str, data_converter: "DataConverter", as_json: bool) -> None:
    """Show a review, its evidence and the decisions that are open to you."""
    from temporal_once.cli.showing import print_review
    from temporal_once.operator import Operator

    async with Operator(db, data_converter=data_converter) as operator:
        (print_json if as_json else print_review)(await operator.show_review(id))


@reviews.command()
@click.argument("id", type=int)
@db_option
@json_option
@run_async
async def recheck(id: int, db: str, as_json: bool) -> None:
    """Have a worker ask the provider about a review's operation or subject again."""
    from temporal_once.operator import Operator, wording

    async with Operator(db) as operator:
        review = await operator.review(id)
        if review.source and review.subject:
            await operator.recheck_subject(review.source, review.subject)
        elif not review.operation or not await operator.recheck(review.operation):
            raise Failure(wording.NOTHING_TO_ASK, Exit.REFUSED)
    if as_json:
        print_json({"review": id, "rechecking": True})
    else:
        say(wording.RECHECKED if review.operation else wording.REQUERIED)


@reviews.command()
@click.argument("id", type=int)
@click.argument("decision", type=click.Choice(list(_DECISIONS)), metavar="DECISION")
@click.option("--result", metavar="JSON", help="What the activity would have returned.")
@click.option("--result-file", type=click.File("rb"), help="The same, from a file or from -.")
@click.option(
    "--any-shape", is_flag=True, default=None, help="Even if recent results have other fields."
)
@click.option("--claim", type=int, metavar="NUMBER", help="The delivery that tells the truth.")
@click.option("--state", help="The subject's true state.")
@click.option("--version", type=int, help="Its version, if later than the stored one.")
@click.option("--data", metavar="JSON", help="Its data.")
@signed
@db_option
@codec_option
@json_option
@run_async
async def resolve(
    id: int,
    decision: str,
    result_file: BinaryIO | None,
    by: str,
    reason: str,
    seen: int,
    db: str,
    data_converter: "DataConverter",
    as_json: bool,
    **given: Any,
) -> None:
    """Close a review with a decision.

    \b
    Of an operation, or with the last alone, of the whole store:
      applied        The effect happened. Needs --result, unless it is an undo that happened.
      not-applied    Nothing happened, so it may be sent again.
      acknowledged   Dealt with elsewhere. Nothing else changes.
    Of a subject:
      keep           The stored state stands.
      claim          The delivery given by --claim is the truth.
      replace        Store --state, with --version and --data.
    """
    from temporal_once.cli.showing import headline
    from temporal_once.inbox import Snapshot
    from temporal_once.operator import Operator
    from temporal_once.operator.contents import parse_json

    if result_file:
        if given["result"] is not None:
            raise click.UsageError("Give --result or --result-file, not both.")
        given["result"] = saved = result_file.read(_LARGEST_RESULT_FILE + 1)
        if len(saved) > _LARGEST_RESULT_FILE:
            raise Failure("The result file is over 16 MiB. Give a smaller result.", Exit.REFUSED)
    given = {name: value for name, value in given.items() if value is not None}
    takes = _DECISIONS[decision]
    if stray := sorted(given.keys() - takes):
        raise click.UsageError(f"--{stray[0].replace('_', '-')} does not go with {decision}.")
    if decision in _OF_SUBJECTS and takes and takes[0] not in given:
        raise click.UsageError(f"{decision} needs --{takes[0]}.")
    for name in given.keys() & {"result", "data"}:
        given[name] = parse_json(name, given[name])
    async with Operator(db, data_converter=data_converter) as operator:
        if decision in _OF_OPERATIONS:
            resolution: Any = decision.replace("-", "_")
            operation = await operator.resolve(
                id, resolution, seen=seen, by=by, reason=reason, **given
            )
            outcome = f" {headline(await operator.show(operation.id))}" if operation else ""
        else:
            choice = {"state": Snapshot(**given)} if decision == "replace" else given
            await operator.resolve_subject(id, seen=seen, by=by, reason=reason, **choice)
            outcome = ""
        if as_json:
            print_json(await operator.review(id))
        else:
            say(f"Review {id} is closed.{outcome}")
