"""Logging in a process that reads an upload, whose file names and cells may name patients."""

import contextlib
import logging
import os
import sys
import traceback
from pathlib import Path

from demur_service.logging_config import configure_logging, log


def configure_redacted_logging(level: str) -> None:
    """Log demur's own records only. Libraries quote their input, also directly to descriptor 2."""
    # The handler keeps this duplicate, which stays open until the process ends.
    with contextlib.redirect_stderr(os.fdopen(os.dup(sys.stderr.fileno()), "w")):
        configure_logging(level)
    for handler in logging.getLogger().handlers:
        handler.addFilter(logging.Filter(log.name))
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), sys.stderr.fileno())


def log_redacted_error(message: str, error: BaseException, **fields: str) -> None:
    """Log the type, `errno` and stack of `error`, but not its text."""
    details = {
        "error_type": type(error).__qualname__,
        "errno": getattr(error, "errno", None),
        "traceback": "".join(traceback.format_tb(error.__traceback__)),
    }
    log.error(message, extra={"fields": fields | details})
