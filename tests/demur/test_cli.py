import subprocess
import sys
from pathlib import Path

import pytest

import demur
from demur.cli.main import main
from tests.demur.cli_runner import run_demur

SAMPLES = Path(__file__).parents[2] / "samples"
HEAVY_MODULES = ("torch", "numpy", "scipy", "polars", "fastapi", "pydantic", "openvino")


def list_command_paths(command, path=()):
    names = command.list_commands(None) if hasattr(command, "list_commands") else []
    child_paths = [
        list_command_paths(command.get_command(None, name), (*path, name)) for name in names
    ]
    return [path, *(child for paths in child_paths for child in paths)]


@pytest.mark.parametrize("path", list_command_paths(main), ids=" ".join)
def test_every_help_has_an_example(path):
    help_text = run_demur(*path, "--help").stdout
    assert f"demur {' '.join(path)}" in help_text.partition("Example")[2]


def test_help_imports_no_heavy_module():
    code = (
        "import sys; from demur.cli.main import main; main(['--help'], standalone_mode=False); "
        f"sys.exit(', '.join(sys.modules.keys() & set({HEAVY_MODULES})) or None)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_every_public_name_loads():
    assert all(callable(getattr(demur, name)) for name in dir(demur))
    assert not hasattr(demur, "nothing")


def test_client_imports_no_server_module():
    prefixes = ("fastapi", "starlette", "sqlalchemy", "demur_scoring", "demur_service.")
    code = "import sys, demur; demur.Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    imported = {name for name in modules if name.startswith(prefixes)}
    assert "demur_service.schemas.decisions" in imported
    # The schemas take their field lengths from `limits`, which holds only constants.
    allowed_prefixes = ("demur_service.schemas", "demur_service.limits")
    assert {name for name in imported if not name.startswith(allowed_prefixes)} == set()


def test_progress_bars_are_hidden_without_terminal(tmp_path):
    result = run_demur("score", "--images", SAMPLES, "--out", tmp_path / "scores.csv")
    assert result.stderr.startswith("Wrote 24 scores")
