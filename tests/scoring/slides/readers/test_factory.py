import sys
from contextlib import closing

import numpy as np
import pytest
import tifffile

from demur_core.errors import BadInput, CorruptImageError, MissingExtraError, UnsupportedImageError
from demur_core.extras import require_extra
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.readers.openslide_reader import OpenSlideReader
from demur_scoring.slides.readers.tiled_reader import TiledSlideReader
from tests.support.images import compute_mean_absolute_error, make_stained_pixels
from tests.support.slides import write_dicom_slide, write_tiff_slide

PIXELS = make_stained_pixels(0, 200, 300)


@pytest.mark.parametrize("variant", ["generic", "svs"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw"},
        {"compression": "jpeg"},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
    ],
    ids=["lzw", "jpeg-ycbcr", "jpeg-rgb"],
)
def test_tiled_reader_pixels_equal_openslide(tmp_path, variant, options):
    path = write_tiff_slide(tmp_path / "slide", PIXELS, variant=variant, **options)
    with closing(open_slide(path)) as slide, closing(OpenSlideReader(path)) as reference:
        assert isinstance(slide, TiledSlideReader)
        assert slide.levels == reference.levels
        assert slide.spacing_um_px == reference.spacing_um_px == 0.5
        for region in [(0, 0, 0, 300, 200), (0, 47, 48, 50, 1), (1, 5, 7, 70, 43)]:
            np.testing.assert_array_equal(
                slide.read_region(*region), reference.read_region(*region)
            )
        assert compute_mean_absolute_error(slide.read_region(0, 0, 0, 300, 200), PIXELS) < 6


def edit_tag(path, name, edit):
    with tifffile.TiffFile(path, mode="r+") as file:
        tag = file.pages.first.tags[name]
        tag.overwrite(edit(tag.value))


def test_unscanned_tile_is_white(tmp_path):
    path = write_tiff_slide(tmp_path / "slide", PIXELS)
    edit_tag(path, "TileByteCounts", lambda counts: (0, *counts[1:]))
    with closing(open_slide(path)) as slide:
        assert (slide.read_region(0, 0, 0, 48, 48) == 255).all()


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_corrupt_tile_is_an_error(tmp_path, compression):
    path = write_tiff_slide(tmp_path / "slide", PIXELS, compression=compression)
    edit_tag(path, "TileByteCounts", lambda counts: (counts[0] - 200, *counts[1:]))
    with closing(open_slide(path)) as slide, pytest.raises(CorruptImageError, match="corrupt"):
        slide.read_region(0, 0, 0, 48, 48)


def test_truncated_slide_is_rejected(tmp_path):
    path = write_tiff_slide(tmp_path / "slide", PIXELS)
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(CorruptImageError, match="truncated"):
        open_slide(path)


def test_multiple_planes_are_rejected(tmp_path):
    path = write_tiff_slide(tmp_path / "slide", PIXELS, downsamples=(1, 1))
    with pytest.raises(UnsupportedImageError, match="several scans, planes"):
        open_slide(path)


def test_directory_must_contain_one_dicom_series(tmp_path):
    with pytest.raises(BadInput, match="holds 0 DICOM slides"):
        open_slide(tmp_path)
    for _ in range(2):
        write_dicom_slide(tmp_path, PIXELS)
    with pytest.raises(BadInput, match="holds 2 DICOM slides"):
        open_slide(tmp_path)


def test_error_states_cause_without_file_name(tmp_path):
    directory = write_dicom_slide(tmp_path / "Secret", PIXELS, downsamples=(1,))
    (path,) = directory.iterdir()
    bits_allocated = b"\x28\x00\x00\x01US\x02\x00"
    path.write_bytes(path.read_bytes().replace(bits_allocated + b"\x08", bits_allocated + b"\x20"))
    with pytest.raises(UnsupportedImageError, match="more than 16 bits") as exc_info:
        open_slide(path)
    assert "Secret" not in str(exc_info.value)


def test_text_file_is_rejected(tmp_path):
    (path := tmp_path / "slide.svs").write_text("hello")
    with pytest.raises(UnsupportedImageError, match="not a readable slide"):
        open_slide(path)


def test_missing_extra_is_named_in_error(slide, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    require_extra.cache_clear()
    with pytest.raises(MissingExtraError, match="extra `slides`"):
        open_slide(slide)
