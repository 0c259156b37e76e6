"""A certificate's HTML report. Charts need the data, so only the calibration job renders them."""

import html
from typing import TYPE_CHECKING

from demur_calibration.certificate import Certificate
from demur_service.storage.blob_store import BlobStore
from demur_service.storage.database import Database
from demur_service.storage.monitor_runs import get_suspended_policies

if TYPE_CHECKING:
    from demur_calibration.tables.score_table import ScoreTable

_BLOB_NAME = "report.html"
# A report holds only aggregates, so it need not expire as other results do.
_RETENTION_HOURS = 100 * 365 * 24
_SUSPENSION_ALERT = (
    '\n<p class="alert"><b>The policy {} is suspended.</b> The service abstains on every image '
    "under it, and its bounds below are not in force.</p>"
)


def store_report(database: Database, certificate: Certificate, table: ScoreTable) -> None:
    """Render the report with charts of `table`, and store it."""
    page = _render_page(certificate, table)
    BlobStore(database, _RETENTION_HOURS).put_small_blobs({(certificate.id, _BLOB_NAME): page})


def load_report(
    database: Database, blob_store: BlobStore, deployment: str, certificate: Certificate
) -> bytes:
    """Return the stored report, or else one without charts, with the alerts of `deployment`."""
    if _BLOB_NAME in blob_store.list_names(certificate.id):
        page = b"".join(blob_store.iter_chunks(certificate.id, _BLOB_NAME))
    else:
        page = _render_page(certificate)
    with database.read() as connection:
        suspended = get_suspended_policies(connection, deployment, certificate.id)
    alerts = "".join(_SUSPENSION_ALERT.format(html.escape(name)) for name in sorted(suspended))
    # Inserted on each request: a stored page was rendered before any suspension.
    return page.replace(b"<main>", f"<main>{alerts}".encode(), 1)


def _render_page(certificate: Certificate, *tables: ScoreTable) -> bytes:
    from demur_calibration.reporting.html import render_report  # It imports matplotlib.

    return render_report(certificate, tables).encode()
