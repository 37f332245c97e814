"""What an operation can be found by: its name, its key's values and its first workflow."""

from sqlalchemy import (
    JSON,
    ColumnElement,
    FromClause,
    Insert,
    Select,
    Text,
    case,
    cast,
    func,
    insert,
    literal_column,
    select,
    true,
    type_coerce,
    union,
)

from temporal_once._store.literals import spelled
from temporal_once._store.serialization import Origin
from temporal_once._store.tables import operations, terms

# In characters. PostgreSQL's index entries end near 2,700 bytes.
LONGEST_TERM = 500
# The index has a part for each era of this many serials, so new terms go to a few pages that are
# in memory. In one large index, each would cost a random read and a whole page of log.
ERA = 2**17
SOURCE_COLUMNS = operations.c[
    "serial", "name", "key", "workflow_id", "context", "generation", "sends"
]
_WORKFLOW = Origin.__struct_fields__.index("workflow_id")


def era_of(serial: ColumnElement[int]) -> ColumnElement[int]:
    return serial.op("/")(spelled(ERA))


def eras_among(serials: range) -> range:
    return range(serials.start // ERA, (serials.stop - 1) // ERA + 1)


def first_workflow(dialect: str, rows: FromClause) -> ColumnElement[str]:
    # Only a later claim replaces the record's workflow, so most need no JSON read.
    never_replaced = (rows.c.generation == spelled(1)) & (rows.c.sends <= spelled(1))
    return case((never_replaced, rows.c.workflow_id), else_=_workflow_in_context(dialect, rows))


def _workflow_in_context(dialect: str, rows: FromClause) -> ColumnElement[str]:
    if dialect == "sqlite":
        return func.json_extract(rows.c.context, spelled(f"$[{_WORKFLOW}]"), type_=Text)
    # PostgreSQL refuses JSON with an escaped NUL anywhere in it, as in an activity's id.
    text: ColumnElement[str] = rows.c.context
    for escape, harmless in ((r"E'\\\\'", r"E'\\u005c'"), (r"E'\\u0000'", "'?'")):
        text = func.replace(text, literal_column(escape), literal_column(harmless))
    return type_coerce(cast(text, JSON).op("->>")(spelled(_WORKFLOW)), Text)


def key_values(dialect: str, rows: FromClause) -> FromClause:
    """A table to join to each row. Its column is `value`."""
    if dialect == "sqlite":
        return func.json_each(rows.c.key).table_valued("value")
    return func.json_each_text(cast(rows.c.key, JSON)).table_valued("value")


def terms_of(dialect: str, rows: FromClause) -> Select[int, str, int]:
    """As rows of the index. `rows` has the `SOURCE_COLUMNS` of records."""

    def listed(text: ColumnElement[str], source: FromClause) -> Select[str, int]:
        term = func.substr(text, spelled(1), spelled(LONGEST_TERM), type_=Text)
        bytewise = term if dialect == "sqlite" else term.collate("C")
        return select(bytewise.label("term"), rows.c.serial).select_from(source)

    values = key_values(dialect, rows)
    found = union(
        listed(rows.c.name, rows),
        listed(first_workflow(dialect, rows), rows),
        listed(values.c.value, rows.join(values, true())),
    ).subquery()
    indexed = select(era_of(found.c.serial), found.c.term, found.c.serial)
    return indexed.where(found.c.term != spelled("")).order_by(*found.c)


def insert_terms(dialect: str, rows: FromClause) -> Insert:
    return insert(terms).from_select(["era", "term", "operation"], terms_of(dialect, rows))
