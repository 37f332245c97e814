"""Constants from the code, written into the SQL so that they are no parameters of it."""

from typing import Any

from sqlalchemy import ColumnElement, literal_column, null


def spelled(value: int | str | None) -> ColumnElement[Any]:
    """Never for a user's text: nothing is escaped."""
    if value is None:
        return null()
    return literal_column(f"'{value}'" if isinstance(value, str) else str(value))
