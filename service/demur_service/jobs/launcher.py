"""Low-priority subprocesses that end with their worker: the parent's and the child's side."""

import asyncio
import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from demur_core.errors import BadInput, CheckFailed, DemurError, NotCertifiable, sanitize_error
from demur_service.jobs.redacted_logging import configure_redacted_logging, log_redacted_error
from demur_service.jobs.specs import SubprocessSpec

INPUT_ERRORS = (BadInput, CheckFailed, NotCertifiable)
"""Failures that the submitted data cause, and that the operator need not see."""

_NICENESS = 10


@contextlib.asynccontextmanager
async def launch_subprocess(
    module_name: str, spec: SubprocessSpec
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run `python -m module_name`, and kill its process group if it is still running on exit.

    The module must call `initialize_subprocess` to receive `spec`.
    """
    # -P: the working directory must not shadow demur's packages.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module_name, stdin=asyncio.subprocess.PIPE
    )
    try:
        assert process.stdin is not None
        # The pipe stays open: EOF signals to the child that this worker has died.
        process.stdin.write(spec.model_dump_json(exclude_unset=True).encode() + b"\n")
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def initialize_subprocess[Spec: SubprocessSpec](spec_type: type[Spec]) -> Spec:
    """Set up a process that `launch_subprocess` started, and return its spec."""
    os.setpgrp()  # Not a new session, to which Linux's autogroup would give a full CPU share.
    os.nice(_NICENESS)
    gc.freeze()  # Later collections, those at exit included, then skip the imported modules.
    spec = spec_type.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_worker, args=(spec.directory,), daemon=True).start()
    configure_redacted_logging(spec.settings.log_level)
    return spec


def report_failure(error: Exception, spec: SubprocessSpec, **log_fields: str) -> DemurError:
    """Log `error` unless the input caused it, and return an error that the caller may see."""
    if not isinstance(error, INPUT_ERRORS):
        log_redacted_error("a job failed", error, **log_fields)
    sanitized = sanitize_error(error)
    return DemurError(str(sanitized).replace(f"{spec.directory}{os.sep}", ""), code=sanitized.code)


def _exit_with_worker(directory: Path) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # Including this process's children.
