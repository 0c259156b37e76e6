"""Runs Schemathesis against the OpenAPI schema of a test server."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.certified import make_certificate
from tests.support.models import make_tile_png

_ROOT = Path(__file__).parents[2]
_SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")
_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
# Random ids would stop at a 404, so most requests use ids that exist.
_CONFIGURATION = """
[dictionaries.ids]
values = {ids}
[dictionaries.certificates]
values = {certificates}
[dictionaries.policies]
values = ["default"]
[dictionaries.models]
values = ["demur"]

[parameters]
"path.id" = {{dictionary = "ids", probability = 0.7}}
"path.certificate" = {{dictionary = "certificates", probability = 0.7}}
"query.certificate" = {{dictionary = "certificates", probability = 0.7}}
"path.policy" = {{dictionary = "policies", probability = 0.7}}
"path.name" = {{dictionary = "models", probability = 0.7}}
"""


def run_schemathesis(server, *options):
    """Return the completed process. Fuzzing changes the state of `server`, so do not share it."""
    decision = server.http.post("/v1/predict", content=make_tile_png(0)).raise_for_status().json()
    other_certificate = make_certificate(decision["model"])
    server.http.post(
        "/v1/admin/certificates", content=other_certificate.to_json()
    ).raise_for_status()
    certificates = [decision["guarantee"]["certificate"], other_certificate.id]
    (server.directory / "schemathesis.toml").write_text(
        _CONFIGURATION.format(
            ids=json.dumps([decision["id"], *certificates]), certificates=json.dumps(certificates)
        )
    )
    command = [
        *(_SCHEMATHESIS, "run", f"{server.url}/openapi.json", f"--checks={_CHECKS}"),
        *(f"--header=Authorization: Bearer {server.admin_key}", "--max-redirects=0"),
        *("--generation-database=none", "--suppress-health-check=all", "--no-shrink"),
        *("--warnings=off", "--no-color", "--request-timeout=60", *options),
    ]
    hooks = {"SCHEMATHESIS_HOOKS": "tests.support.fuzzing_hooks", "PYTHONPATH": str(_ROOT)}
    return subprocess.run(
        command, cwd=server.directory, env=os.environ | hooks, capture_output=True, text=True
    )
