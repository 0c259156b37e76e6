"""Scoring in an installation that lacks the extra `torch`."""

import json
import subprocess
import sys

import pytest

from demur_scoring.export.quantization import convert_to_fp16, quantize_model
from demur_scoring.file_scorer import FileScorer
from demur_scoring.images.scan import scan_image_files
from tests.support.models import make_model, write_labelled_directory

SCRIPT = """
import json, sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm"]))

import demur_service.server.main
from demur_core.errors import MissingExtraError
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import Model

directory, results = Path(sys.argv[1]), {}
paths = sorted(directory.glob("tiles/*/*"))
for precision in ("fp32", "int8", "fp16"):
    for device in ("cpu", "auto", "cuda"):
        try:
            scores = FileScorer(Model.load(directory / precision), device).score_files(paths)
            results[f"{precision} {device}"] = [score.confidence for score in scores]
        except MissingExtraError as error:
            results[f"{precision} {device}"] = str(error)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def paths(directory):
    return sorted(write_labelled_directory(directory / "tiles", 12, size_px=16).glob("*/*"))


@pytest.fixture(scope="module")
def models(directory, paths):
    model = make_model(directory / "fp32", size_px=16)
    return {
        "fp32": model,
        "int8": quantize_model(model, scan_image_files(paths), directory / "int8"),
        "fp16": convert_to_fp16(model, directory / "fp16", "cpu"),
    }


@pytest.fixture(scope="module")
def results(directory, models):
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, directory]))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_cpu_scores_do_not_need_torch(results, models, paths, precision, device):
    expected = FileScorer(models[precision], "cpu").score_files(paths)
    assert not any(score.reason for score in expected)
    assert results[f"{precision} {device}"] == [score.confidence for score in expected]


@pytest.mark.parametrize("scenario", ["fp32 cuda", "fp16 cpu", "fp16 auto", "fp16 cuda"])
def test_cuda_and_fp16_errors_name_torch_extra(results, scenario):
    assert "install the extra `torch`" in results[scenario]
