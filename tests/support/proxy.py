"""A loopback proxy whose connections can go silent, as behind a pooler that has lost its server."""

import asyncio
import contextlib
from dataclasses import dataclass

from sqlalchemy import make_url


@dataclass(eq=False)
class Link:
    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    is_silent: bool = False
    client_left: bool = False


class Proxy:
    """`silence_on` is bytes. The link that next sends them goes silent, and they are lost."""

    def __init__(self, url):
        self._url = make_url(url)
        self.target = self._url.port
        self.links, self.silence_on, self.is_black_hole = [], None, False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = self._url.set(port=self.port).render_as_string()
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def silence(self):
        """The open connections. New ones work."""
        for link in self.links:
            link.is_silent = True

    def cut(self):
        for link in self.links:
            link.client.close()
            link.server.close()

    @property
    def silent_links_in_use(self):
        return sum(link.is_silent and not link.client_left for link in self.links)

    async def _serve(self, from_client, client):
        try:
            from_server, server = await asyncio.open_connection("127.0.0.1", self.target)
        except OSError:
            return client.close()
        self.links.append(link := Link(client, server, self.is_black_hole))

        async def pump(reader, writer):
            with contextlib.suppress(OSError):
                while data := await reader.read(65536):
                    if writer is server and self.silence_on and self.silence_on in data:
                        link.is_silent, self.silence_on = True, None
                    if not link.is_silent:
                        writer.write(data)
                        await writer.drain()
            link.client_left |= writer is server
            if not link.is_silent:
                client.close()
                server.close()

        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(pump(from_client, server), pump(from_server, client))
        return None
