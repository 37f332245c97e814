"""The types that msgspec reads from JSON just as Temporal's default converter does.

That converter resolves a dataclass's annotations again for each object that it decodes, which takes
longer than all the rest of a step. Any type that is not listed here is still left to it.
"""

import dataclasses
import typing
from collections.abc import Callable
from datetime import datetime
from enum import IntEnum, StrEnum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, Union
from uuid import UUID

import msgspec

_SIMPLE = (str, int, float, bool, NoneType, datetime, UUID, list, dict, Any)


@lru_cache(maxsize=1024)
def plain_decoder(hint: Any) -> Callable[[bytes], Any] | None:
    """Return a strict decoder for this type, or None if only the converter may decode it."""
    try:
        return msgspec.json.Decoder(hint).decode if _is_plain(hint, set()) else None
    except (TypeError, NameError):  # msgspec refuses the type, or an annotation cannot be resolved.
        return None


def _is_plain(hint: Any, seen: set[type]) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is list:
        return all(_is_plain(part, seen) for part in parts)
    if origin is dict:
        return not parts or (parts[0] is str and _is_plain(parts[1], seen))
    if origin in (Union, UnionType):
        # The converter takes the first member that fits, so it reads 1.5 as 1 for `int | float`.
        others = [part for part in parts if part is not NoneType]
        return len(others) == 1 and _is_plain(others[0], seen)
    if origin is Literal or hint in _SIMPLE or hint in seen:
        return True
    if isinstance(hint, typing.NewType):
        return _is_plain(hint.__supertype__, seen)
    if not isinstance(hint, type):
        return False
    if not dataclasses.is_dataclass(hint):
        return issubclass(hint, StrEnum | IntEnum)
    seen.add(hint)
    hints = typing.get_type_hints(hint)
    return _only_holds_its_fields(hint) and all(
        field.init and field.compare and _is_plain(hints[field.name], seen)
        for field in dataclasses.fields(hint)
    )


def _only_holds_its_fields(kind: Any) -> bool:
    """Whether `dataclasses` wrote the methods that make and compare this class's objects.

    msgspec sets the fields without calling `__init__`, and its copy is judged by `__eq__`.
    """
    methods = [kind.__init__, kind.__eq__]
    if kind.__setattr__ is not object.__setattr__:  # A frozen dataclass has a generated one.
        methods.append(kind.__setattr__)
    sources = (getattr(method, "__code__", None) for method in methods)
    return all(code and code.co_filename == "<string>" for code in sources)
