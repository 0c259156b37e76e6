"""The exit status of each kind of error."""

from demur_core.errors import CheckFailed, DemurError, NotCertifiable

# The first match applies, so subclasses come first.
EXIT_STATUSES: dict[type[Exception], int] = {
    CheckFailed: 1,
    NotCertifiable: 3,
    DemurError: 2,
    OSError: 2,
}
