"""The certificate: versioned, immutable JSON whose id is a hash of its content."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from demur_calibration.confidence_profile import ConfidenceProfile
from demur_calibration.drift_reference import DriftReference
from demur_calibration.fingerprints import ImageFingerprints
from demur_calibration.label_scope import describe_label_scope
from demur_calibration.policy import OpenUnitInterval, Policy, format_policy
from demur_calibration.score_sketch import ScoreSketch
from demur_core.base_model import FrozenModel
from demur_core.constants import LabelScope, MethodName
from demur_core.errors import BadInput, CertificateIntegrityError, format_validation_error
from demur_core.ood_check import OodCheck
from demur_core.score import ConfidenceKindName

FORMAT_VERSION = 1
MAX_CERTIFICATE_BYTES = 8 * 2**20
# Twice what 32 policies of 100 subgroups need. It bounds the memory of validation errors.
_MAX_JSON_ELEMENTS = 50_000

Sketch = tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{10}$")], ...]


class CalibrationData(FrozenModel):
    """A summary of the calibration data, after duplicate images were removed."""

    hash: str
    """SHA-256 of the rows' labels, scores, groups and subgroups, in any row order."""
    cases: PositiveInt
    positives: NonNegativeInt | None
    """Null if only a part of the rows has labels."""
    label_scope: LabelScope = "all"
    """The rows that have labels."""
    units: PositiveInt
    """The number of independent units: groups, or else rows."""
    turned_away: NonNegativeInt
    """Rows without a score, as when an input check rejected the image. They count as abstained."""
    repeats: NonNegativeInt | None = None
    """Rows removed as duplicates of an image. Absent: there were no image hashes to check."""
    withheld: PositiveInt | None = None
    """Further rows, which the threshold search did not see: `ood_check` was fitted on them."""
    training_overlap_checked: bool = False
    """Whether the images were compared with the model's training images."""
    group_column: str | None = None
    subgroup_columns: tuple[str, ...] = ()
    site_column: str | None = Field(None, exclude_if=lambda column: column is None)
    """The column of site names, in a provisional certificate for an unseen site."""
    confidences: ConfidenceProfile | None = None
    """The reference distribution for the traffic indicators."""
    drift_reference: DriftReference | None = None
    """Absent without enough out-of-distribution distances: then no drift test runs."""
    sketch: Sketch = ()
    """Hashes of up to 32 sampled rows, for overlap detection."""
    image_fingerprints: ImageFingerprints | None = None
    """Absent if the table had no image hashes: overlap with other data cannot be ruled out."""
    score_sketch: ScoreSketch | None = None
    """Absent in certificates of release 0.1.0."""


class DeltaSpent(FrozenModel):
    """δ over all policies known to have been tried on this data."""

    total: float
    attempts: PositiveInt
    """Policies tried, this certificate's and refused ones included."""


class Certificate(FrozenModel):
    """Certified policies, with the model, population and calibration data that they apply to."""

    format: Literal[1]
    id: str
    """SHA-256 of the other fields, as compact JSON with sorted keys."""
    policies: Annotated[dict[str, Policy], Field(min_length=1)]
    delta: OpenUnitInterval
    """The δ of each policy; k policies hold jointly at k times this. A provisional policy's own
    `delta` is larger."""
    delta_spent: DeltaSpent
    method: MethodName
    method_revision: PositiveInt
    """Incremented when a release finds other thresholds from the same data."""
    seed: NonNegativeInt
    """The seed of the method's random split."""
    kind: ConfidenceKindName
    unit: str
    population: str
    demonstration: bool
    model: str | None = None
    """The fingerprint of the only model that it may be served with."""
    labels: tuple[str, str]
    """The class names, negative first."""
    tiler: str | None = None
    """The slide tiler that produced the calibration tiles, if any."""
    data: CalibrationData
    ood_check_id: str | None = None
    """The out-of-distribution check that scored the data. Absent: only the pixel checks did."""
    ood_check: OodCheck | None = None
    """That check, unless it is the model's own. It replaces the model's wherever this is served."""

    @model_validator(mode="after")
    def _bind_kind_and_labels_to_policies(self) -> Self:
        for name, policy in self.policies.items():
            self.policies[name] = policy.with_kind(self.kind).with_labels(self.labels)
        return self

    @classmethod
    def issue(cls, **fields: Any) -> Self:
        """Return a certificate with `fields`, the current format and the id of that content."""
        without_id = cls(format=1, id="", **fields)
        return without_id.model_copy(
            update={"id": _compute_content_hash(json.loads(without_id.to_json()))}
        )

    @classmethod
    def parse(cls, content: bytes | str) -> Self:
        """Parse a certificate from JSON.

        Raises:
            CertificateIntegrityError: The id does not match the content.
            BadInput: `content` is too large, or is not a valid certificate.
        """
        if len(content) > MAX_CERTIFICATE_BYTES:
            raise BadInput(f"a certificate is at most {MAX_CERTIFICATE_BYTES:,} bytes")
        encoded = content.encode() if isinstance(content, str) else content
        if sum(map(encoded.count, (b",", b"{", b"["))) > _MAX_JSON_ELEMENTS:
            raise BadInput(f"a certificate has at most {_MAX_JSON_ELEMENTS:,} JSON elements")
        try:
            document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"this is not a certificate, as it is not strict JSON: {error}"
            ) from error
        if not isinstance(document, dict) or not {"id", "policies"} & document.keys():
            raise BadInput("this is not a certificate: it has no id and no policies")
        if document.get("id") != _compute_content_hash(document):
            raise CertificateIntegrityError(
                "the certificate was changed: its id does not match its content"
            )
        if document.get("format") != FORMAT_VERSION:
            raise BadInput(
                f"this release reads format {FORMAT_VERSION}, not {document.get('format')!r}"
            )
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise BadInput(
                f"the certificate is not valid: {format_validation_error(error, max_count=1)}"
            ) from error

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read the certificate at `path`. Raises OSError, or the errors of `parse`."""
        with Path(path).open("rb") as file:
            return cls.parse(file.read(MAX_CERTIFICATE_BYTES + 1))

    def to_json(self) -> str:
        # Writing only the fields that were read or given keeps old ids valid when fields are added.
        """Return the content of the certificate's file."""
        return self.model_dump_json(indent=2, exclude_unset=True) + "\n"

    def save(self, path: Path | str) -> None:
        """Write the certificate to `path`. A previous one there is renamed to `NAME.ID.json`.

        Raises:
            BadInput: `path` is a file that is not a certificate.
        """
        path, content = Path(path), self.to_json().encode()
        if path.is_file() and path.read_bytes() not in (b"", content):
            try:
                previous = self.load(path)
            except BadInput as error:
                raise BadInput(
                    f"{path} is not a certificate and is not overwritten: choose another name"
                ) from error
            path.replace(path.with_stem(f"{path.stem}.{previous.id[:12]}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def __str__(self) -> str:
        return _format_certificate(self)

    @property
    def provisional_notice(self) -> str | None:
        """The caveat of a certificate for an unseen site, or None."""
        return next(
            filter(None, (each.provisional_notice for each in self.policies.values())), None
        )

    def policy(self, name: str | None = None) -> Policy:
        """Return the policy `name`, as `resolve_policy_name` selects it."""
        return self.policies[self.resolve_policy_name(name)]

    def resolve_policy_name(self, name: str | None = None) -> str:
        """Return `name`; if it is None, `default` or the name of the only policy.

        Raises:
            BadInput: The certificate has no such policy.
        """
        name = name or (next(iter(self.policies)) if len(self.policies) == 1 else "default")
        if name not in self.policies:
            raise BadInput(f"name one of the certificate's policies: {', '.join(self.policies)}")
        return name


def _compute_content_hash(document: dict[str, Any]) -> str:
    content = {name: value for name, value in document.items() if name != "id"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # JSON parsers disagree on duplicate keys, so a duplicate could hide an edit from the hash.
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is duplicated")
    return fields


def format_delta_spent(spent: DeltaSpent) -> str:
    """Return the sentence that states the δ of all attempts on overlapping data."""
    attempts = "1 policy has" if spent.attempts == 1 else f"{spent.attempts} policies have"
    return f"{attempts} been tried on this data: the δ spent in all is {spent.total:g}."


def format_ood_check(certificate: Certificate) -> str:
    """Return the sentence that states which out-of-distribution check applies."""
    if certificate.ood_check:
        withheld_count = certificate.data.withheld
        return "An out-of-distribution check for this population applies" + (
            f"; {withheld_count:,} further images were withheld for it." if withheld_count else "."
        )
    if certificate.ood_check_id:
        return "The model's out-of-distribution check, fitted on its training images, applies."
    return (
        "Only the pixel checks apply: there is no out-of-distribution check on the network's "
        "features, so images of another stain or scanner may be answered."
    )


def _format_certificate(certificate: Certificate) -> str:
    data, labels, unit = certificate.data, certificate.labels, certificate.unit
    grouping = "taken as independent" if unit == "image" else f"of {data.units:,} {unit}s"
    label_summary = (
        f"with labels of the {describe_label_scope(data.label_scope)} only"
        if data.positives is None
        else f"{data.positives / data.cases:.1%} {labels[1]}"
    )
    lines = [f"Certificate {certificate.id}"]
    if certificate.demonstration:
        lines.append("A demonstration: not for clinical use.")
    lines += [
        f"Population: {certificate.population}",
        f"Data: {data.cases:,} samples {grouping}, {label_summary}; method {certificate.method}.",
        f"Model: {certificate.model or 'not named, so the service cannot use this certificate'}",
    ]
    if certificate.model:
        lines.append(format_ood_check(certificate))
    if data.turned_away:
        lines.append(f"{data.turned_away:,} rows had no score, and count as abstained.")
    if data.repeats:
        lines.append(f"{data.repeats:,} repeats of an image were left out.")
    if not data.training_overlap_checked:
        unchecked = "repeats or training images" if data.repeats is None else "training images"
        lines.append(f"The data could not be checked for {unchecked}.")
    if not data.drift_reference:
        lines.append("No drift test applies: it needs enough images with a feature distance.")
    for name, policy in certificate.policies.items():
        lines += ["", f"Policy {name}", format_policy(policy, labels)]
    lines.append("")
    if (count := len(certificate.policies)) > 1:
        joint_delta = sum(policy.delta for policy in certificate.policies.values())
        lines.append(f"These {count} policies hold together at δ = {joint_delta:g}.")
    lines.append(format_delta_spent(certificate.delta_spent))
    if data.repeats is None:
        lines.append("Without image hashes, overlap with other attempts' data was not ruled out.")
    lines.append(
        "These are long-run rates in that population. They say nothing of a single image, or of "
        "other patients, stains or scanners."
    )
    return "\n".join(lines)
