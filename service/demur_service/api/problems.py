"""The only mapping from exceptions to HTTP statuses."""

from http import HTTPStatus

from demur_core import errors
from demur_service.schemas.problem import ProblemDocument

_STATUS_BY_ERROR: dict[type[Exception], HTTPStatus] = {
    errors.MalformedRequestError: HTTPStatus.BAD_REQUEST,
    errors.AuthenticationError: HTTPStatus.UNAUTHORIZED,
    errors.PermissionDeniedError: HTTPStatus.FORBIDDEN,
    errors.NotFoundError: HTTPStatus.NOT_FOUND,
    errors.MethodNotAllowedError: HTTPStatus.METHOD_NOT_ALLOWED,
    errors.ConflictError: HTTPStatus.CONFLICT,
    errors.LimitExceededError: HTTPStatus.CONTENT_TOO_LARGE,
    errors.UnsupportedMediaTypeError: HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    errors.BadInput: HTTPStatus.UNPROCESSABLE_CONTENT,
    errors.CheckFailed: HTTPStatus.UNPROCESSABLE_CONTENT,
    errors.NotCertifiable: HTTPStatus.UNPROCESSABLE_CONTENT,
    errors.TooManyRequestsError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.DemurError: HTTPStatus.INTERNAL_SERVER_ERROR,
    errors.MissingExtraError: HTTPStatus.NOT_IMPLEMENTED,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DiskFullError: HTTPStatus.INSUFFICIENT_STORAGE,
}


def get_http_status(error: errors.DemurError) -> HTTPStatus:
    """Return the status of the nearest listed base class of `error`."""
    return next(_STATUS_BY_ERROR[base] for base in type(error).__mro__ if base in _STATUS_BY_ERROR)


def build_problem(error: errors.DemurError) -> ProblemDocument:
    """Return `error` as a problem document. Pass it through `sanitize_error` first."""
    status = get_http_status(error)
    return ProblemDocument(title=status.phrase, status=status, code=error.code, detail=str(error))
