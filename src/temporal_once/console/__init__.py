"""The web console: server-rendered pages on the operator's API, with no script in them."""

from temporal_once._extras import requiring

with requiring("console"):
    from temporal_once.console.app import LOOPBACK_HOSTS, Console

__all__ = ["LOOPBACK_HOSTS", "Console"]
