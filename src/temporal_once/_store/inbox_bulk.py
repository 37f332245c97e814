"""Statements that take a whole batch as one parameter, so their cost is the database's alone."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import Column, ColumnElement, Connection, LargeBinary, Table, func, select, text
from sqlalchemy import cast as sql_cast
from sqlalchemy.dialects import postgresql
from sqlalchemy.sql import any_, literal


def among(
    connection: Connection, column: Column[Any], values: Collection[str]
) -> ColumnElement[bool]:
    listed = literal(msgspec.json.encode(list(values)).decode())
    if connection.dialect.name == "sqlite":
        return column.in_(select(func.json_each(listed).table_valued("value").c.value))
    # An array, not a join: without statistics, the planner would scan a young table to hash it.
    elements = select(func.json_array_elements_text(sql_cast(listed, postgresql.JSON)))
    return column == any_(func.array(elements.scalar_subquery()))


def insert_rows(
    connection: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Sequence[tuple[Any, ...]],
    on_conflict: str = "",
) -> None:
    if not rows:
        return
    names = ", ".join(columns)
    into = f"INSERT INTO {table.name} ({names})"
    if connection.dialect.name == "sqlite":
        values = ", ".join("?" * len(columns))
        connection.exec_driver_sql(f"{into} VALUES ({values}) {on_conflict}", list(rows))
        return
    kinds = [table.c[name].type for name in columns]
    # JSON carries bytes in base 64.
    fields = ", ".join(
        f"decode(r->>{n}, 'base64')"
        if isinstance(kind, LargeBinary)
        else f"(r->>{n})::{kind.compile(connection.dialect)}"
        for n, kind in enumerate(kinds)
    )
    statement = f"{into} SELECT {fields} FROM jsonb_array_elements(CAST(:rows AS jsonb)) r"
    batch = {"rows": msgspec.json.encode(rows).decode()}
    connection.execute(text(f"{statement} {on_conflict}"), batch)


def reserve_numbers(connection: Connection, column: Column[Any], count: int) -> Sequence[int]:
    """Values of a serial column, ascending, for rows that this transaction will insert."""
    if connection.dialect.name == "sqlite":
        last = connection.scalar(select(func.max(column))) or 0
        return range(last + 1, last + count + 1)
    sequence = select(func.pg_get_serial_sequence(column.table.name, column.name)).scalar_subquery()
    numbers = select(func.nextval(sql_cast(sequence, postgresql.REGCLASS)))
    return sorted(connection.scalars(numbers.select_from(func.generate_series(1, count))))
