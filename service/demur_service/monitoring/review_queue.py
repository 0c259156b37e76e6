"""Builds the review queue's responses, which never contain the model's answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demur_core.errors import NotFoundError
from demur_service.monitoring.feedback import format_label, get_subgroup_values
from demur_service.monitoring.sampling import CertificateGetter
from demur_service.schemas.monitoring import MonitoringSettings
from demur_service.schemas.reviews import QueuedCase, ReviewQueue
from demur_service.storage import reviews
from demur_service.storage.database import Connection
from demur_service.storage.monitoring_settings import load_settings
from demur_service.storage.reviews import Review


@dataclass(frozen=True)
class QueueReader:
    """Reads queued images as reviewers see them. Both callables take a certificate's id."""

    connection: Connection
    deployment: str | None
    """The only deployment whose images are read, or None for all."""
    get_certificate: CertificateGetter
    get_labels: Callable[[str], tuple[str, str]]

    def list_unlabelled(self, sampled_only: bool, after: int, limit: int) -> ReviewQueue:
        """One page of the queue: at most `limit` images with a sequence above `after`."""
        page = reviews.list_unlabelled(
            self.connection, self.deployment, sampled_only, after, limit + 1
        )
        return ReviewQueue(
            cases=self._build_entries(page[:limit]),
            waiting=reviews.count_unlabelled(self.connection, self.deployment, sampled_only),
            next=page[limit - 1].sequence if len(page) > limit else None,
        )

    def list_labelled_by(self, key_id: str, limit: int) -> list[QueuedCase]:
        """The images whose current label is from `key_id`, most recently labelled first."""
        return self._build_entries(
            reviews.list_labelled_by(self.connection, self.deployment, key_id, limit)
        )

    def list_unknown(self, limit: int) -> list[QueuedCase]:
        """The sampled images that any key has labelled `unknown`, newest first."""
        return self._build_entries(reviews.list_unknown(self.connection, self.deployment, limit))

    def get_entry(self, decision_id: str) -> QueuedCase:
        """One image, labelled or not. Raises NotFoundError if it was never queued."""
        review = reviews.find_review(self.connection, self.deployment, decision_id)
        if review is None:
            detail = "No decision with this id was queued for review."
            raise NotFoundError(detail, code="unknown_decision")
        return self._build_entries([review])[0]

    def _build_entries(self, page: Sequence[Review]) -> list[QueuedCase]:
        settings = load_settings(self.connection)
        return [self._build_entry(review, settings) for review in page]

    def _build_entry(self, review: Review, settings: MonitoringSettings) -> QueuedCase:
        labels, label = self.get_labels(review.certificate), review.label
        subgroup_values = get_subgroup_values(self.get_certificate(review.certificate))
        return QueuedCase(
            id=review.id,
            at=review.at,
            deployment=review.deployment,
            reference=review.reference,
            viewer_url=settings.build_viewer_url(review.reference),
            image_url=f"/v1/reviews/{review.id}/image" if review.has_image else None,
            labels=labels,
            subgroup_columns=tuple(subgroup_values),
            subgroup_values=subgroup_values,
            label=format_label(label.truth, labels) if label else None,
            subgroups=label.subgroups if label else {},
        )
