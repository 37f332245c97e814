"""Runs localstripe on loopback with no state file, and prints its port.

It is a program of its own because localstripe is under the GPL. Nothing imports this module.
"""

import socket

from aiohttp import web
from localstripe import resources, server

if __name__ == "__main__":
    resources.Store.dump_to_disk = lambda store: None
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(server.app, sock=listener, print=None, access_log=None)
