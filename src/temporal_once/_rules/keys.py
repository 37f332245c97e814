"""Derives an operation's id from its key, and decides whether two values mean the same.

Users' databases hold these ids, so their derivation must never change.
"""

import dataclasses
import typing
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from hashlib import sha256
from typing import Any
from uuid import UUID

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr

from temporal_once.errors import InvalidRequest

# This is far more than any set of ids needs. The limit keeps content out of keys, which are stored
# without the user's codec.
MAX_KEY_BYTES = 2_000
WORKFLOW_ID = "workflow:id"
"""A field of `key=` that stands for the id of the calling workflow."""
KeyPart = tuple[str, str | None]  # These are a path into a key field, and the `key_type` there.


def operation_id(name: str, fields: Sequence[str], values: Sequence[Any], scope: str = "") -> str:
    """Return the id of the operation called `name` whose key `fields` hold `values`.

    `scope` names the deployment, so that two which share a provider's account never give it the
    same id. The id's last six digits come from the scope, so an audit can recognise its own.
    """
    text = _canonical_name(name)
    for position, value in enumerate(values):
        if not value and (value is None or isinstance(value, Sized)):
            raise InvalidRequest(
                f"Key field {fields[position]!r} of {name!r} is missing or empty, so the operation "
                "has no identity. Give it a value that stays the same across retries."
            )
        text += canonical(value)
    encoded = text.encode("utf-8", "surrogatepass")
    if len(encoded) > MAX_KEY_BYTES or "\0" in text:
        raise InvalidRequest(
            f"The key of {name!r} is over {MAX_KEY_BYTES} bytes or holds a NUL character. "
            "Key the operation on ids, not on content."
        )
    if not scope:
        return _uuid(encoded)
    prefix, tag = _scoped(scope)
    return _uuid(prefix + encoded, tag)


def key_type(hint: Any) -> str | None:
    """Name the kind of value that a key field's annotation allows, or return None if it is unclear.

    Types get the same name if they give a value the same id, as `int` and `Decimal` do. The store
    keeps the names, so that a worker can refuse a change of type that would change the ids.
    """
    while hasattr(hint, "__supertype__"):  # a NewType
        hint = hint.__supertype__
    if not isinstance(hint, type) or hint in (Any, object):
        return None
    if issubclass(hint, Enum):
        return " or ".join(sorted({str(key_type(type(member.value))) for member in hint}))
    if issubclass(hint, int | float | Decimal) and hint is not bool:
        return "number"
    if issubclass(hint, str):
        return "text"
    # All of the user's own classes share one name, so that renaming one is not a change of type.
    is_standard = hint.__module__ in ("builtins", "datetime", "uuid")
    return hint.__name__ if is_standard else "object"


def key_parts(hint: Any, path: str, within: tuple[Any, ...] = ()) -> Iterator[KeyPart]:
    """Yield the path and the type of each field of the models in a key field's annotation.

    A model's id is made from the names and values of all its fields. The store keeps these, so that
    a worker can refuse a model that has gained, lost or renamed one.
    """
    fields: Mapping[str, Any] = {}
    if not isinstance(hint, type) or typing.get_origin(hint):
        for member in typing.get_args(hint):
            yield from key_parts(member, path, within)
    elif issubclass(hint, BaseModel):
        fields = {name: field.annotation for name, field in hint.model_fields.items()}
    elif dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        with suppress(NameError):  # The annotations of a local class may not resolve.
            fields = typing.get_type_hints(hint)
        if dataclasses.is_dataclass(hint):
            fields = {field.name: fields.get(field.name) for field in dataclasses.fields(hint)}
    for name, inner in fields.items() if hint not in within else ():
        yield f"{path}.{name}", key_type(inner)
        yield from key_parts(inner, f"{path}.{name}", (*within, hint))


def generation_id(operation: str, generation: int) -> str:
    """Return the reference that the provider sees for this generation of an operation.

    Reopening an operation starts a new generation. It needs a new reference, or a provider that
    dedupes would answer with the old refusal.
    """
    if generation == 1:
        return operation
    return _uuid(f"g{generation}:{operation}".encode(), tag_of(operation))


def is_in_scope(id: str, scope: str) -> bool:
    """Whether a deployment with this scope can have made the id.

    Two deployments that both have no scope cannot tell their ids apart.
    """
    return id[14] == "8" and id[19] in "ab" and tag_of(id) == scope_tag(scope)


def scope_tag(scope: str) -> str:
    """Return the six hexadecimal digits that end a scope's ids, or "" for no scope."""
    return scope and _scoped(scope)[1]


@cache
def _scoped(scope: str) -> tuple[bytes, str]:
    """Return the bytes that a scope adds to an id's hash, and the tag that ends its ids."""
    prefix = canonical(scope).encode()
    return prefix, sha256(prefix).hexdigest()[:6]


def tag_of(id: str) -> str:
    """Return the scope's tag at the end of an id, or "" if the id was made without a scope."""
    return id[-6:] if id[19] == "b" else ""


def _uuid(data: bytes, tag: str = "") -> str:
    """Hash `data` into a version 8 UUID. The variant digit is "b" if it ends in a scope's `tag`.

    The text is put together here because building a `uuid.UUID` takes longer than the hash does.
    """
    digest = sha256(data).hexdigest()
    end = f"{'b' if tag else 'a'}{digest[17:20]}-{digest[20:26]}{tag or digest[26:32]}"
    return f"{digest[:8]}-{digest[8:12]}-8{digest[13:16]}-{end}"


Path = tuple[str, ...]


def canonical(value: Any) -> str:
    """Return text that is equal for two values exactly when they mean the same.

    Operation ids are derived from this text, so it must never change for a given value. Each part
    carries a tag and a length, which keeps ("ab", "c") apart from ("a", "bc").
    """
    if type(value) is str:
        text = value if value.isascii() else unicodedata.normalize("NFC", value)
        return f"s{len(text)}:{text}"
    tag, text = _tagged(value)
    return f"{tag}{len(text)}:{text}"


_canonical_name = cache(canonical)


def _tagged(value: Any) -> tuple[str, str]:
    match value:
        case bool() | None:
            return "c", str(value)
        case Enum():
            return _tagged(value.value)
        case int() | float() | Decimal():
            return "n", _number(value)
        case str() | UUID():
            return "s", unicodedata.normalize("NFC", str(value))
        case bytes() | bytearray():
            return "b", value.hex()
        case datetime() if value.utcoffset() is not None:
            return "t", value.astimezone(UTC).isoformat()
        case date() | time():
            return "t", value.isoformat()
        case timedelta():
            return "d", str(value // timedelta(microseconds=1))
        case RootModel():
            return _tagged(value.root)
        case list() | tuple():
            return "l", "".join(map(canonical, value))
        case Set():
            return "e", "".join(sorted(map(canonical, value)))
        case Secret() | SecretStr() | SecretBytes():
            return _tagged(value.get_secret_value())
    fields = fields_in(value)
    if fields is None:
        # URLs, IP addresses, paths and the like are serialised as text, so they count as that text.
        return "s", str(value)
    return "m", "".join(sorted(canonical(k) + canonical(v) for k, v in fields.items()))


def _number(value: int | float | Decimal) -> str:
    """Write a number by its value alone, so that 10, 10.0 and Decimal("10.00") are the same."""
    if type(value) is int:
        text, exponent = str(value), 0
    else:
        # Decimal.normalize() would not do here: it rounds to the precision of the current context.
        sign, digits, scale = Decimal(str(value)).as_tuple()
        if isinstance(scale, str):  # The value is an infinity or a NaN.
            return "-" * sign + scale
        text, exponent = "-" * sign + "".join(map(str, digits)), scale
    significant = text.rstrip("0")
    if significant in ("", "-"):
        return "0"
    return f"{significant}e{exponent + len(text) - len(significant)}"


def fields_in(value: Any) -> Mapping[Any, Any] | None:
    """Return a structured value's fields by name, or None for a value that is compared whole."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Message):
        return MessageToDict(value, preserving_proto_field_name=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    travels_as_text = any("__str__" in vars(base) for base in type(value).__mro__[:-1])
    return None if travels_as_text else getattr(value, "__dict__", None)


_ABSENT = object()


def differences(old: Any, new: Any, ignore: Collection[Path], path: Path = ()) -> Iterator[Path]:
    """Yield the path of each field whose meaning differs between two values.

    Fields whose paths are in `ignore` are skipped. `path` is where the two values themselves are.
    """
    if path in ignore:
        return
    if old is _ABSENT or new is _ABSENT:
        yield path
        return
    old_fields, new_fields = fields_in(old), fields_in(new)
    if old_fields is not None and new_fields is not None:
        # In a mapping nested inside an argument or result, the keys may be customers' data. Errors
        # and reviews quote these paths, so the path that is reported stops at the mapping.
        keys_are_data = len(path) > 1 and isinstance(new, Mapping)
        before, after = _by_name(old_fields), _by_name(new_fields)
        for name in before | after:
            pair = before.get(name, _ABSENT), after.get(name, _ABSENT)
            for found in differences(*pair, ignore, (*path, name)):
                yield path if keys_are_data else found
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, ignore, path)
    elif canonical(old) != canonical(new):
        yield path


def _by_name(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        unicodedata.normalize("NFC", name) if isinstance(name, str) else canonical(name): value
        for name, value in fields.items()
    }
