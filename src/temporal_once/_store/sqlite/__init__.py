"""The driver for SQLite."""

from temporal_once._store.sqlite.driver import Sqlite

DRIVER = Sqlite()
