"""Encodes a decision as a DICOM Structured Report (TID 1500). Slow to import: see `report`.

highdicom takes about 40 ms for a report. It therefore builds one template for each outcome and
guarantee, and each image's attributes are set in a copy whose other elements stay unparsed.
"""

import functools
import re
from datetime import datetime, tzinfo
from importlib.metadata import version
from io import BytesIO

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, config, datadict, dcmread
from pydicom.dataelem import DataElement
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UID, SecondaryCaptureImageStorage

from demur_calibration.decision import Decision
from demur_service.protocols.dicom.instance_metadata import (
    PATIENT_AND_STUDY_KEYWORDS,
    InstanceMetadata,
    derive_uid,
)
from demur_service.protocols.result_fields import (
    CodedField,
    DecisionWithLabels,
    strip_control_characters,
)

SCHEME = "99DEMUR"
LABEL_SCHEME = "99DEMURLABEL"

_VERSION = version("demur")
_DEMONSTRATION_DESCRIPTION = "demur DEMONSTRATION, not for clinical use"
_SERIES_NUMBER = 9001
_MAX_MEANING_CHARACTERS = 64
_CONTAINS = sr.RelationshipTypeValues.CONTAINS
_PLACEHOLDER_UID = "2.25.0"
_PLACEHOLDER_FIELDS = {"id": "blank", "confidence": None, "reference": None}
_ASCII_ONLY_VRS = ("CS", "DA", "TM")
_UTC_OFFSET_PATTERN = re.compile(r"[+-](0[0-9]|1[0-4])[0-5][0-9]")


def encode_report(
    result: DecisionWithLabels, metadata: InstanceMetadata, series_uid: str, instance_uid: str
) -> bytes:
    """Return the report of `result` as a file that refers to the instance of `metadata`."""
    template = result.decision.model_copy(update=_PLACEHOLDER_FIELDS)
    report = dcmread(BytesIO(_build_template(template.model_dump_json(), result.labels)))
    _copy_patient_and_study(report, metadata)
    timestamp = result.decided_at.astimezone(_get_timezone(metadata))
    report.TimezoneOffsetFromUTC = f"{timestamp:%z}"
    report.ContentDate = report.InstanceCreationDate = f"{timestamp:%Y%m%d}"
    report.ContentTime = report.InstanceCreationTime = f"{timestamp:%H%M%S.%f}"
    report.SeriesInstanceUID = series_uid
    report.SOPInstanceUID = report.file_meta.MediaStorageSOPInstanceUID = UID(instance_uid)

    content = report.ContentSequence[-1].ContentSequence[0].ContentSequence
    content[0].TextValue, content[1].UID = result.decision.id, f"{instance_uid}.1"
    _set_referenced_instance(
        next(item for item in content if "ReferencedSOPSequence" in item), metadata
    )
    content.extend(map(_build_content_item, result.get_image_fields()))
    file = BytesIO()
    report.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _get_timezone(metadata: InstanceMetadata) -> tzinfo | None:
    """Return the input's zone, or None for the server's. It also covers the copied StudyTime."""
    offset = metadata.patient_and_study.get("TimezoneOffsetFromUTC", "").strip()
    return datetime.strptime(offset, "%z").tzinfo if _UTC_OFFSET_PATTERN.fullmatch(offset) else None


def _copy_patient_and_study(report: Dataset, metadata: InstanceMetadata) -> None:
    """Copy the input's patient and study into `report`, and list the input as its evidence."""
    [evidence] = report.CurrentRequestedProcedureEvidenceSequence
    report.StudyInstanceUID = evidence.StudyInstanceUID = metadata.study_uid
    [series] = evidence.ReferencedSeriesSequence
    series.SeriesInstanceUID = metadata.series_uid
    _set_referenced_instance(series, metadata)
    # Copied without validation, so that the sender's archive matches the same patient.
    for keyword, text in metadata.patient_and_study.items():
        representation = datadict.dictionary_VR(keyword)
        if text.isascii() or representation not in _ASCII_ONLY_VRS:
            report.add(DataElement(keyword, representation, text, validation_mode=config.IGNORE))


def _set_referenced_instance(dataset: Dataset, metadata: InstanceMetadata) -> None:
    [reference] = dataset.ReferencedSOPSequence
    reference.ReferencedSOPClassUID = metadata.class_uid
    reference.ReferencedSOPInstanceUID = metadata.instance_uid


@functools.lru_cache(maxsize=256)
def _build_template(decision_json: str, labels: tuple[str, str]) -> bytes:
    decision = Decision.model_validate_json(decision_json)
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid("model", decision.model), "demur")
    observer = sr.ObserverContext(codes.DCM.Device, device)
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer),
        procedure_reported=codes.SCT.ImagingProcedure,
        imaging_measurements=[_build_measurement_group(DecisionWithLabels(decision, labels))],
    )
    evidence = Dataset()
    for keyword in PATIENT_AND_STUDY_KEYWORDS:
        setattr(evidence, keyword, None)
    evidence.StudyInstanceUID = evidence.SeriesInstanceUID = evidence.SOPInstanceUID = (
        _PLACEHOLDER_UID
    )
    evidence.SOPClassUID = SecondaryCaptureImageStorage
    is_demonstration = decision.guarantee.demonstration
    report = sr.ComprehensiveSR(
        evidence=[evidence],
        content=content[0],
        series_instance_uid=_PLACEHOLDER_UID,
        series_number=_SERIES_NUMBER,
        sop_instance_uid=_PLACEHOLDER_UID,
        instance_number=1,
        manufacturer="demur",
        software_versions=_VERSION,
        is_complete=True,
        series_description=_DEMONSTRATION_DESCRIPTION if is_demonstration else "demur",
        content_qualification="RESEARCH" if is_demonstration else None,
        specific_character_set="ISO_IR 192",
        coding_schemes=[
            CodingSchemeIdentificationItem(SCHEME, "demur's decisions and guarantees"),
            CodingSchemeIdentificationItem(LABEL_SCHEME, "The labels of demur's model"),
        ],
    )
    file = BytesIO()
    report.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _build_measurement_group(
    result: DecisionWithLabels,
) -> sr.MeasurementsAndQualitativeEvaluations:
    decision = result.decision
    if decision.reason:
        finding = None
        outcome = {
            "decision": _build_code("abstain", "Abstained"),
            "reason": _build_code(decision.reason),
        }
    else:
        finding = _build_code(decision.decision, scheme=LABEL_SCHEME)
        outcome = {"decision": finding}
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(_PLACEHOLDER_UID, decision.id),
        finding_type=finding,
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_build_code(name, name.title()), value)
            for name, value in outcome.items()
        ],
        source_images=[
            sr.SourceImageForMeasurementGroup(SecondaryCaptureImageStorage, _PLACEHOLDER_UID)
        ],
    )
    comment = sr.TextContentItem(codes.DCM.Comment, result.to_text(), _CONTAINS)
    group[0].ContentSequence.extend(
        [comment, *map(_build_content_item, result.get_shared_fields())]
    )
    return group


def _build_content_item(field: CodedField) -> sr.ContentItem:
    name = _build_code(field.code, field.meaning)
    if isinstance(field.value, bool):
        return sr.CodeContentItem(name, codes.SCT.Yes if field.value else codes.SCT.No, _CONTAINS)
    if isinstance(field.value, str):
        return sr.TextContentItem(name, field.value, _CONTAINS)
    return sr.NumContentItem(name, field.value, codes.UCUM.NoUnits, relationship_type=_CONTAINS)


def _build_code(value: str, meaning: str = "", scheme: str = SCHEME) -> Code:
    value = strip_control_characters(value).replace(
        "\\", "/"
    )  # A backslash would split it into two values.
    return Code(value, scheme, (meaning or value)[:_MAX_MEANING_CHARACTERS])
