"""Small synthetic slides with a known decision for each tile, in scanners' formats."""

import json

import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from tests.support.images import make_dicom_dataset
from tests.support.models import SIZE_PX, make_tile_pixels

SPACING_UM_PX = 0.5
# For `make_model`: + is positive, - negative, ? low confidence, f flat colour, and . background.
LAYOUT = (
    "..........",
    ".++-?.....",
    ".+---...-.",
    "..--f.....",
    "..........",
    "+........-",
)
_BLUENESS = {"+": 1, "-": -1, "?": 0}


def find_cells(symbols):
    """The (row, column) of each of these symbols in the layout, in reading order."""
    return [
        (row, column)
        for row, line in enumerate(LAYOUT)
        for column, symbol in enumerate(line)
        if symbol in symbols
    ]


def make_slide_pixels(zoom=1, layout=LAYOUT):
    """The layout, with a strip of glass too narrow for a tile on the right and at the bottom."""

    def make_tile(symbol, seed):
        if symbol in _BLUENESS:
            return make_tile_pixels(_BLUENESS[symbol], seed)
        return np.full((SIZE_PX, SIZE_PX, 3), 242 if symbol == "." else (200, 90, 160), np.uint8)

    rows = [
        np.hstack([make_tile(s, [r, c]) for c, s in enumerate(line)])
        for r, line in enumerate(layout)
    ]
    pixels = np.pad(np.vstack(rows), ((0, 12), (0, 20), (0, 0)), constant_values=242)
    return pixels.repeat(zoom, 0).repeat(zoom, 1)


def write_tiff_slide(
    path, pixels, spacing_um_px=SPACING_UM_PX, variant="generic", downsamples=(1, 4), **options
):
    """A pyramid as `generic` TIFF, as `svs` with a thumbnail and a label, or as `ome` TIFF."""
    options = {"tile": (48, 48), "compression": "zlib", "metadata": None} | options
    base, *reduced = (np.asarray(Image.fromarray(pixels).reduce(n)) for n in downsamples)
    base_options = {}
    if variant == "svs":
        base_options["description"] = (
            f"Aperio Image Library v12\n|AppMag = 20|MPP = {spacing_um_px}"
        )
    elif variant == "ome":
        sizes = {"PhysicalSizeX": spacing_um_px, "PhysicalSizeY": spacing_um_px}
        base_options = {"subifds": len(reduced), "metadata": sizes}
    elif spacing_um_px:
        base_options = {"resolution": (1e4 / spacing_um_px,) * 2, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path, ome=variant == "ome") as writer:
        writer.write(base, **options | base_options)
        if variant == "svs":
            writer.write(base[::8, ::8], metadata=None)
        for level in reduced:
            writer.write(level, subfiletype=int(variant != "svs"), **options)
        if variant == "svs":
            writer.write(base[:20, :20], subfiletype=1, description="Aperio\nlabel", metadata=None)
    return path


def write_dicom_slide(
    directory, pixels, spacing_um_px=SPACING_UM_PX, downsamples=(1, 4), edit_dataset=None
):
    """One series, with a file for each level. `edit_dataset(dataset, frames)` may change each."""
    directory.mkdir(parents=True, exist_ok=True)
    series_uid, frame_px = uid.generate_uid(), 48
    for downsample in downsamples:
        level = np.asarray(Image.fromarray(pixels).reduce(downsample))
        height_px, width_px, _ = level.shape
        padded = np.pad(level, ((0, -height_px % frame_px), (0, -width_px % frame_px), (0, 0)))
        frames = padded.reshape(len(padded) // frame_px, frame_px, -1, frame_px, 3).swapaxes(1, 2)
        measures, shared = Dataset(), Dataset()
        measures.PixelSpacing = [spacing_um_px * downsample / 1000] * 2
        shared.PixelMeasuresSequence = [measures]
        image_type = ["ORIGINAL", "NONE"] if downsample == 1 else ["DERIVED", "RESAMPLED"]
        frames = frames.reshape(-1, frame_px, frame_px, 3)
        dataset = make_dicom_dataset(
            frames,
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SeriesInstanceUID=series_uid,
            ImageType=[image_type[0], "PRIMARY", "VOLUME", image_type[1]],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixRows=height_px,
            TotalPixelMatrixColumns=width_px,
            SharedFunctionalGroupsSequence=[shared],
        )
        if edit_dataset:
            edit_dataset(dataset, frames)
        dataset.save_as(directory / f"{series_uid}-{downsample}.dcm", enforce_file_format=True)
    return directory


def compress_frames(syntax, encode_frame, photometric="RGB", **options):
    """An `edit_dataset` for `write_dicom_slide`. `options` go to pydicom's `encapsulate`."""

    def edit_dataset(dataset, frames):
        dataset.PixelData = encapsulate([encode_frame(frame) for frame in frames], **options)
        dataset["PixelData"].VR = "OB"
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PhotometricInterpretation = photometric

    return edit_dataset


def read_level(slide, level_index=0):
    level = slide.levels[level_index]
    return slide.read_region(level_index, 0, 0, level.width_px, level.height_px)


def remove_tiff_tiles(path, page_index, tile_indices):
    """Give tiles of one page a length of zero, in place."""
    with tifffile.TiffFile(path, mode="r+") as file:
        tag = file.pages[page_index].tags["TileByteCounts"]
        tag.overwrite([0 if i in tile_indices else count for i, count in enumerate(tag.value)])


def make_annotation(name, row, column, row_count=1, column_count=1, **properties):
    """A QuPath feature around whole tiles of the layout."""
    corners = [(0, 0), (column_count, 0), (column_count, row_count), (0, row_count), (0, 0)]
    ring = [[(column + x) * SIZE_PX, (row + y) * SIZE_PX] for x, y in corners]
    classification = {"classification": {"name": name, "color": [200, 0, 0]}} if name else {}
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": "annotation"} | classification | properties,
    }


def write_annotations(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
