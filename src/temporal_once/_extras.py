"""Names the extra that a missing package belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requiring(extra: str, kind: type[Exception] = ModuleNotFoundError) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name is None:  # an inner `requiring` has said it already
            raise kind(error.msg) from None
        # The project is on no index, where its bare name could be a stranger's package.
        raise kind(
            f"This needs {error.name}, from temporal-once's {extra!r} extra. In a clone of "
            f'temporal-once, run: pip install ".[{extra}]"'
        ) from None
