"""`temporal-once operations`."""

from typing import TYPE_CHECKING, Any

import click

from temporal_once._rules.states import State
from temporal_once.cli.common import (
    Exit,
    Failure,
    codec_option,
    db_option,
    json_option,
    load,
    print_items,
    print_json,
    progress,
    run_async,
    say,
)
from temporal_once.cli.options import attributed, duration, key_fields, limit_option, signed

if TYPE_CHECKING:
    from temporalio.converter import DataConverter

    from temporal_once.operator import OperationView


@click.group()
def operations() -> None:
    """Find operations and read what happened to them."""


def _standing(operation: "OperationView") -> str:
    marks = {" (review)": operation.under_review, " (unattended)": operation.unattended}
    return operation.state + "".join(mark for mark, applies in marks.items() if applies)


@operations.command("list")
@click.argument("search", required=False)
@click.option("--state", type=click.Choice([state.value for state in State], case_sensitive=False))
@click.option("--name", help="The operation's name, such as charge.")
@click.option("--tenant", help="The value of a key field called tenant or tenant_id.")
@click.option(
    "--key", multiple=True, callback=key_fields, metavar="FIELD=VALUE", help="Can be repeated."
)
@click.option("--workflow", metavar="ID", help="The workflow that first called it.")
@click.option("--older-than", callback=duration, metavar="AGE", help="Such as 90s, 1h30m or 7d.")
@click.option("--newer-than", callback=duration, metavar="AGE")
@click.option("--before", type=int, metavar="SERIAL", help="Go on from an earlier listing.")
@limit_option
@db_option
@json_option
@run_async
async def list_(db: str, as_json: bool, limit: int, before: int | None, **filters: Any) -> None:
    """List operations, newest first.

    SEARCH is the whole value of any key field, a workflow id or an operation's id.
    """
    from temporal_once.operator import Filter, Operator, wording

    if blank := [name for name, value in filters.items() if value == ""]:
        raise click.UsageError(f"The {blank[0]} is empty. Give a value, or leave it out.")
    found: list[OperationView] = []
    total = 0
    async with Operator(db) as operator:
        name, declared = filters["name"], await operator.definitions()
        with progress("Searching", limit) as advance:
            async for page in operator.pages(Filter(**filters), before=before, limit=limit):
                before, total = page.before, total + len(page.operations)
                advance(total)
                if as_json:
                    print_items(page.operations, {}, as_json=True)
                else:
                    found += page.operations
    if not total and name and name.strip() not in declared:
        known = ", ".join(sorted(declared)) or "none"
        raise Failure(f"No operation is called {name!r}. Declared: {known}.", Exit.NOT_FOUND)
    columns = {
        "id": lambda operation: operation.id,
        "name": lambda operation: operation.name,
        "state": _standing,
        "age": lambda operation: wording.age(operation.created_at),
        "key": lambda operation: operation.key,
    }
    print_items(found, columns, as_json=as_json, empty=wording.NO_RECORD)
    if before is not None:
        say(f"There may be more. Add --before {before}, or raise --limit.", err=True)


@operations.command()
@click.argument("search")
@click.option("--name", help="Only operations of this name, such as charge.")
@db_option
@codec_option
@json_option
@run_async
async def show(
    search: str, name: str | None, db: str, data_converter: "DataConverter", as_json: bool
) -> None:
    """Show an operation with its request, result and timeline.

    SEARCH is its id, the reference that the provider has, or as for `list`. So
    `show 1042 --name charge` says whether order 1042 was charged.
    """
    from temporal_once.cli.showing import print_operation
    from temporal_once.operator import Operator, wording

    most = 20
    if not search:
        raise click.UsageError("SEARCH is empty. Give an id or the value of a key field.")
    async with Operator(db, data_converter=data_converter) as operator:
        found = await operator.operations(search=search, name=name, limit=most + 1)
        if not found:
            raise Failure(wording.NO_RECORD, Exit.NOT_FOUND)
        if len(found) > most:
            raise Failure(f"More than {most} operations match. Add --name, or use `list`.")
        for operation in reversed(found):
            detail = await operator.show(operation.id, payloads=True)
            if as_json:
                print_json(detail)
                continue
            if operation is not found[-1]:
                click.echo(f"\n{'-' * 72}\n")
            print_operation(detail)


@operations.command()
@click.argument("id")
@db_option
@json_option
@run_async
async def recheck(id: str, db: str, as_json: bool) -> None:
    """Have a worker ask the provider again. This does not wait for the answer."""
    from temporal_once.operator import Operator, wording

    async with Operator(db) as operator:
        if not await operator.recheck(id):
            raise Failure(wording.NOTHING_TO_ASK, Exit.REFUSED)
    if as_json:
        print_json({"operation": id, "rechecking": True})
    else:
        say(wording.RECHECKED)


@operations.command()
@click.argument("id")
@signed
@db_option
@json_option
@run_async
async def reopen(id: str, by: str, reason: str, seen: int, db: str, as_json: bool) -> None:
    """Let a declined or voided operation be sent again, under a new reference."""
    from temporal_once.operator import Operator

    async with Operator(db) as operator:
        operation = await operator.reopen(id, seen=seen, by=by, reason=reason)
    if as_json:
        print_json(operation)
    else:
        say(f"Reopened. The next call will send it with the reference {operation.reference}.")


@operations.command("import")
@click.argument("activity", metavar="MODULE:ACTIVITY")
@click.option(
    "--request",
    "arguments",
    multiple=True,
    required=True,
    metavar="JSON",
    help="Once for each argument.",
)
@click.option("--result", required=True, metavar="JSON", help="What it would have returned.")
@click.option(
    "--namespace", envvar="TEMPORAL_NAMESPACE", help="By default, the latest operation's."
)
@attributed
@db_option
@codec_option
@json_option
@run_async
async def import_(
    activity: str,
    arguments: tuple[str, ...],
    result: str,
    db: str,
    data_converter: "DataConverter",
    as_json: bool,
    **more: Any,
) -> None:
    """Record an effect from before the guard, or from a lost record, so that its undo works.

    The activity is not run. Write a method as MODULE:Class.method.
    """
    from temporal_once.operator import Operator
    from temporal_once.operator.contents import parse_json

    args = [parse_json("request", typed) for typed in arguments]
    async with Operator(db, data_converter=data_converter) as operator:
        operation = await operator.import_operation(
            load(activity), *args, result=parse_json("result", result), **more
        )
    print_json(operation) if as_json else say(f"Imported as {operation.name} {operation.id}.")
