"""Builds Structured Reports. Importable without the `dicom` extra."""

from dataclasses import dataclass

from demur_service.protocols.dicom.instance_metadata import InstanceMetadata, derive_uid
from demur_service.protocols.result_fields import DecisionWithLabels

COMPREHENSIVE_SR_UID = "1.2.840.10008.5.1.4.1.1.88.33"


@dataclass(frozen=True, repr=False)
class Report:
    """An encoded Structured Report, with its UIDs."""

    study_uid: str
    series_uid: str
    instance_uid: str
    file: bytes


def build_report(result: DecisionWithLabels, metadata: InstanceMetadata) -> Report:
    """Return the report of `result`, in one series for each input series and certificate."""
    from demur_service.protocols.dicom.sr_encoder import encode_report

    decision = result.decision
    series_uid = derive_uid("series", metadata.series_uid, decision.guarantee.certificate)
    instance_uid = derive_uid("decision", decision.id)
    file = encode_report(result, metadata, series_uid, instance_uid)
    return Report(metadata.study_uid, series_uid, instance_uid, file)
