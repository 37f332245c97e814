"""Parameters in PostgreSQL's binary format: one value, or a whole column of a batch as an array.

The server reads arrays much faster than JSON. psycopg's adapter for lists costs more for each item
than that saves.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from struct import Struct
from typing import Any

from sqlalchemy import BigInteger, Double, LargeBinary, Text
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

_header = Struct("!iiiii").pack  # dimensions, may hold nulls, type of item, length, first index
_size = Struct("!i").pack
_NULL = _size(-1)


class Kind:
    """A type of column. `repeats` says that its values come from the code, so there are few."""

    def __init__(
        self, sql: TypeEngine[Any], oid: int, encode: Callable[[Any], bytes], repeats: bool = False
    ) -> None:
        self.sql = sql
        self.encode = encode
        self._oid = oid
        self._remembered = lru_cache(maxsize=1024)(self._item) if repeats else None

    def array(self, values: Sequence[Any]) -> bytes:
        return _header(1, 1, self._oid, len(values), 1) + self._items(values)

    def _items(self, values: Sequence[Any]) -> bytes:
        if self._remembered or None in values:
            return b"".join(map(self._remembered or self._item, values))
        # What `_item` does, with no Python code run for each item.
        encoded = list(map(self.encode, values))
        parts = encoded * 2
        parts[::2], parts[1::2] = map(_size, map(len, encoded)), encoded
        return b"".join(parts)

    def _item(self, value: Any) -> bytes:
        if value is None:
            return _NULL
        encoded = self.encode(value)
        return _size(len(encoded)) + encoded


def _from_hex(text: str) -> bytes:
    return bytes.fromhex(text.replace("-", ""))


class _Uuids(Kind):
    def _items(self, values: Sequence[str]) -> bytes:
        return _from_hex(_size(16).hex().join(["", *values]))


UUID = _Uuids(postgresql.UUID(as_uuid=False), 2950, _from_hex)
_BYTES = Kind(LargeBinary(), 17, bytes)
_TEXT = Kind(Text(), 25, str.encode)
_NAME = Kind(Text(), 25, str.encode, repeats=True)
_NUMBER = Kind(BigInteger(), 20, Struct("!q").pack)
_DURATION = Kind(Double(), 701, Struct("!d").pack, repeats=True)
COLUMNS = {
    "id": UUID,
    **dict.fromkeys(("request", "result"), _BYTES),
    **dict.fromkeys(("key", "workflow_id", "context", "detail", "hashes"), _TEXT),
    **dict.fromkeys(("name", "namespace", "task_queue"), _NAME),
    **dict.fromkeys(("request_size", "result_size", "owner"), _NUMBER),
    **dict.fromkeys(("stops_in", "check_in", "purge_in"), _DURATION),
}
