"""Text that no database takes: a NUL, or half of a surrogate pair."""


def is_storable(text: str) -> bool:
    return storable(text) == text


def storable(text: str) -> str:
    """The text, with those characters written as escapes."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
