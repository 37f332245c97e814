"""A throwaway PostgreSQL cluster on loopback, from the machine's own binaries."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from storefront.stack import free_port

# PostgreSQL and PgBouncer refuse to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None


def find_binaries():
    on_path = shutil.which("initdb")
    if on_path:
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


def server_folder():
    folder = Path(tempfile.mkdtemp(prefix="once-server-"))
    if SERVER_USER:
        shutil.chown(folder, SERVER_USER)
    return folder


class Cluster:
    def __init__(self, *, standby_of=None, backup_of=None, **settings):
        self._primary = standby_of or backup_of
        self._follows = ["--write-recovery-conf"] if standby_of else []
        self.port = free_port()
        self._folder = server_folder()
        self._settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self._folder,
            "max_connections": 300,
            **settings,
        }

    def __enter__(self):
        if self._primary:
            copy = *self._follows, "--checkpoint=fast", "--no-sync"
            self._run("pg_basebackup", *copy, "--dbname", self._primary.url())
        else:
            self._run(
                "initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync"
            )
        self.start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = " ".join(f"-c {name}={value}" for name, value in self._settings.items())
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=fast")

    def crash(self):
        """Stop with no checkpoint, so that the next start recovers from the log."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        name = f"once_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_databases(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            ours = "SELECT datname FROM pg_database WHERE datname LIKE 'once%'"
            for (name,) in connection.execute(ours).fetchall():
                connection.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _run(self, program, *arguments):
        subprocess.run(
            [find_binaries() / program, "-D", self._folder / "data", *arguments],
            check=True,
            user=SERVER_USER,
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            timeout=150,
        )
