from contextlib import closing

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.decode import decode_image
from demur_scoring.slides.readers.base import PyramidLevel
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.readers.openslide_reader import OpenSlideReader
from tests.support.images import make_stained_pixels
from tests.support.slides import make_slide_pixels, read_level, remove_tiff_tiles, write_tiff_slide

PIXELS = make_stained_pixels(0, 200, 300)
PIXELS_16 = PIXELS.astype(np.uint16) * 257
TILED = {"tile": (48, 48)}


def describe_series(name=None, spacing_um_px=None, **metadata):
    if spacing_um_px:
        metadata |= {"PhysicalSizeX": spacing_um_px, "PhysicalSizeY": spacing_um_px}
    return {"metadata": metadata | ({"Name": name} if name else {})}


def write_ome_tiff(path, *all_series):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for samples, options in all_series:
            writer.write(samples, **options)
    return path


SCAN = PIXELS, TILED | describe_series("scan", 0.5)
BLANK = np.full_like(PIXELS, 250)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (np.moveaxis(PIXELS, -1, 0), {"planarconfig": "separate"}),
        (PIXELS_16, {"compression": "lzw"}),
        (PIXELS_16 >> 4, describe_series(SignificantBits=12)),
        (PIXELS_16 >> 6, {"extratags": [(281, "H", 3, (1023,) * 3)]}),
        (PIXELS_16, describe_series(SignificantBits=12)),
        (PIXELS, {"compression": 33004, "compressionargs": {"reversible": True}}),
        (np.dstack([PIXELS, np.full_like(PIXELS[..., 0], 255)]), {"extrasamples": [2]}),
    ],
    ids=["planar", "16", "significant-bits", "max-sample", "left-aligned", "jpeg-2000", "alpha"],
)
def test_slide_and_tile_readers_agree_on_depth_colour_and_scale(tmp_path, samples, options):
    options = options | describe_series(None, 0.5, **options.get("metadata", {}))
    path = write_ome_tiff(tmp_path / "slide", (samples, TILED | options | {"photometric": "rgb"}))
    image = decode_image(path.read_bytes())
    with closing(open_slide(path)) as slide:
        np.testing.assert_array_equal(read_level(slide), PIXELS)
        np.testing.assert_array_equal(image.pixels, PIXELS)
        assert slide.spacing_um_px == image.spacing_um_px == 0.5


def test_slide_whose_later_tiles_exceed_its_stated_depth_is_rejected(tmp_path):
    samples = PIXELS_16 >> 4
    samples[-1, -1] = 5000
    options = TILED | describe_series(SignificantBits=12)
    path = write_ome_tiff(tmp_path / "slide", (samples, options))
    with (
        closing(open_slide(path)) as slide,
        pytest.raises(CorruptImageError, match="12 significant"),
    ):
        read_level(slide)


@pytest.mark.parametrize("is_scan_first", [True, False])
@pytest.mark.parametrize(
    "other_series",
    [
        (PIXELS[::2, ::2], TILED | describe_series(None, 1.0)),
        (BLANK[::4, ::4], TILED | describe_series("label")),
        (BLANK.repeat(2, 1), describe_series("macro image", 27.0)),
        (PIXELS_16[:40, :40] >> 6, describe_series("Label", SignificantBits=10)),
    ],
    ids=["reduced-copy", "label-with-the-same-shape", "larger-macro", "label-with-own-depth"],
)
def test_only_the_scanned_ome_series_is_used(tmp_path, other_series, is_scan_first):
    all_series = [SCAN, other_series] if is_scan_first else [other_series, SCAN]
    path = write_ome_tiff(tmp_path / "slide", *all_series)
    with closing(open_slide(path)) as slide:
        assert (slide.spacing_um_px, slide.levels) == (0.5, [PyramidLevel(300, 200, 1)])
        np.testing.assert_array_equal(read_level(slide), PIXELS)
    image = decode_image(path.read_bytes())
    assert image.spacing_um_px == 0.5
    np.testing.assert_array_equal(image.pixels, PIXELS)


@pytest.mark.parametrize(
    "all_series",
    [
        [SCAN, SCAN],
        [SCAN, (PIXELS[:100, :150], TILED | describe_series(None, 0.5))],
        [SCAN, (PIXELS[:60, :60], describe_series("region 2"))],
        [SCAN, (PIXELS[100:, 150:], TILED | describe_series("region 2"))],
        [SCAN, (PIXELS[::-2, ::-2], TILED | describe_series("region 2", 1.0))],
        [SCAN, (BLANK[::2, ::2], describe_series(None, 1.0))],
        [SCAN, (PIXELS[::2, ::2], {}), (PIXELS[::-4, ::4], {})],
        [(np.stack([PIXELS] * 2), TILED | describe_series(axes="ZYXS"))],
    ],
    ids=[
        "same-size",
        "same-shape-smaller-area",
        "small-region",
        "same-shape-no-spacing",
        "same-field-of-view-rotated",
        "same-field-of-view-blank",
        "copy-and-flipped-copy",
        "focal-planes",
    ],
)
def test_any_other_ome_series_is_rejected(tmp_path, all_series):
    path = write_ome_tiff(tmp_path / "slide", *all_series)
    with pytest.raises(UnsupportedImageError, match="several scans"):
        open_slide(path)
    with pytest.raises(UnsupportedImageError, match="several pages"):
        decode_image(path.read_bytes())


@pytest.mark.parametrize("downsample", [2, 3.3, 8, 30])
@pytest.mark.parametrize("resampling", [Image.Resampling.BOX, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("pixels", [PIXELS, make_slide_pixels()], ids=["tissue", "sparse-tissue"])
def test_resampled_lossy_copy_is_ignored(tmp_path, pixels, resampling, downsample):
    size = [round(size_px / downsample) for size_px in pixels.shape[1::-1]]
    copy = np.asarray(Image.fromarray(pixels).resize(size, resampling))
    path = write_ome_tiff(tmp_path / "slide", (pixels, TILED), (copy, {"compression": "jpeg"}))
    with closing(open_slide(path)) as slide:
        np.testing.assert_array_equal(read_level(slide), pixels)


def test_series_that_differs_in_a_small_area_is_rejected(tmp_path):
    scan = np.full((1024, 1024, 3), 242, np.uint8)
    other = scan[::2, ::2].copy()
    other[64:80, 64:72] = (200, 170, 190)
    with pytest.raises(UnsupportedImageError, match="several scans"):
        open_slide(write_ome_tiff(tmp_path / "slide", (scan, TILED), (other, TILED)))


def test_copy_is_compared_with_a_reduced_level_of_the_scan(tmp_path):
    reduced = np.asarray(Image.fromarray(PIXELS).reduce(2))
    path = write_ome_tiff(
        tmp_path / "slide",
        (PIXELS, TILED | {"subifds": 1}),
        (reduced, TILED | {"subfiletype": 1}),
        (reduced[::2, ::2], {}),
    )
    remove_tiff_tiles(path, 0, set(range(35)))  # Leaves the reduced level as the only source.
    with closing(open_slide(path)) as slide:
        np.testing.assert_array_equal(read_level(slide, 1), reduced)


def test_undeclared_level_must_match_the_scan(tmp_path):
    def write_pages(*pages):
        with tifffile.TiffWriter(path := tmp_path / "slide") as writer:
            for pixels in pages:
                writer.write(pixels, metadata=None, **TILED)
        return path

    levels = [np.asarray(Image.fromarray(PIXELS).reduce(downsample)) for downsample in (1, 2, 4)]
    with closing(open_slide(write_pages(*levels))) as slide:
        assert [level.downsample for level in slide.levels] == [1, 2, 4]
    for pages in [(PIXELS, PIXELS[100:, 150:]), (*levels[:2], PIXELS[:50, :75])]:
        with pytest.raises(UnsupportedImageError, match="several scans"):
            open_slide(write_pages(*pages))


def write_oriented_slide(path, orientation, **options):
    return write_tiff_slide(path, PIXELS, extratags=[(274, "H", 1, orientation)], **options)


@pytest.mark.parametrize("variant", ["generic", "svs", "ome"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_flipping_or_rotating_orientation_is_rejected(tmp_path, variant, orientation):
    path = write_oriented_slide(tmp_path / "slide", orientation, variant=variant)
    with pytest.raises(UnsupportedImageError, match=f"Orientation tag is {orientation},"):
        open_slide(path)


def test_top_left_orientation_is_accepted(tmp_path):
    with closing(open_slide(write_oriented_slide(tmp_path / "slide", 1))) as slide:
        np.testing.assert_array_equal(read_level(slide), PIXELS)


@pytest.mark.parametrize(("step", "description"), [(5, None), (4, "label")])
def test_label_page_is_not_a_pyramid_level(tmp_path, step, description):
    with tifffile.TiffWriter(path := tmp_path / "slide") as writer:
        writer.write(PIXELS, metadata=None, **TILED)
        writer.write(BLANK[::step, ::step], description=description, metadata=None, **TILED)
    with closing(open_slide(path)) as slide:
        assert slide.levels == [PyramidLevel(300, 200, 1)]


@pytest.mark.parametrize(("size", "unit"), [(500, "nm"), (0.0005, "mm"), ("0,5", "µm")])
def test_ome_units_are_converted(tmp_path, size, unit):
    units = {"PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit}
    path = write_ome_tiff(
        tmp_path / "slide", (PIXELS, TILED | describe_series(None, size, **units))
    )
    with closing(open_slide(path)) as slide:
        assert slide.spacing_um_px == 0.5


def test_aperio_scale_may_have_a_decimal_comma(tmp_path):
    with closing(open_slide(write_tiff_slide(tmp_path / "s", PIXELS, "0,495", "svs"))) as slide:
        assert slide.spacing_um_px == 0.495


@pytest.mark.parametrize("size_px", [(200, 300), (197, 299)])
def test_empty_reduced_tiles_are_reconstructed_from_finer_level(tmp_path, size_px):
    pixels = PIXELS[: size_px[0], : size_px[1]]
    path = write_tiff_slide(tmp_path / "slide", pixels, downsamples=(1, 2, 4))
    remove_tiff_tiles(path, 1, {0, 5, 11})
    remove_tiff_tiles(path, 2, {0, 3})
    with closing(open_slide(path)) as slide:
        for index, downsample in [(1, 2), (2, 4)]:
            expected = np.asarray(Image.fromarray(pixels).reduce(downsample), int)
            error = np.abs(read_level(slide, index) - expected)
            # Partial pixels at the edges are weighted differently.
            assert error[:-1, :-1].max() <= 2
            assert error.max() <= 20


def test_sparse_slide_starts_at_the_bounds_that_openslide_reports(tmp_path):
    path = write_tiff_slide(tmp_path / "slide", PIXELS)
    remove_tiff_tiles(path, 0, {i for i in range(35) if i < 7 or i % 7 in (0, 1, 6)})
    with openslide.OpenSlide(path) as reference:
        assert [reference.properties[f"openslide.bounds-{axis}"] for axis in "xy"] == ["96", "48"]
    with closing(open_slide(path)) as slide:
        assert slide.levels == [PyramidLevel(192, 152, 1), PyramidLevel(48, 38, 4)]
        np.testing.assert_array_equal(read_level(slide), PIXELS[48:, 96:288])
        expected = Image.fromarray(PIXELS[48:, 96:288]).reduce(4)
        np.testing.assert_array_equal(read_level(slide, 1), expected)


@pytest.mark.parametrize("open_file", [open_slide, OpenSlideReader])
def test_malformed_icc_profile_is_accepted(tmp_path, open_file):
    path = write_tiff_slide(tmp_path / "slide", PIXELS, iccprofile=b"not a profile")
    with closing(open_file(path)) as slide:
        assert slide.icc_profile == b"not a profile"
