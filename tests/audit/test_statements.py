from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from temporal_once import BookEntry
from temporal_once.operator import PRESETS, AuditRefused, Layout, read_statement

OURS = "f92557f3-aec8-8923-a5e2-f903cae13a24"
PLAIN = Layout(reference="ref", id="id", amount="amount")


@pytest.fixture
def read(tmp_path):
    def read(content, layout=PLAIN, name="statement.csv", **changes):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [e for e in read_statement(tmp_path / name, replace(layout, **changes)) if e.id]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "ref,id,amount\nr1,ch_1,1234.50\n",
        "\ufeffref,id,amount\r\nr1,ch_1,1234.50\r\n\r\n,,\r\n",
        "sep=;\nPaid in January;;\n\nAmount; ID ;Ref\n1.234,50 €;ch_1;r1\n1234,50;;Total\n",
        'ref\tid\tamount\rr1\tch_1\t"$1,234.50"\rref\tid\tamount\rEnd of report',
    ],
)
def test_a_statement_reads_the_same_after_a_spreadsheet(read, text):
    assert read(text) == [BookEntry("r1", "ch_1", Decimal("1234.50"))]


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        ("(10.00)", None, "-10"),
        ("\u221210,5", None, "-10.5"),
        ("10.00-", None, "-10"),
        ("0.125", None, "0.125"),
        ("1,23,456.70", None, "123456.7"),
        ("1\u00a0234,5", None, "1234.5"),
        ("1,234", ".", "1234"),
        ("1,234", ",", "1.234"),
        ("90071992547409931234567890123456.01", None, "90071992547409931234567890123456.01"),
    ],
)
def test_amounts_are_exact(read, cell, mark, value):
    [entry] = read(f"ref;id;amount\nr1;ch_1;{cell}\n", decimal_mark=mark)
    assert entry.amount == Decimal(value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ref;id;amount\nr1;ch_1;1,234\n", r"line 2.*1\.234 or 1234.*--decimal-mark"),
        ("ref,id,amount\nr1,ch_1,NaN\n", "line 2.*not an amount"),
        ("ref,id,amount\nr1,5.36489E+15,1\n", "line 2.*rounded the id"),
        (f"ref,id,amount\n{OURS},,1\n", "line 2.*blank"),
        (f"ref,id,amount\n{OURS},ch_1,1,50\n", "line 2.*4 cells"),
        (f"ref,id,amount\n{OURS},ch_1", "line 2.*2 cells"),
        ('ref,id,amount\nr1,"ch_1,1\nr2,ch_2,1\n', "unexpected end"),
        ("ref,id,id,amount\n", "2 columns named 'id'"),
        ("ref,id,gross\n", "no column 'amount'.*gross"),
        ("", "no header"),
        ("ref,id,amount\n".encode("utf-16"), "--encoding"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(AuditRefused, match=message):
        read(content)


def test_a_time_needs_a_zone(read):
    text = "ref,id,amount,at\nr1,ch_1,1,2027-01-31 09:30:00\n"
    with pytest.raises(AuditRefused, match="--zone"):
        read(text, time="at")
    assert read(text, time="at", zone=UTC)[0].at == datetime(2027, 1, 31, 9, 30, tzinfo=UTC)


def test_json_lines_keep_their_numbers_exact(read):
    text = '{"meta": {"ref": "r1"}, "id": 7, "amount": 1.100}\n\n{"id": "fee", "amount": 1}\n'
    assert read(text, name="s.jsonl", reference="meta.ref") == [
        BookEntry("r1", "7", Decimal("1.1"))
    ]
    with pytest.raises(AuditRefused, match="no line has a value for 'ref'"):
        read(text, name="s.jsonl")
    with pytest.raises(AuditRefused, match="line 1"):
        read("[1]", name="s.jsonl")


STRIPE = """reporting_category,source_id,gross,customer_facing_amount,customer_facing_currency,\
payment_metadata[temporal_once_operation],refund_metadata[temporal_once_operation]
charge,pay,43.10,40,eur,sale,
refund,back,-5.39,-5,eur,sale,return
fee,,-0.5,,,,
"""
SETTLEMENT = """Type,Psp Reference,Merchant Reference,Modification Reference,\
Modification Merchant Reference,Gross Currency,Gross Debit (GC),Gross Credit (GC)
Settled,pay,sale,capture,,EUR,,40.00
Refunded,pay,sale,back,return,EUR,5.00,
Chargeback,pay,sale,dispute,,EUR,35.00,
"""
ACCOUNTING = """Record Type,Psp Reference,Merchant Reference,Modification Psp Reference,\
Modification Merchant Reference,Payment Currency,Authorised (PC),Captured (PC)
Refused,no,sale,,,EUR,,
Authorised,pay,sale,,,EUR,40.00,
SentForSettle,pay,sale,capture,,EUR,-40.00,40.00
SentForRefund,pay,sale,back,return,EUR,,-5.00
"""


@pytest.mark.parametrize(
    ("preset", "text"),
    [("stripe", STRIPE), ("adyen-settlement", SETTLEMENT), ("adyen-accounting", ACCOUNTING)],
    ids=["stripe", "settlement", "accounting"],
)
def test_presets_tell_a_payment_from_its_refund_and_its_other_stages(read, preset, text):
    assert read(text, PRESETS[preset]) == [BookEntry("sale", "pay", Decimal(40), "EUR")]
    [refund] = read(text, PRESETS[f"{preset}-refunds"])
    assert (refund.reference, refund.id, abs(refund.amount)) == ("return", "back", 5)
