"""Structured logs: one JSON object per line on standard error, with the current request id."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
log = logging.getLogger("demur")


class JsonFormatter(logging.Formatter):
    """Formats a record as JSON. Pass additional fields as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            "request_id": request_id.get(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def configure_logging(level: str) -> None:
    """Log demur's records at `level` and above, and those of libraries at WARNING and above."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
    # These libraries quote invalid input, which may be patient data.
    for name in ("python_multipart", "pydicom", "PIL"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
