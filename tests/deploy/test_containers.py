"""The Dockerfile, the Compose file and the Kubernetes manifests. No container is run."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from demur_service.settings import Settings

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MANIFESTS = {
    path.relative_to(ROOT / "deploy/kubernetes").as_posix(): yaml.safe_load(path.read_text())
    for path in (ROOT / "deploy/kubernetes").glob("*/*.yaml")
}
OLDEST_KUBERNETES = "1.32"
SHUTDOWN_S = Settings.model_fields["shutdown_s"].default


def test_image_includes_all_packages_and_existing_extras():
    extras = ",".join(re.findall(r"EXTRAS=(\S+)", DOCKERFILE)).split(",")
    assert {"all", "dicom"} <= set(extras) <= PYPROJECT["project"]["optional-dependencies"].keys()
    included = re.findall(r"^!([\w.]+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    top_level_directories = {package.partition("/")[0] for package in packages}
    assert {*top_level_directories, PYPROJECT["project"]["readme"]} <= set(included)


@pytest.mark.parametrize(("overlay", "tag_suffix"), [("cpu", ""), ("gpu", "-gpu")])
def test_overlay_rewrites_its_own_image_to_current_version(overlay, tag_suffix):
    [image] = MANIFESTS[f"{overlay}/kustomization.yaml"]["images"]
    [container] = MANIFESTS[f"{overlay}/deployment.yaml"]["spec"]["template"]["spec"]["containers"]
    assert image["name"] == container["image"]
    assert image["newTag"] == PYPROJECT["project"]["version"] + tag_suffix


def test_every_variable_is_a_setting():
    text = DOCKERFILE + (ROOT / "docker-compose.yml").read_text() + json.dumps(MANIFESTS)
    assert {name.lower() for name in re.findall(r"DEMUR_(\w+)", text)} <= set(Settings.model_fields)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")
def test_compose_is_valid_and_publishes_only_on_loopback():
    command = ["docker-compose", "--profile=gpu", "--profile=replicas", "config"]
    services = yaml.safe_load(subprocess.check_output(command, cwd=ROOT))["services"]
    assert [name for name, service in services.items() if "profiles" not in service] == ["demur"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert len(ports) == 4
    assert all("127.0.0.1" in str(port) for port in ports)
    assert services["postgres"]["network_mode"] == "none"
    assert int(services["replica"]["stop_grace_period"].removesuffix("s")) > SHUTDOWN_S


def test_manifests_match_kubernetes_schemas():
    names = MANIFESTS["cpu/kustomization.yaml"]["resources"]
    assert len(names) == sum(name.startswith("cpu/") for name in MANIFESTS) - 1
    resources = [MANIFESTS[f"cpu/{name}"] for name in names]
    selector = MANIFESTS["cpu/deployment.yaml"]["spec"]["selector"]
    patch = MANIFESTS["gpu/deployment.yaml"]
    for resource in [*resources, patch | {"spec": patch["spec"] | {"selector": selector}}]:
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


def test_pod_matches_image_and_grace_period_covers_shutdown():
    pod = MANIFESTS["cpu/deployment.yaml"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["enableServiceLinks"] is False
    assert f"USER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE
    assert f"DEMUR_PORT={container['ports'][0]['containerPort']} " in DOCKERFILE
    pre_stop_delay_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pre_stop_delay_s + SHUTDOWN_S
