"""Decodes the instances of a STOW-RS request, and encodes its response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element, SubElement, tostring

from demur_core.errors import (
    BadInput,
    ConflictError,
    DemurError,
    ImageError,
    LimitExceededError,
    sanitize_error,
)
from demur_service.protocols.content_negotiation import DICOM_XML
from demur_service.protocols.dicom.instance_metadata import (
    InstanceMetadata,
    is_dicom,
    read_instance_metadata,
)
from demur_service.protocols.dicom.multipart import split_parts
from demur_service.protocols.dicom.report import COMPREHENSIVE_SR_UID, Report

if TYPE_CHECKING:
    from pydicom import Dataset

_NATIVE_MODEL_NAMESPACE = "http://dicom.nema.org/PS3.19/models/NativeDICOM"
# Failure Reasons of DICOM PS3.18. The first match counts, so subclasses come first.
_FAILURE_REASONS = {
    LimitExceededError: 0xA700,
    ConflictError: 0x0110,
    BadInput: 0xC000,
    DemurError: 0x0110,
}


@dataclass(repr=False, eq=False)
class Instance:
    """One part of a request. Once processed, it has either an error or a report."""

    file: bytes
    metadata: InstanceMetadata | None = None
    error: DemurError | None = None
    report: Report | None = None


def read_instances(body: bytes, boundary: bytes, study_uid: str | None) -> list[Instance]:
    """Return the instances in `body`, with `error` set on the unreadable ones.

    If `study_uid` is given, an instance of another study gets an error too. Raises as
    `split_parts` does.
    """
    instances = [Instance(_add_missing_preamble(part)) for part in split_parts(body, boundary)]
    for instance in instances:
        try:
            instance.metadata = read_instance_metadata(instance.file)
        except ImageError as error:
            instance.error = sanitize_error(error)
        else:
            if study_uid not in (None, instance.metadata.study_uid):
                instance.error = ConflictError(
                    "The instance does not belong to the study in the URL.", code="wrong_study"
                )
    return instances


def _add_missing_preamble(part: bytes) -> bytes:
    """dicomweb-client sends a dataset that was created in memory without the preamble."""
    return bytes(128) + b"DICM" + part if part.startswith(b"\2\0") and not is_dicom(part) else part


def encode_response(instances: Sequence[Instance], media_type: str) -> str:
    """Return the Store Instances Response Module, as DICOM_JSON or DICOM_XML."""
    from pydicom import Dataset

    def build_item(**attributes: Any) -> Dataset:
        dataset = Dataset()
        for keyword, value in attributes.items():
            setattr(dataset, keyword, value)
        return dataset

    # No URL, since no image is stored.
    response = build_item(RetrieveURL=None)
    for instance in instances:
        entry, sequence = build_item(), "OtherFailuresSequence"
        if metadata := instance.metadata:
            entry.ReferencedSOPClassUID = metadata.class_uid
            entry.ReferencedSOPInstanceUID = metadata.instance_uid
            sequence = "FailedSOPSequence" if instance.error else "ReferencedSOPSequence"
        if error := instance.error:
            entry.FailureReason = next(
                reason for base, reason in _FAILURE_REASONS.items() if isinstance(error, base)
            )
            entry.TextValue = error.format_with_code()
        elif report := instance.report:
            entry.RetrieveURL = None
            entry.ReferencedInstanceSequence = [
                build_item(
                    SeriesInstanceUID=report.series_uid,
                    ReferencedSOPClassUID=COMPREHENSIVE_SR_UID,
                    ReferencedSOPInstanceUID=report.instance_uid,
                )
            ]
        response.setdefault(sequence, []).value.append(entry)
    if media_type != DICOM_XML:
        return response.to_json()
    root = Element("NativeDicomModel", {"xmlns": _NATIVE_MODEL_NAMESPACE, "xml:space": "preserve"})
    _append_attributes(root, response)
    document: bytes = tostring(root, "utf-8", xml_declaration=True)
    return document.decode()


def _append_attributes(parent: Element, dataset: Dataset) -> None:
    """Append `dataset` in the Native DICOM Model (PS3.19), for which pydicom has no writer."""
    for element in dataset:
        attributes = {"tag": f"{element.tag:08X}", "vr": element.VR, "keyword": element.keyword}
        child = SubElement(parent, "DicomAttribute", attributes)
        if element.VR == "SQ":
            for number, item in enumerate(element.value, 1):
                _append_attributes(SubElement(child, "Item", number=str(number)), item)
        elif not element.is_empty:
            SubElement(child, "Value", number="1").text = str(element.value)
