import json
import re
import shutil
import ssl
import subprocess

import httpx
import pytest

from demur.client.client import Client
from tests.support.certified import make_certificate, make_certified_model
from tests.support.models import make_tile_png
from tests.support.server import Server


def test_only_first_start_prints_key_and_working_curl_command(tmp_path):
    with Server(tmp_path, admin_key=None) as server:
        line = re.search(r"curl .*", server.output)[0]
        decision = json.loads(subprocess.check_output(f"{line} -s --noproxy '*'", shell=True))
    assert decision["decision"] == "tumor"
    assert decision["guarantee"]["demonstration"]
    key = re.search(r"demur_\S+", server.output)[0]
    assert not any(key.encode() in file.read_bytes() for file in server.home.glob("demur.db*"))
    with server, Client(server.url, key) as client:
        assert client.decision(decision["id"]).decision == "tumor"
        assert "demur_" not in server.output


def test_invalid_deployment_fails_at_startup(tmp_path):
    demonstration = make_certified_model(tmp_path, demonstration=True)
    make_certificate("f" * 64).save(other_model_path := tmp_path / "other.json")
    (edited := tmp_path / "edited.json").write_text(
        other_model_path.read_text().replace("0.05", "0.01")
    )
    corrupt_model = shutil.copytree(demonstration.model.directory, tmp_path / "corrupt_model")
    (corrupt_model / "weights.safetensors").write_bytes(b"corrupt")
    for options, cause in [
        (["--host", "0.0.0.0"], "--demo"),
        (["--certificate", other_model_path], "fingerprints differ"),
        (["--certificate", edited], "changed"),
        (["--model", corrupt_model], "is corrupt"),
    ]:
        process = Server(tmp_path, **demonstration.settings).run_command("serve", *options)
        assert process.returncode != 0
        assert cause in process.stderr
        assert "Traceback" not in process.stderr


def test_tls_with_client_certificates(tmp_path):
    certified, pem = make_certified_model(tmp_path), tmp_path / "tls.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-", "-out", "-"]
    pem.write_bytes(subprocess.check_output(["openssl", *request.split(), *names]))
    anonymous, authenticated = (ssl.create_default_context(cafile=pem) for _ in range(2))
    authenticated.load_cert_chain(pem)
    with Server(tmp_path, tls_certificate=pem, tls_client_ca=pem, **certified.settings) as server:
        with Client(server.url, server.admin_key, tls=authenticated) as client:
            assert client.predict(make_tile_png(1)).decision == "tumor"
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.get(f"{server.url}/healthz", verify=anonymous, trust_env=False)
