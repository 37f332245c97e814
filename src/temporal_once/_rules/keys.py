"""An operation's identity. Users' databases hold these ids, so the derivation must never change."""

from collections.abc import Sequence, Sized
from hashlib import sha256
from typing import Any

from temporal_once._rules.meaning import canonical
from temporal_once.errors import InvalidRequest

# Far above any set of ids. A key is stored in the clear, so content does not belong in it.
MAX_KEY_BYTES = 2_000


def operation_id(name: str, fields: Sequence[str], values: Sequence[Any]) -> str:
    """The id of the operation called `name` whose key `fields` hold `values`."""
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
    return _uuid(encoded)


def generation_id(operation: str, generation: int) -> str:
    """What the provider sees. A reopened operation must not meet its old refusal there."""
    return operation if generation == 1 else _uuid(f"g{generation}:{operation}".encode())


def _uuid(data: bytes) -> str:
    """A version 8 UUID, spelled out because `uuid.UUID` costs more than the hash."""
    digest = sha256(data).hexdigest()
    return f"{digest[:8]}-{digest[8:12]}-8{digest[13:16]}-a{digest[17:20]}-{digest[20:32]}"
