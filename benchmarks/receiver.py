"""The webhook receiver that is measured. It uses only names that release 0.1.0 has too."""

import logging
import sys

import uvicorn

from benchmarks.shapes import SHAPES
from temporal_once.inbox import Inbox, WebhookReceiver

if __name__ == "__main__":
    url, shape, secret, port = sys.argv[1:]
    logging.disable(logging.WARNING)  # conflicts are sent on purpose
    # An event's data is plain JSON, so only a shape's converter and codec matter.
    [converter] = [each.converter for each in SHAPES if each.name == shape]
    receiver = WebhookReceiver(Inbox(url, data_converter=converter), secrets=secret)
    uvicorn.run(receiver, port=int(port), log_level="warning")
