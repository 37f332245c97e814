"""An operation's identity. Users' databases hold these ids, so the derivation must never change."""

from collections.abc import Sequence, Sized
from decimal import Decimal
from enum import Enum
from functools import cache
from hashlib import sha256
from typing import Any

from temporal_once._rules.meaning import canonical
from temporal_once.errors import InvalidRequest

# Far above any set of ids. A key is stored in the clear, so content does not belong in it.
MAX_KEY_BYTES = 2_000


def operation_id(name: str, fields: Sequence[str], values: Sequence[Any], scope: str = "") -> str:
    """The id of the operation called `name` whose key `fields` hold `values`.

    A scope sets one deployment's ids apart from another's, and shows in their last digits.
    """
    text = canonical(name)
    for position, value in enumerate(values):
        if not value and (value is None or isinstance(value, Sized)):
            raise InvalidRequest(
                f"Key field {fields[position]!r} of {name!r} is missing or empty, so the operation "
                "has no identity. Give it a value that stays the same across retries."
            )
        text += canonical(value)
    encoded = text.encode(errors="surrogatepass")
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
    """A name that types share if they give a value the same id. None if the hint does not tell."""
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
    # A class of the user's may be renamed freely.
    is_standard = hint.__module__ in ("builtins", "datetime", "uuid")
    return hint.__name__ if is_standard else "object"


def generation_id(operation: str, generation: int) -> str:
    """What the provider sees. A reopened operation must not meet its old refusal there."""
    if generation == 1:
        return operation
    return _uuid(f"g{generation}:{operation}".encode(), _tag_of(operation))


def is_in_scope(id: str, scope: str) -> bool:
    """Whether this deployment can have made the id. Two without a scope look the same."""
    return id[14] == "8" and id[19] in "ab" and _tag_of(id) == (scope and _scoped(scope)[1])


@cache
def _scoped(scope: str) -> tuple[bytes, str]:
    prefix = canonical(scope).encode()
    return prefix, sha256(prefix).hexdigest()[:6]


def _tag_of(id: str) -> str:
    return id[-6:] if id[19] == "b" else ""


def _uuid(data: bytes, tag: str = "") -> str:
    """A version 8 UUID, spelled out because `uuid.UUID` costs more than the hash."""
    digest = sha256(data).hexdigest()
    end = f"{'b' if tag else 'a'}{digest[17:20]}-{digest[20:26]}{tag or digest[26:32]}"
    return f"{digest[:8]}-{digest[8:12]}-8{digest[13:16]}-{end}"
