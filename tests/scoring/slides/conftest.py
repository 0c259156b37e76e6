import pytest

from demur_scoring.scorer import Scorer
from tests.support.models import make_model
from tests.support.slides import SPACING_UM_PX, make_slide_pixels, write_tiff_slide


@pytest.fixture(scope="package")
def scorer(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("slides") / "model", spacing_um_px=SPACING_UM_PX)
    return Scorer(model, "cpu", thread_count=2)


@pytest.fixture
def slide(tmp_path):
    return write_tiff_slide(tmp_path / "slide.tif", make_slide_pixels())
