"""Stores reports for WADO-RS, encrypted so that the database holds no patient identifier."""

import base64
import hmac
from collections.abc import Iterator, Sequence

from demur_service.protocols.dicom.report import Report
from demur_service.storage.blob_store import BlobStore


class EncryptedReportStore:
    """The reports of the API key whose secret is `api_secret`.

    Finding or decrypting a report needs that secret and the study's UID; neither is stored.
    """

    def __init__(self, blob_store: BlobStore, api_secret: str) -> None:
        self._blob_store = blob_store
        # With a prefix, since HMAC replaces a long key by its hash, and that hash is stored.
        self._secret = f"reports {api_secret}".encode()

    def store_reports(self, reports: Sequence[Report]) -> None:
        """Encrypt and store `reports`, until the blob store expires them."""
        from cryptography.fernet import Fernet

        ciphertexts = {}
        for report in reports:
            location = (
                self._derive_namespace(report.study_uid),
                self._derive_name(report.series_uid, report.instance_uid),
            )
            ciphertexts[location] = Fernet(self._derive_encryption_key(report.study_uid)).encrypt(
                report.file
            )
        self._blob_store.put_small_blobs(ciphertexts)

    def find_report_names(
        self, study_uid: str, series_uid: str = "", instance_uid: str = ""
    ) -> list[str]:
        """Return the names of a study's reports, optionally of one series or instance."""
        names = self._blob_store.list_names(self._derive_namespace(study_uid))
        if instance_uid:
            return [name for name in names if name == self._derive_name(series_uid, instance_uid)]
        return [
            name
            for name in names
            if not series_uid or name.startswith(self._derive_name(series_uid))
        ]

    def read_reports(self, study_uid: str, names: Sequence[str]) -> Iterator[bytes]:
        """Yield the decrypted files for `names`, which come from `find_report_names`."""
        from cryptography.fernet import Fernet

        cipher = Fernet(self._derive_encryption_key(study_uid))
        for name in names:
            yield from map(
                cipher.decrypt,
                self._blob_store.iter_chunks(self._derive_namespace(study_uid), name),
            )

    def _derive_namespace(self, study_uid: str) -> str:
        return self._compute_hmac("study", study_uid).hex()

    def _derive_name(self, series_uid: str, instance_uid: str = "") -> str:
        return f"{self._compute_hmac('series', series_uid).hex()}/{instance_uid}"

    def _derive_encryption_key(self, study_uid: str) -> bytes:
        return base64.urlsafe_b64encode(self._compute_hmac("seal", study_uid))

    def _compute_hmac(self, purpose: str, uid: str) -> bytes:
        return hmac.digest(self._secret, f"{purpose} {uid}".encode(), "sha256")
