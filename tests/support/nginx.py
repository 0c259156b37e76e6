"""Runs nginx with the shipped configuration, as a load balancer for replicas."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import find_free_port
from tests.support.server import wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
NGINX_CONFIG_PATH = Path(__file__).parents[2] / "deploy" / "nginx" / "nginx.conf"


@contextmanager
def run_nginx(directory, urls):
    """Yield the URL of an nginx that proxies to `urls`. It logs to `directory`/nginx.log."""
    port = find_free_port()
    servers = (f"server {url.removeprefix('http://')} max_fails=0;" for url in urls)
    shutil.copy(NGINX_CONFIG_PATH, directory)
    (directory / "replicas.conf").write_text("\n".join(servers))
    (directory / "listen.conf").write_text(f"listen 127.0.0.1:{port};")

    def is_listening():
        assert nginx.poll() is None, (directory / "nginx.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # One process: the workers of root's nginx could not enter a test's private directory.
    command = [
        NGINX,
        "-p",
        directory,
        "-c",
        "nginx.conf",
        "-e",
        "stderr",
        "-g",
        "master_process off;",
    ]
    with (
        (directory / "nginx.log").open("ab") as log,
        subprocess.Popen(command, stderr=log) as nginx,
    ):
        try:
            wait_until(is_listening, description="nginx")
            yield f"http://127.0.0.1:{port}"
        finally:
            nginx.terminate()
