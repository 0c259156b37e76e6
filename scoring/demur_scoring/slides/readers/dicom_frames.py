"""Random access to the frames of a DICOM file, without loading its pixel data."""

import itertools
import os
import struct
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from pydicom import dcmread, uid
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info
from pydicom.pixels.utils import get_expected_length

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.dicom_codecs import check_pixel_format, is_frame_start

_PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"
_ITEM_HEADER_BYTES = 8
_TRUNCATED_MESSAGE = "the slide is truncated: some of its frames are missing"


class DicomFrameReader:
    """An open DICOM file: its `dataset` without the pixel data, and its frames. Thread-safe."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, Lock()
        self.dataset = dcmread(file, stop_before_pixels=True)
        check_pixel_format(self.dataset)
        self.frame_count = int(self.dataset.get("NumberOfFrames") or 1)
        syntax = self.dataset.file_meta.TransferSyntaxUID
        if not syntax.is_little_endian:
            raise UnsupportedImageError("a DICOM slide in big-endian byte order is not supported")
        if not file.read(8 if syntax.is_implicit_VR else 12).startswith(_PIXEL_DATA_TAG):
            raise CorruptImageError(_TRUNCATED_MESSAGE)
        self._data_offset = file.tell()
        self._fragments = self._index_fragments() if syntax.is_encapsulated else None
        data_bytes = get_expected_length(self.dataset)
        self._frame_bytes = data_bytes // self.frame_count
        if self._fragments is None:
            end_offset = self._data_offset + data_bytes
        else:
            end_offset = sum(self._fragments[-1][-1])
        if end_offset > file.seek(0, os.SEEK_END):
            raise CorruptImageError(_TRUNCATED_MESSAGE)

    def read_frame(self, index: int) -> bytes:
        """Return a frame's bytes, still compressed."""
        if self._fragments is None:
            return self._read(self._data_offset + index * self._frame_bytes, self._frame_bytes)
        return b"".join(itertools.starmap(self._read, self._fragments[index]))

    def _read(self, offset: int, size_bytes: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size_bytes)

    def _index_fragments(self) -> list[list[tuple[int, int]]]:
        """The offset and length of each frame's fragments. Offset tables overflow at 4 GiB."""
        parse_basic_offsets(self._file)
        fragment_count, item_offsets = parse_fragments(self._file)
        frames: list[list[tuple[int, int]]] = []
        for offset in item_offsets:
            length, start = struct.unpack("<4xI8s", self._read(offset, 16).ljust(16, b"\0"))
            if fragment_count == self.frame_count or is_frame_start(start):
                frames.append([])
            frames[-1].append((offset + _ITEM_HEADER_BYTES, length))
        if len(frames) != self.frame_count:
            raise CorruptImageError(_TRUNCATED_MESSAGE)
        return frames


def is_slide_instance(path: Path) -> bool:
    """Whether a file is a DICOM whole-slide image, from its file meta information alone."""
    try:
        meta = read_file_meta_info(path)
    except InvalidDicomError, PermissionError:
        return False
    is_deflated = meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
    sop_class = meta.get("MediaStorageSOPClassUID")
    return sop_class == uid.VLWholeSlideMicroscopyImageStorage and not is_deflated
