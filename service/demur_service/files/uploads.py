"""Storing an upload in its job's directory."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from pathlib import Path

from demur_core.errors import BadInput
from demur_service.files.disk_reserve import check_upload_quota
from demur_service.limits import MIB

# A request's body, or a spooled form file on the same file system as the job's directory.
type Upload = AsyncIterable[bytes] | Path


async def save_upload(upload: Upload, path: Path) -> str:
    """Store `upload` at `path`, which is directly in a locked directory, and return its SHA-256.

    Raises:
        BadInput: The upload is empty.
        DiskFullError: It would exceed its key's disk quota.
    """
    if isinstance(upload, Path):
        sha256 = await asyncio.to_thread(_move_file, upload, path)
    else:
        sha256 = await _write_chunks(upload, path)
    if sha256 == hashlib.sha256().hexdigest():
        raise BadInput("The upload is empty.")
    return sha256


def _move_file(source: Path, path: Path) -> str:
    with source.rename(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def _write_chunks(chunks: AsyncIterable[bytes], path: Path) -> str:
    digest, buffer = hashlib.sha256(), bytearray()

    def flush_buffer() -> None:
        check_upload_quota(path.parent, len(buffer))
        digest.update(buffer)
        file.write(buffer)
        buffer.clear()

    with path.open("wb") as file:
        async for chunk in chunks:
            buffer.extend(chunk)
            if len(buffer) >= MIB:
                await asyncio.to_thread(flush_buffer)
        await asyncio.to_thread(flush_buffer)
    return digest.hexdigest()
