"""The append-only file of results from which an interrupted run resumes.

Its first line is a digest of everything but the image that determines a result. Every other line is
`CRC32 KEY JSON`, where the key identifies one version of one file. It holds no path and no pixels.
"""

import fcntl
import hashlib
import json
import os
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from demur.bulk.inputs import ImageInput, compute_file_key
from demur_core.errors import ConflictError

_CRC_LENGTH = 8


class ResultSource[Result](Protocol):
    """Computes one result for each image file, and serialises it."""

    @property
    def identity(self) -> object:
        """JSON-serialisable: a stored result is reused only while this is unchanged."""

    def iter_results(self, files: Iterable[Path | bytes], file_count: int) -> Iterator[Result]:
        """Yield the results in order, and read `files` lazily. `file_count` is an estimate."""

    def encode_result(self, result: Result) -> bytes | None:
        """Return one line of JSON, or None for a result that must be computed again."""

    def decode_result(self, content: bytes) -> Result: ...


class _PendingInput(NamedTuple):
    path: str | None
    key: bytes
    offset: int | None
    """Where its result is stored, if an earlier run computed it."""


class Checkpoint[Result]:
    """Results from `source`, or from `file` where an earlier run stored them.

    Attributes:
        stored_count: The number of results in the file.
        resumed_count: The number of results that were read instead of computed.
    """

    def __init__(self, source: ResultSource[Result], file: BinaryIO | None) -> None:
        self._source, self._file = source, file
        self._offset_by_key = _load_index(file, source.identity) if file else {}
        self.stored_count, self.resumed_count = len(self._offset_by_key), 0

    def iter_results(
        self,
        inputs: Iterable[ImageInput],
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Generator[tuple[str | None, Result]]:
        """Yield the path and the result of each input, in order. Each is stored before that."""
        total_count = len(inputs) if isinstance(inputs, list) else 0
        for done_count, item in enumerate(self._merge_results(inputs, total_count), 1):
            yield item
            if on_progress:
                on_progress(done_count, total_count)

    def _merge_results(
        self, inputs: Iterable[ImageInput], total_count: int
    ) -> Iterator[tuple[str | None, Result]]:
        pending: deque[_PendingInput] = deque()

        def iter_missing_files() -> Iterator[Path | bytes]:
            for image in inputs:
                # The key precedes the read, so a file that changes in between is not reused.
                file = image.to_file()
                key = compute_file_key(file) if self._file else b""
                pending.append(_PendingInput(image.path, key, self._offset_by_key.get(key)))
                if key not in self._offset_by_key:
                    yield file

        def iter_stored_results() -> Iterator[tuple[str | None, Result]]:
            while pending and (offset := pending[0].offset) is not None:
                yield pending.popleft().path, self._read_result(offset)

        missing_count = max(0, total_count - self.stored_count)
        for result in self._source.iter_results(iter_missing_files(), missing_count):
            yield from iter_stored_results()
            path, key, _ = pending.popleft()
            self._append_result(key, result)
            yield path, result
        yield from iter_stored_results()

    def _read_result(self, offset: int) -> Result:
        assert self._file
        self._file.seek(offset)
        self.resumed_count += 1
        return self._source.decode_result(self._file.readline().split(b" ", 2)[2])

    def _append_result(self, key: bytes, result: Result) -> None:
        if self._file and (content := self._source.encode_result(result)):
            record = b"%b %b\n" % (key.hex().encode(), content)
            self._file.write(b"%b %b" % (_compute_crc(record), record))
            self._file.flush()
            self.stored_count += 1


def get_checkpoint_path(output_path: Path) -> Path:
    """Return a hidden path beside `output_path`, which directory listings therefore skip."""
    return output_path.with_name(f".{output_path.name}.checkpoint")


@contextmanager
def open_checkpoint[Result](
    source: ResultSource[Result], output_path: Path | None
) -> Iterator[Checkpoint[Result]]:
    """Yield the checkpoint of `output_path`, and delete it once the block has written that table.

    Nothing is stored without an `output_path`, or for a device such as /dev/stdout.

    Raises:
        ConflictError: Another process is writing `output_path`.
    """
    if output_path is None or (output_path.exists() and not output_path.is_file()):
        yield Checkpoint(source, None)
        return
    path = get_checkpoint_path(output_path.resolve())
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", opener=_open_private_file) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"another run is writing {output_path}") from None
        checkpoint, is_complete = Checkpoint(source, file), False
        try:
            yield checkpoint
            is_complete = True
        finally:
            if is_complete or not checkpoint.stored_count:
                path.unlink(missing_ok=True)


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _compute_crc(record: bytes) -> bytes:
    return b"%08x" % zlib.crc32(record)


def _load_index(file: BinaryIO, identity: object) -> dict[bytes, int]:
    """Return each record's offset, and truncate the file at the first line that is invalid."""
    digest = hashlib.sha256(json.dumps([version("demur"), identity], sort_keys=True).encode())
    header = f"demur checkpoint {digest.hexdigest()}\n".encode()
    file.seek(0)
    if file.read(len(header)) != header:
        file.truncate(0)
        file.write(header)
        file.flush()
        return {}
    offset_by_key, offset = {}, len(header)
    for line in file:
        record = line[_CRC_LENGTH + 1 :]
        if not record or line[:_CRC_LENGTH] != _compute_crc(record):
            break
        offset_by_key[bytes.fromhex(record.partition(b" ")[0].decode())] = offset
        offset += len(line)
    file.truncate(offset)
    return offset_by_key
