import pytest

from demur_core.errors import BadInput, ModelError
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.export.quantization import quantize_model
from demur_scoring.images.scan import scan_image_files
from demur_scoring.scorer import Scorer
from tests.support.models import make_model, make_tile_png, write_labelled_directory


def test_int8_model_has_new_fingerprint_and_close_scores(tmp_path):
    files = scan_image_files(sorted(write_labelled_directory(tmp_path / "tiles", 60).glob("*/*")))
    model = make_model(tmp_path / "fp32", confidence="margin", training_hashes={"old"})
    int8 = quantize_model(model, files, tmp_path / "int8")
    assert int8.fingerprint != model.fingerprint
    assert int8.training_hashes == {"old", *(file.image_hash for file in files)}
    images = [make_tile_png(blueness, 7) for blueness in (-0.9, -0.3, 0.3, 0.9)]
    for fp32_score, int8_score in zip(
        Scorer(model).score_images(images), Scorer(int8).score_images(images), strict=True
    ):
        assert int8_score.y_pred == fp32_score.y_pred
        assert int8_score.confidence != fp32_score.confidence
        assert int8_score.confidence == pytest.approx(fp32_score.confidence, rel=0.03)
    with pytest.raises(ModelError, match="reference logits"):
        int8.reference.verify_engine(
            TorchEngine(model, "cpu").infer,
            model.preprocessing.input_format,
            "unrounded arithmetic",
        )
    with pytest.raises(BadInput, match="already quantised"):
        quantize_model(int8, files, tmp_path / "twice")
