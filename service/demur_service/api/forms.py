"""Multipart forms, parsed within bounds on memory and disk."""

import asyncio
import io
from collections.abc import AsyncIterator, Buffer, Collection
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from demur_core.errors import BadInput, LimitExceededError, UnsupportedMediaTypeError
from demur_service.api.dependencies import get_caller, get_header, get_runtime
from demur_service.files.disk_reserve import check_upload_quota
from demur_service.files.temporary import create_locked_directory
from demur_service.limits import MAX_BATCH_BYTES, MAX_FORM_FIELDS

BINARY_SCHEMA = {"type": "string", "format": "binary"}

# Text fields and part headers stay in memory. A file adds its name, `reference` and `group`.
_MAX_TEXT_BYTES = 256 * 1024
_MAX_TEXT_BYTES_PER_FILE = 4 * 1024


@dataclass(frozen=True)
class FormFields:
    """The names that a route accepts: `single` at most once, `repeatable` any number of times."""

    single: Collection[str] = ()
    repeatable: Collection[str] = ()


class _SpoolFile(io.FileIO):
    """A file whose writes respect the disk reserve and the key's quota."""

    def write(self, data: Buffer, /) -> int:
        remaining = memoryview(data)
        size_bytes = len(remaining)
        check_upload_quota(Path(self.name).parent, size_bytes)
        while remaining:  # A raw write may be partial.
            remaining = remaining[super().write(remaining) :]
        return size_bytes


class _BoundedMultiPartParser(MultiPartParser):
    """Starlette's parser, which by itself bounds neither the sum of the fields nor the disk."""

    spool_max_size = MAX_BATCH_BYTES

    def __init__(
        self,
        request: Request,
        max_files: int,
        fields: FormFields,
        spool_directory: Path | None,
        cleanup: ExitStack,
    ) -> None:
        super().__init__(
            request.headers, request.stream(), max_files=max_files, max_fields=MAX_FORM_FIELDS
        )
        self.is_complete = False
        self._fields = fields
        self._spool_directory = spool_directory
        self._cleanup = cleanup
        self._seen_names: set[str] = set()
        self._text_bytes = 0
        self.max_part_size = _MAX_TEXT_BYTES + max_files * _MAX_TEXT_BYTES_PER_FILE

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._count_text_bytes(end - start)
        super().on_header_field(data, start, end)

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._count_text_bytes(end - start)
        super().on_header_value(data, start, end)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._count_text_bytes(end - start)
        super().on_part_data(data, start, end)

    def on_headers_finished(self) -> None:
        try:
            super().on_headers_finished()
        finally:
            # Also after "Too many files": a repeated name is the more exact cause.
            if name := self._current_part.field_name:
                self._check_name(name)
        upload = self._current_part.file
        if upload and self._spool_directory:
            upload.file.close()
            file = _SpoolFile(self._spool_directory / str(self._current_files), "x+")
            self._current_part.file = UploadFile(
                cast(BinaryIO, self._cleanup.enter_context(file)), size=0, headers=upload.headers
            )

    def on_end(self) -> None:
        # Starlette drops a truncated last part without an error.
        self.is_complete = True

    def _count_text_bytes(self, size_bytes: int) -> None:
        self._text_bytes += size_bytes
        if self._text_bytes > self.max_part_size:
            detail = f"The form's text fields and headers exceed {self.max_part_size // 1024} KiB."
            raise LimitExceededError(
                f"{detail} Send a file like curl's `-F NAME=@PATH`.", code="bad_form"
            )

    def _check_name(self, name: str) -> None:
        if name in self._fields.repeatable:
            return
        if name not in self._fields.single:
            expected = ", ".join(sorted({*self._fields.single, *self._fields.repeatable}))
            detail = f"The form field {name[:64]!r} is unknown. This route takes: {expected}."
            raise BadInput(detail, code="bad_form")
        if name in self._seen_names:
            raise BadInput(f"`{name}` is given more than once.", code="bad_form")
        self._seen_names.add(name)


def is_form(request: Request) -> bool:
    """Return whether the request's body is `multipart/form-data`."""
    return get_header(request, b"content-type").lower().startswith("multipart/form-data")


@asynccontextmanager
async def read_form(
    request: Request, max_files: int, in_memory: bool = False, *, fields: FormFields
) -> AsyncIterator[FormData]:
    """Parse the request's body. Its files are closed and deleted when the context exits.

    Args:
        request: A `multipart/form-data` request.
        max_files: The maximum number of file parts.
        in_memory: Keep the files off the disk. Otherwise they are spooled in the service's home.
        fields: The accepted field names.

    Raises:
        BadInput: The body is not a form, is malformed or over a limit, or has an unknown or
            repeated field.
        DiskFullError: Spooling would use the disk reserve or exceed the key's quota.
    """
    if not is_form(request):
        raise UnsupportedMediaTypeError("Send a form, as `multipart/form-data`.", code="not_a_form")
    async with AsyncExitStack() as stack:
        cleanup, spool_directory = ExitStack(), None
        if not in_memory:
            # In a thread: deleting a file of gigabytes would block the event loop.
            stack.push_async_callback(asyncio.to_thread, cleanup.close)
            parent = (await get_runtime(request)).settings.upload_directory
            key_id = (await get_caller(request)).id
            spool_directory = cleanup.enter_context(create_locked_directory(parent, owner=key_id))
        parser = _BoundedMultiPartParser(request, max_files, fields, spool_directory, cleanup)
        try:
            form = await parser.parse()
        except MultiPartException as error:
            error_type = LimitExceededError if error.message.startswith("Too many") else BadInput
            raise error_type(error.message, code="bad_form") from error
        stack.push_async_callback(form.close)
        if not parser.is_complete:
            raise BadInput("The form ends before its closing boundary.", code="bad_form")
        yield form


def get_uploads(form: FormData, name: str) -> list[UploadFile]:
    """Return the files of field `name`. Raises BadInput if it is missing or holds text."""
    values = form.getlist(name)
    uploads = [value for value in values if isinstance(value, UploadFile)]
    if not uploads or len(uploads) < len(values):
        detail = f"Send the field `{name}` as a file, like curl's `-F {name}=@PATH`."
        raise BadInput(detail, code="bad_form")
    return uploads


def get_spooled_path(form: FormData, name: str) -> Path:
    """Return the path of the one file of field `name`. The form must not be `in_memory`."""
    [upload] = get_uploads(form, name)
    return Path(upload.file.name)
