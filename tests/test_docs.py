"""The manual's commands and examples run as written, and its links resolve."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from demur_calibration.certificate import Certificate
from demur_service.settings import Settings
from tests.support.certified import make_certified_model
from tests.support.images import encode_dicom, make_dicom_dataset
from tests.support.models import make_tile_pixels, make_tile_png, write_labelled_directory
from tests.support.postgres import find_free_port
from tests.support.server import Server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language, indent=""):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^{indent}```{language}\n(.*?)^{indent}```", text, re.DOTALL | re.MULTILINE)


def test_tutorial_runs_verbatim(tmp_path):
    write_labelled_directory(tmp_path / "tiles", 900, 0)
    # The indented block is the alternative to a failed step 2. It runs last, on the same model.
    [fallback] = read_code_blocks("tutorial.md", "sh", indent="  ")
    commands = [*read_code_blocks("tutorial.md", "sh"), fallback]
    script = "\n".join(commands).replace("8000", str(find_free_port()))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (tmp_path / "output").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-euc", f"{script}\nwait"],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            shell.wait(300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "output").read_text()
    assert shell.returncode == 0, printed[-3000:]
    assert '"fnr":{"at_most":0.1}' in printed
    assert "Tiles from our laboratory" in (tmp_path / "report.html").read_text()
    assert (
        Certificate.load(tmp_path / "model/certificate.json").policy().bounds["fnr"].at_most == 0.2
    )


@pytest.mark.parametrize("page", ["python.md", "calibration.md"])
def test_python_examples_print_guarantee(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    for example in read_code_blocks(page, "python"):
        exec(example, {})
    assert "at most 10% are missed" in capsys.readouterr().out


def test_protocol_examples_return_decision(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("tile.png").write_bytes(make_tile_png(1))
    study = {"StudyInstanceUID": "2.25.1", "SeriesInstanceUID": "2.25.2"}
    Path("image.dcm").write_bytes(encode_dicom(make_dicom_dataset(make_tile_pixels(1), **study)))
    with Server(tmp_path, **make_certified_model(tmp_path).settings) as server:
        for name, value in {"URL": server.url, "KEY": server.admin_key, "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        for language, program in {"sh": "bash", "python": sys.executable}.items():
            for example in read_code_blocks("protocols.md", language):
                subprocess.run([program, "-c", example], check=True)
                printed = capfd.readouterr().out
                assert "tumor" in (printed or Path("report.dcm").read_text("latin-1"))


def test_every_setting_is_listed():
    listed = re.findall(r"^\| `DEMUR_(\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(map(str.upper, Settings.model_fields))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize(
    "term",
    [
        "selective classification",
        "conformal risk control",
        "false negative rate",
        "recall",
        "precision",
        "confidence interval",
        "sample size",
        "out-of-distribution",
        "domain shift",
        "slide-level",
        "endpoint",
        "authentication",
        "rate limit",
        "troubleshooting",
    ],
)
def test_manual_contains_standard_term(term):
    assert any(term in page.read_text(encoding="utf-8").lower() for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_installs_demur_from_package_index(page):
    pattern = r"pip install ['\"]?demur\b(?!(?:\[[\w,]+\])? @ )"
    assert re.findall(pattern, page.read_text(encoding="utf-8")) == []
