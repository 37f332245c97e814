"""A loopback proxy that holds every packet, so that a database seems to be a network away."""

import asyncio
import multiprocessing
import queue
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy import make_url


def _forward(source: socket.socket, target: socket.socket, delay: float) -> None:
    # Threads, because an event loop rounds its timers up to a millisecond.
    held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def release() -> None:
        while (packet := held.get())[1]:
            time.sleep(max(packet[0] - time.monotonic(), 0))
            target.sendall(packet[1])
        target.shutdown(socket.SHUT_WR)

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=release, daemon=True).start()
    while data := source.recv(1 << 20):
        held.put((time.monotonic() + delay, data))
    held.put((0, b""))


def _serve(listener: socket.socket, port: int, delay: float) -> None:
    threading.excepthook = lambda _: None  # either end may hang up first
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=_forward, args=(*ends, delay), daemon=True).start()


@asynccontextmanager
async def far_away(url: str, round_trip: float) -> AsyncIterator[str]:
    near = make_url(url)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener, near.port, round_trip / 2
        proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        proxy.start()
        try:
            yield near.set(port=listener.getsockname()[1]).render_as_string()
        finally:
            proxy.kill()
            await asyncio.to_thread(proxy.join)
