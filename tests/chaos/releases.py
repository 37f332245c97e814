"""The releases that a run deploys. Each is a copy of the order app, with a few lines edited."""

import shutil
from pathlib import Path

from storefront.stack import APP

PLAIN_CALLS = (
    "workflows/order.py",
    "from temporal_once.workflow import Saga, execute, failed_with, watch",
    "from temporal_once.workflow import failed_with, watch\n"
    "    from workflows.plain import Saga, execute",
)
# A run sweeps every few seconds, and would look at each order that was reset sixty times.
SHORT_OVERLAP = "workflows/abandoned.py", "timedelta(minutes=10)", "timedelta(minutes=1)"
FEWER_COLLECTIONS = (
    "worker.py",
    "    logging.basicConfig(",
    "    import gc; gc.freeze(); gc.set_threshold(50_000, 20, 100)\n    logging.basicConfig(",
)
PASS_DESCRIPTOR = (
    "workflows/order.py",
    "Capture(**parcel.key,",
    'Capture(**parcel.key, descriptor="SHOP",',
)


def add_to_capture(field):
    heading = "class Capture(ParcelId):"
    return "activities/payments.py", heading, f"{heading}\n    {field}"


def without_activities(listed):
    return "worker.py", f"        {listed},\n", ""


# "broken" cannot read the captures that "first" stored, nor "first" those of "broken".
EDITS = {
    "first": [],
    "partial": [
        without_activities(
            "*(shipping.buy_label, shipping.cancel_label, shipping.dispatch_parcel)"
        ),
        without_activities("Tickets(sandbox, engine).issue_batch"),
        without_activities("*(mail.send_confirmation, mail.send_copies)"),
    ],
    "broken": [PASS_DESCRIPTOR, add_to_capture("descriptor: str")],
    "mended": [PASS_DESCRIPTOR, add_to_capture('descriptor: str = "SHOP"')],
}


def build(release, folder):
    """Returns the arguments that start its worker."""
    folder /= f"{release}-release"
    for package in ("activities", "workflows"):
        shutil.copytree(APP / package, folder / package)
    shutil.copy(Path(__file__).with_name("plain.py"), folder / "workflows")
    shutil.copy(APP / "worker.py", folder)
    for file, old, new in (PLAIN_CALLS, SHORT_OVERLAP, FEWER_COLLECTIONS, *EDITS[release]):
        source = (folder / file).read_text()
        assert source.count(old) == 1, f"{file} must hold {old!r} once"
        (folder / file).write_text(source.replace(old, new))
    return [folder / "worker.py"]
