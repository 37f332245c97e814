"""A statement's cells as exact values. What could be read in two ways raises `ValueError`."""

import re
from datetime import datetime, tzinfo
from decimal import Decimal

_SIMPLE = re.compile(r"-?\d+(?:\.\d{1,2})?", re.ASCII)
_UNIT = r"(?:[A-Z]{3}|[A-Z]{0,2}[$€£¥₹])?"
_DRESSED = re.compile(rf"([-+(]?) ?{_UNIT} ?(-?)([\d.,][\d.,' ]*?) ?{_UNIT} ?([-)]?)", re.ASCII)
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u2009\u2019\u2212", "   '-")
_NUMBERS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})(?:[{mark}](\d+))?"
    )
    for mark, group in (".,", ",.")
}
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d+", re.IGNORECASE)


def amount(cell: object, decimal_mark: str | None) -> Decimal | None:
    if type(cell) in (Decimal, int):  # a JSON number
        return Decimal(str(cell))
    if not (text := str(cell)):
        return None
    if decimal_mark != "," and _SIMPLE.fullmatch(text):
        return Decimal(text)
    readings = set()
    dressed = _DRESSED.fullmatch(text.translate(_TYPOGRAPHY))
    if dressed and (dressed[1] == "(") == (dressed[4] == ")"):
        sign = "-" if dressed[1] in ("-", "(") or dressed[2] or dressed[4] else ""
        for mark, pattern in _NUMBERS.items():
            if decimal_mark in (None, mark) and (number := pattern.fullmatch(dressed[3])):
                whole = re.sub(r"\D", "", number[1]) or "0"
                readings.add(Decimal(f"{sign}{whole}.{number[2] or ''}"))
    if len(readings) > 1:
        raise ValueError(
            f"the amount {text!r} could be {' or '.join(map(str, sorted(readings)))}. "
            "Give --decimal-mark."
        )
    if not readings:
        example = f"1234{decimal_mark or '.'}50"
        raise ValueError(f"{text[:40]!r} is not an amount. Write it like {example}.")
    return readings.pop()


def id(text: str) -> str:
    if _ROUNDED.fullmatch(text):
        raise ValueError(
            f"a spreadsheet has rounded the id {text!r}, so two effects could look like one. "
            "Audit the file as the provider sent it."
        )
    return text


def time(text: str, zone: tzinfo | None) -> datetime:
    try:
        moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
    except ValueError:
        raise ValueError(
            f"{text[:40]!r} is not a time like 2027-01-31 09:30:00Z. Write it so, or leave "
            "--time out."
        ) from None
    if not (moment.tzinfo or zone):
        raise ValueError(f"the time {text!r} has no zone. Give --zone.")
    return moment.replace(tzinfo=moment.tzinfo or zone)
