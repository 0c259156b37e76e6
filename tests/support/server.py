"""Runs `demur serve` as a subprocess."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

ADMIN_KEY = "an-admin-key-for-the-tests"
DEMUR_EXECUTABLE = str(Path(sys.executable).with_name("demur"))


def wait_until(condition, timeout_s=60, description="a condition"):
    """Poll `condition()`, and return its first truthy value. Fail after `timeout_s`."""
    deadline, interval_s = time.monotonic() + timeout_s, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {description}"
        time.sleep(interval_s)
        # Frequent requests would take CPU time from the low-priority job that is awaited.
        interval_s = min(1.2 * interval_s, 0.1)
    return value


def make_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


def build_environment(**settings):
    """Return os.environ with `settings` as its only DEMUR_ variables; None values are omitted."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DEMUR_")}
    overrides = {
        f"DEMUR_{name.upper()}": str(value) for name, value in settings.items() if value is not None
    }
    return inherited | overrides


class Server:
    """`demur serve` on a free loopback port, with its state and output under `directory`.

    Keyword arguments are settings (`model=directory, certificate=path, workers=2`). As a context
    manager it has `.url`, `.admin_key` and `.http`, an httpx client that sends that key.

    `memory_limit_mib` caps the private writable memory (RLIMIT_DATA) of each process, so an
    allocation past it fails. `command_prefix` is a wrapper command that execs its arguments.
    """

    def __init__(
        self, directory, admin_key=ADMIN_KEY, memory_limit_mib=None, command_prefix=(), **settings
    ):
        self.memory_limit_mib = memory_limit_mib
        self.command_prefix = command_prefix
        self.directory = Path(directory)
        self.home = self.directory / "home"
        self.admin_key = admin_key
        defaults = {"home": self.home, "port": 0, "workers": 1, "device": "cpu"}
        self.environment = build_environment(**defaults | settings, admin_key=admin_key)

    def __enter__(self):
        return self.launch().wait_until_listening()

    def __exit__(self, *_):
        self.stop()

    def launch(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self.http = httpx.Client(
            headers=make_auth_headers(self.admin_key), timeout=60, trust_env=False
        )
        with (self.directory / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [*self.command_prefix, DEMUR_EXECUTABLE, "serve"],
                env=self.environment,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        if self.memory_limit_mib:
            # Workers and jobs inherit the limit: they are forked long after this call.
            limit_bytes = self.memory_limit_mib * 2**20
            resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
        return self

    def wait_until_listening(self):
        def find_url_line():
            assert self.process.poll() is None, self.output
            return re.search(r"listening on (\S+)", self.output)

        try:
            self.url = self.http.base_url = wait_until(find_url_line, description="the service")[1]
        except BaseException:
            self.stop()
            raise
        return self

    @property
    def output(self):
        return (self.directory / "output").read_text()

    @property
    def worker_pids(self):
        pid = self.process.pid
        return [
            int(child_pid)
            for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]

    def get_peak_memory_mib(self):
        """Return the highest peak resident set size (VmHWM) among the live workers."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.worker_pids)
        return max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1024

    def run_command(self, *arguments):
        """Run a `demur` command with this server's environment, and return the result."""
        command = [DEMUR_EXECUTABLE, *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def kill(self):
        """Send SIGKILL to the supervisor and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.kill()
            raise
