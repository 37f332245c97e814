"""An HTTP client, on httpx, that tells the guard only what it can prove."""

from temporal_once._extras import requiring

with requiring("http"):
    import httpx  # noqa: F401

from temporal_once.http.client import AsyncClient
from temporal_once.http.replies import NoReply, UnexpectedReply, retry_after
from temporal_once.http.sync import Client

__all__ = ["AsyncClient", "Client", "NoReply", "UnexpectedReply", "retry_after"]
