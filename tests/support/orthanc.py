"""Runs a temporary Orthanc server with its DICOMweb plugin."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.server import wait_until

ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
IS_INSTALLED = bool(ORTHANC) and PLUGIN.exists()


@contextmanager
def run_orthanc(directory, port, password, dicomweb_servers):
    """Start Orthanc with the user `demur`, and yield an authenticated httpx client."""
    configuration = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"demur": password},
        "StorageDirectory": str(directory / "orthanc"),
        "Plugins": [str(PLUGIN)],
        "DicomWeb": {"Servers": dicomweb_servers},
    }
    (file := directory / "orthanc.json").write_text(json.dumps(configuration))
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        try:
            return http.get("/system").is_success
        except httpx.TransportError:
            assert orthanc.poll() is None, (directory / "orthanc.log").read_text()

    with (
        subprocess.Popen([ORTHANC, f"--logfile={directory / 'orthanc.log'}", file]) as orthanc,
        httpx.Client(base_url=url, auth=("demur", password), trust_env=False, timeout=60) as http,
    ):
        try:
            wait_until(is_ready, description="Orthanc")
            yield http
        finally:
            orthanc.kill()
