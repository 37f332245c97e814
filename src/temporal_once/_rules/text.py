"""Text from outside, made fit for the store."""

from uuid import UUID


def is_storable(text: str) -> bool:
    return storable(text) == text


def storable(text: str) -> str:
    """The text, with escapes for what no database takes: a NUL, or half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def as_operation_id(given: object) -> str | None:
    """None for other text: people search by it, and providers report on others' references."""
    try:
        return str(UUID(str(given).strip()))
    except ValueError:
        return None
