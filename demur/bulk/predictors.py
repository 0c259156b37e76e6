"""The two sources of decisions: a model in this process, and a service."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from demur.bulk.checkpoint import ResultSource
from demur_calibration.decision import Decision, decide, validate_certificate_for_model
from demur_calibration.monitoring.drift_test import DriftTest, Observation
from demur_core.errors import BadInput, ConflictError, ImageError
from demur_scoring.images.image import check_byte_count
from demur_service.api.problems import build_problem
from demur_service.schemas.problem import ProblemDocument

if TYPE_CHECKING:
    from demur.bulk.local_scores import CertificateSource, ModelSource
    from demur.client.client import Client
    from demur_scoring.file_scorer import FileScore

Outcome = Decision | ProblemDocument
"""A decision, or the reason why the image could not be read."""


class Predictor[Result](Protocol):
    """Turns the results of `source`, computed or stored, into outcomes.

    Attributes:
        labels: The class names, negative first.
        is_demonstration: Whether the certificate is not for clinical use.
        is_drifted: Whether the outcomes so far show a drift that their guarantee does not state.
    """

    labels: Sequence[str]
    is_demonstration: bool
    is_drifted: bool

    @property
    def source(self) -> ResultSource[Result]: ...

    def get_outcome(self, result: Result) -> Outcome:
        """Return the outcome of `result`. It is called once for each image, in order."""


class LocalPredictor:
    """Applies the service's decision rule in this process, without an audit log."""

    def __init__(
        self,
        model: ModelSource | None,
        certificate: CertificateSource | None,
        policy: str | None,
        device: str,
    ) -> None:
        from demur.bulk.local_scores import LocalScores, load_certificate, load_model
        from demur_scoring.model.artifact import CERTIFICATE_FILE

        model = load_model(model)
        if certificate is None:
            certificate = model.directory / CERTIFICATE_FILE
            if not certificate.exists():
                raise BadInput("give the model's `certificate`, which `demur calibrate` writes")
        self._certificate = validate_certificate_for_model(model, load_certificate(certificate))
        self._policy = self._certificate.resolve_policy_name(policy)
        reference = self._certificate.data.drift_reference
        self._drift_test = DriftTest(reference) if reference else None
        self.labels: Sequence[str] = model.labels
        self.is_demonstration = self._certificate.demonstration
        self.is_drifted = False
        self.source = LocalScores(model, device, self._certificate.ood_check)

    def get_outcome(self, result: FileScore) -> Outcome:
        if self._drift_test and not self.is_drifted:
            self.is_drifted = self._drift_test.observe(Observation(result))
        if result.error:
            return build_problem(result.error)
        return decide(result, self._certificate, self._policy)


class RemotePredictor:
    """Sends images to a service. It is its own ResultSource."""

    def __init__(self, client: Client, url: str, policy: str | None) -> None:
        self._client, self._policy = client, policy
        self._served = client.get_served_certificate()
        self.labels: Sequence[str] = self._served.labels
        self.is_demonstration = self._served.demonstration
        self.is_drifted = False
        self.source = self
        # The statuses are included: an answer is not reused once its guarantee is suspended.
        self.identity = [url, policy, self._served.model_dump()]

    def iter_results(self, files: Iterable[Path | bytes], file_count: int) -> Iterator[Outcome]:
        for batch in batched(files, self._client.get_batch_size(), strict=False):
            problems = [_get_size_problem(file) for file in batch]
            sent = [file for file, problem in zip(batch, problems, strict=True) if not problem]
            outcomes = iter(self._client.predict_batch(sent, policy=self._policy))
            yield from (self._check_certificate(problem or next(outcomes)) for problem in problems)

    def _check_certificate(self, outcome: Outcome) -> Outcome:
        expected_id = self._served.certificate
        if isinstance(outcome, Decision) and outcome.guarantee.certificate != expected_id:
            raise ConflictError(
                f"the service switched from the certificate {expected_id[:12]} to "
                f"{outcome.guarantee.certificate[:12]} during the run. Run it again: "
                "every image is then decided under the new one"
            )
        return outcome

    def encode_result(self, result: Outcome) -> bytes | None:
        is_final = isinstance(result, Decision) and result.guarantee.status == "active"
        return result.model_dump_json().encode() if is_final else None

    def decode_result(self, content: bytes) -> Outcome:
        return Decision.model_validate_json(content)

    def get_outcome(self, result: Outcome) -> Outcome:
        return result


def _get_size_problem(file: Path | bytes) -> ProblemDocument | None:
    """A slide among the images is neither read nor sent, since its request would be refused."""
    try:
        check_byte_count(len(file) if isinstance(file, bytes) else file.stat().st_size)
    except ImageError as error:
        return build_problem(error)
    return None


@contextmanager
def open_predictor(
    model: ModelSource | None,
    certificate: CertificateSource | None,
    policy: str | None,
    device: str,
    url: str | None,
    deployment: str | None,
    key: str | None = None,
) -> Iterator[Predictor[Any]]:
    """Yield the predictor for the arguments of `demur.predict`.

    Raises:
        BadInput: The arguments conflict, or the model, the certificate or the policy is invalid.
        ConnectionError: The service is unreachable.
    """
    if url is None:
        if deployment is not None:
            raise BadInput("`deployment` names a deployment of a service, so it needs `url`")
        yield LocalPredictor(model, certificate, policy, device)
        return
    if model or certificate:
        raise BadInput("with `url`, the service chooses the model and the certificate")
    from demur.client.client import Client

    with Client(url, key, deployment=deployment) as client:
        yield RemotePredictor(client, url, policy)
