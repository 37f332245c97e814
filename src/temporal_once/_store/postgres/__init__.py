"""The driver for PostgreSQL."""

from temporal_once._store.postgres.driver import Postgres

DRIVER = Postgres()
