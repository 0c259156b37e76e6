"""Installation: from a wheel, from a git URL, without extras, and beside a user's modules."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import server as support
from tests.support.models import make_model, write_labelled_directory
from tests.support.server import Server

ROOT = Path(__file__).parents[1]
# Python treats a module that is None in sys.modules as not installed.
HIDE_EXTRAS = """import sys
sys.modules.update(dict.fromkeys(
    "torch torchvision timm sklearn pydicom highdicom cryptography openslide shapely".split()
))
"""


def run_checked(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT)
    return next(directory.glob("*.whl"))


def get_git_url(_directory):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_installed_package_serves_bundled_model(source, tmp_path, monkeypatch):
    # A .pth file reuses the installed dependencies. Python does not process .pth files in the
    # added path, so the editable checkout is not importable.
    python = tmp_path / "venv/bin/python"
    run_checked(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    [packages] = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run_checked(python, "-m", "pip", "install", *offline, source(tmp_path / "dist"), cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert str(packages) in run_checked(
        python, "-c", "import demur_service as s; print(s.__file__)"
    )

    monkeypatch.setattr(support, "DEMUR_EXECUTABLE", os.fspath(python.with_name("demur")))
    with Server(tmp_path) as server:
        tiles = sorted((ROOT / "samples").glob("*/*.jpg"))
        decisions = [server.http.post("/v1/predict", content=t.read_bytes()).json() for t in tiles]
        assert "<html" in server.http.get("/").text
        assert server.run_command("verify").returncode == 0
    is_correct = [
        a["decision"] == tile.parent.name for a, tile in zip(decisions, tiles, strict=True)
    ]
    assert sum(is_correct) >= 0.8 * len(tiles)
    assert all(decision["guarantee"]["demonstration"] for decision in decisions)


@pytest.fixture
def base_installation(tmp_path, monkeypatch):
    """Subprocesses lack every extra, and have user modules named like the source directories."""
    (tmp_path / "sitecustomize.py").write_text(HIDE_EXTRAS)
    for name in ("calibration", "core", "scoring", "service"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s {name}')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("base_installation")
def test_base_package_scores_calibrates_and_serves(tmp_path):
    demur, model = support.DEMUR_EXECUTABLE, make_model(tmp_path / "model")
    tiles = write_labelled_directory(tmp_path / "tiles", 80)
    run_checked(demur, "score", "--images=tiles", "--model=model", "--out=scores.csv")
    options = ["--model=model", "--unit=image", "--target=risk<=0.3", "--out=certificate.json"]
    run_checked(demur, "calibrate", "--scores=scores.csv", *options)
    settings = {"model": model.directory, "certificate": tmp_path / "certificate.json"}
    with Server(tmp_path, **settings, device="auto") as server:
        response = server.http.post("/v1/predict", content=min(tiles.glob("tumor/*")).read_bytes())
    assert response.json()["decision"] == "tumor"
    assert response.json()["guarantee"]["bounds"] == {"risk": {"at_most": 0.3}}


@pytest.mark.usefixtures("base_installation")
@pytest.mark.parametrize(
    "arguments",
    [
        "train --images=.",
        "quantize --images=.",
        "package core.py --architecture=small-cnn --size=32 --labels=a,b --mean=0,0,0 --std=1,1,1",
    ],
)
def test_command_without_torch_names_extra(arguments):
    command = [support.DEMUR_EXECUTABLE, *arguments.split(), "--out=model"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "pip install '.[torch]'" in process.stderr
    assert not Path("model").exists()
