"""Options of the commands that find and decide."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

limit_option = click.option(
    "--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, help="At most so many."
)


def signed(command: Command) -> Command:
    """A decision names who made it and why, and what they had seen."""
    command = click.option(
        "--seen",
        type=int,
        required=True,
        metavar="REVISION",
        help="The revision that `show` printed. If there is a later one, this is refused.",
    )(command)
    return attributed(command)


def attributed(command: Command) -> Command:
    command = click.option("--reason", required=True, help="Why. It is stored as plain text.")(
        command
    )
    return click.option(
        "--by", envvar="TEMPORAL_ONCE_OPERATOR", show_envvar=True, required=True, help="Your name."
    )(command)


def key_fields(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    fields = {name.strip(): value for name, _, value in (pair.partition("=") for pair in given)}
    if len(fields) < len(given) or not all((*fields, *fields.values())):
        raise click.BadParameter("Write FIELD=VALUE, once for each field.")
    return fields


def duration(_: click.Context, __: click.Parameter, typed: str | None) -> timedelta | None:
    from temporal_once.operator.wording import parse_duration

    try:
        return None if typed is None else parse_duration(typed)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
