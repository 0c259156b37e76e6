"""Converts queued images to PNG without metadata, and stores them for reviewers."""

import asyncio
import io
from collections.abc import Callable, Mapping

from starlette.requests import ClientDisconnect

from demur_core.errors import DemurError, UnavailableError
from demur_scoring.images.decode import decode_image, read_header
from demur_scoring.images.header import MAX_SMALL_IMAGE_PIXELS
from demur_service.fair_executor import FairScheduler, KeyActivity, Workload
from demur_service.logging_config import log
from demur_service.storage.database import Database
from demur_service.storage.review_images import insert_image

MAX_STORED_SIDE_PX = 1024
"""Larger images are downscaled, which bounds a stored PNG at about 3 MiB."""

# Its own threads and pixel budget, so that retention never queues ahead of scoring.
_LARGE_IMAGE_SCHEDULER = FairScheduler("review-image", 2, KeyActivity())


async def store_images(database: Database, images: Mapping[str, bytes]) -> None:
    """Store image files by their decisions' ids.

    The decisions are recorded already, so an image that cannot be decoded or stored, or that
    would use the disk reserve, is logged and skipped.
    """
    for decision_id, image in images.items():
        try:
            database.check_disk_reserve(0)  # Before the cost of decoding.
            png = await run_decoder(_encode_png, image)
            await asyncio.to_thread(insert_image, database, decision_id, png)
        except (OSError, DemurError) as error:
            log.error("the image of decision %s was not stored for review: %s", decision_id, error)


async def run_decoder(convert: Callable[[bytes], bytes], image: bytes) -> bytes:
    """Return `convert(image)` from a thread. Large images are scheduled fairly between keys.

    Raises:
        ImageError: `image` cannot be decoded.
        UnavailableError: `image` is large, and its sender disconnected before its turn.
    """
    pixel_count = (await asyncio.to_thread(read_header, image)).stored_pixel_count
    if pixel_count <= MAX_SMALL_IMAGE_PIXELS:
        return await asyncio.to_thread(convert, image)
    workload: Workload[bytes, bytes] = Workload(
        lambda batch: list(map(convert, batch)), get_pixel_count=lambda _: pixel_count
    )
    try:
        [converted] = await _LARGE_IMAGE_SCHEDULER.map_items(workload, [image])
    except ClientDisconnect:
        raise UnavailableError("the client disconnected before the image was decoded") from None
    return converted


def _encode_png(image: bytes) -> bytes:
    """The decoded pixels, without the file's metadata, in a format that any browser shows."""
    pixels, file = decode_image(image).to_display_image(), io.BytesIO()
    pixels.thumbnail((MAX_STORED_SIDE_PX, MAX_STORED_SIDE_PX))
    pixels.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
