"""The exception hierarchy. `demur_service.api.problems` alone maps it to HTTP statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pydantic import ValidationError


class DemurError(Exception):
    """An error whose message may be shown to the caller.

    Attributes:
        code: The cause, for programs. Each class has a default.
        retry_after_s: When a retry may succeed; 0 if it would not.
    """

    code = "internal_error"
    retry_after_s = 0

    def __init__(self, message: object, *, code: str = "", retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.retry_after_s = retry_after_s or self.retry_after_s

    def format_with_code(self) -> str:
        """Return `code: message`, for protocols whose errors are a single text."""
        return f"{self.code}: {self}"


class CheckFailed(DemurError):
    """A certificate or an audit log did not pass a check that the user requested."""

    code = "check_failed"


class Infeasibility(Protocol):
    """Why targets cannot be certified. Its `str` is the message; all is computed on demand."""

    def get_certifiable_targets(self) -> list[str] | None: ...

    def estimate_additional_cases(self) -> int | None: ...


class NotCertifiable(DemurError):
    """The data do not support the targets. The message says what would."""

    code = "not_certifiable"

    def __init__(self, report: Infeasibility) -> None:
        super().__init__(report)
        self._report = report

    @property
    def certifiable(self) -> list[str] | None:
        """The nearest targets that pass on the same data, if any do."""
        return self._report.get_certifiable_targets()

    @property
    def more_cases(self) -> int | None:
        """The estimated number of additional rows needed; None if no sample size suffices."""
        return self._report.estimate_additional_cases()


class BadInput(DemurError, ValueError):
    """A table, option, file or request cannot be used; the message names the cause."""

    code = "bad_input"


class UnitRequiredError(BadInput):
    """A bound is to be made or tested, and the unit of independence is not stated."""

    code = "unit_required"


class CertificateIntegrityError(BadInput):
    """A certificate's id does not match its content."""


class MalformedRequestError(BadInput):
    """A request's body cannot be parsed."""

    code = "bad_request"


class UnsupportedMediaTypeError(BadInput):
    """The input is not in a supported format."""


class LimitExceededError(BadInput):
    """The input is over a stated limit of size or count."""


class NotFoundError(BadInput):
    """The named object does not exist, or is not visible to the caller."""


class MethodNotAllowedError(BadInput):
    """The route does not accept the HTTP method."""

    code = "method_not_allowed"


class ConflictError(BadInput):
    """The request conflicts with the current state."""


class IdempotencyKeyReusedError(BadInput):
    """An Idempotency-Key is repeated with another request."""

    code = "idempotency_key_reused"

    def __init__(self) -> None:
        super().__init__("This Idempotency-Key was used before, for a different request.")


class ModelError(BadInput):
    """A model or a checkpoint cannot be read, or does not reproduce its reference logits."""

    code = "bad_model"


class ImageError(BadInput):
    """An image cannot be read. The message holds no file name and no patient data."""

    code = "damaged_image"


class CorruptImageError(ImageError):
    """The format is known, but the content is truncated or invalid."""


class UnsupportedImageError(ImageError, UnsupportedMediaTypeError):
    """The bytes are not in a supported image format."""

    code = "unsupported_image"


class ImageTooLargeError(ImageError, LimitExceededError):
    """The image is over the limit in bytes or in pixels."""

    code = "image_too_large"


class AuthenticationError(DemurError):
    """The API key is missing, unknown, expired or revoked."""


class PermissionDeniedError(DemurError):
    """The API key's role does not allow the request."""


class TooManyRequestsError(DemurError):
    """The caller is over its rate limit, or a queue is full."""

    code = "rate_limited"
    retry_after_s = 1


class QueueFullError(TooManyRequestsError):
    """A bounded queue has no room."""

    code = "queue_full"

    def __init__(self, item_description: str) -> None:
        super().__init__(f"Too many {item_description} are waiting. Try again.")


class MissingExtraError(DemurError):
    """An optional dependency is not installed; the message names its extra."""

    code = "extra_missing"


class DiskFullError(DemurError):
    """Storing the input would use the disk reserve."""

    code = "disk_full"


class UnavailableError(DemurError):
    """The service cannot answer now."""


class StorageUnavailableError(UnavailableError, OSError):
    """The database cannot be read or written now. The message is for the operator alone."""

    code = "storage_unavailable"
    retry_after_s = 1


class InternalError(DemurError):
    """Replaces an unexpected exception, whose message may hold patient data."""

    def __init__(self) -> None:
        super().__init__("An unexpected error; the service's log has its cause.")


def sanitize_error(error: BaseException) -> DemurError:
    """Return `error` if a remote caller may see its message, else a replacement."""
    if isinstance(error, OSError):
        return StorageUnavailableError(
            "The database or the disk is unavailable. Nothing is answered without a record."
        )
    return error if isinstance(error, DemurError) else InternalError()


def format_validation_error(error: ValidationError, max_count: int | None = None) -> str:
    """Return the first `max_count` (default: all) failures as `field: message`, on one line."""
    failures = (
        (".".join(map(str, failure["loc"])), failure["msg"].removeprefix("Value error, "))
        for failure in error.errors()[:max_count]
    )
    return "; ".join(": ".join(filter(None, failure)) for failure in failures)


@contextmanager
def translate_validation_error(subject: str) -> Iterator[None]:
    """Raise a pydantic ValidationError as a ModelError about `subject`."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        raise ModelError(f"invalid {subject}: {format_validation_error(error)}") from error
