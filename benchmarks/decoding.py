"""Milliseconds to decode a tile, compared with Pillow, which must give the same pixels.

    python benchmarks/decoding.py DATA

DATA holds `slides/cmu_small_region.svs`, from which the tiles are cut.
"""

import io
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from demur_scoring.images.decode import decode_image
from demur_scoring.slides.readers.factory import open_slide


def decode_with_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def main(data_directory):
    slide = open_slide(data_directory / "slides" / "cmu_small_region.svs")
    print("| Tile | demur | Pillow |\n| --- | --- | --- |")
    for side_px in (150, 512, 1500):
        for file_format in ("JPEG", "PNG", "TIFF"):
            file = io.BytesIO()
            tile = slide.read_region(0, 1150 - side_px // 2, 1800 - side_px // 2, side_px, side_px)
            Image.fromarray(tile).save(
                file, file_format, **{"JPEG": {"quality": 90}}.get(file_format, {})
            )
            data = file.getvalue()
            np.testing.assert_array_equal(decode_image(data).pixels, decode_with_pillow(data))
            demur_ms, pillow_ms = (
                1000 * min(timeit.repeat(partial(decode, data), number=1, repeat=40))
                for decode in (decode_image, decode_with_pillow)
            )
            print(f"| {side_px} px {file_format} | {demur_ms:.2f} | {pillow_ms:.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
