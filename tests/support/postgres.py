"""A temporary PostgreSQL server on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_postgres_bin_directory():
    """Return the directory with initdb and pg_ctl, or None."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb_path = debian_paths[-1] if debian_paths else shutil.which("initdb")
    return Path(initdb_path).resolve().parent if initdb_path else None


class Postgres:
    """A context manager that creates and starts a cluster, and deletes it on exit."""

    def __init__(self):
        self._port = find_free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._schema_indices = itertools.count()

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="demur-postgres-"))
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run_program(
            "initdb", "--username=demur", "--auth=trust", "--no-sync", "--encoding=UTF8"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._directory} -c fsync=off"
        self._run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "--wait", "--mode=fast")

    def create_schema_url(self):
        """Create an empty schema, which is much faster than a database, and return its URL."""
        server_url = f"postgresql://demur@127.0.0.1:{self._port}/postgres"
        name = f"test{next(self._schema_indices)}"
        with psycopg.connect(server_url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{server_url}?options=-csearch_path%3D{name}"

    def _run_program(self, program, *arguments):
        command = [find_postgres_bin_directory() / program, "-D", "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._directory, check=True, capture_output=True
        )
