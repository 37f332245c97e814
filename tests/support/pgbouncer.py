"""PgBouncer in transaction mode on loopback, in front of one database."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest
from sqlalchemy import make_url

from storefront.stack import free_port
from tests.support.postgres import SERVER_USER, server_folder


@contextlib.contextmanager
def pgbouncer(database_url):
    program = shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if not program:
        pytest.skip("PgBouncer is not installed")
    url, port, folder = make_url(database_url), free_port(), server_folder()
    (folder / "settings.ini").write_text(
        f"[databases]\n{url.database} = host={url.host} port={url.port} user={url.username}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        # Wiping each session after each transaction exposes any reliance on session state.
        "server_reset_query_always = 1\nserver_round_robin = 1\n"
    )
    server = subprocess.Popen([program, "--quiet", folder / "settings.ini"], user=SERVER_USER)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        yield url.set(port=port).render_as_string()
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)
