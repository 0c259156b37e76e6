"""DICOM UIDs, and the identifiers of an input instance, which only its sender gets back."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO

from demur_core.errors import CorruptImageError, ImageError, UnsupportedImageError
from demur_core.extras import format_install_hint

UID_PATTERN = r"^[0-9.]{1,64}$"
# Copied into a report, so that an archive assigns it to the same patient and study.
PATIENT_AND_STUDY_KEYWORDS = (
    "PatientName",
    "PatientID",
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "StudyDescription",
    "ReferringPhysicianName",
    "TimezoneOffsetFromUTC",
)
_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_MAX_VALUE_CHARACTERS = 1024


@dataclass(frozen=True, repr=False)
class InstanceMetadata:
    """The identifiers of an instance. It has no repr, which keeps them out of logs."""

    study_uid: str
    series_uid: str
    class_uid: str
    instance_uid: str
    patient_and_study: Mapping[str, str]

    def get_uid(self, level: str) -> str:
        """Return the UID at `level`: `study`, `series` or `instance`."""
        uids = {"study": self.study_uid, "series": self.series_uid, "instance": self.instance_uid}
        return uids[level]

    @property
    def patient_identifier(self) -> str | None:
        """The PatientID, with its issuer, if any, in HL7 CX format."""
        patient_id, issuer = map(self.patient_and_study.get, ("PatientID", "IssuerOfPatientID"))
        return f"{patient_id}^^^{issuer}" if patient_id and issuer else patient_id


def derive_uid(*names: str) -> str:
    """Return a UID determined by `names`. The root 2.25 needs no registration (PS3.5 B.2)."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ' '.join(['demur', *names])).int}"


def is_dicom(data: bytes) -> bool:
    """Return whether `data` has the prefix of a DICOM file."""
    return data[128:132] == b"DICM"


def read_instance_metadata(data: bytes) -> InstanceMetadata:
    """Return the identifiers in the DICOM file `data`.

    Raises:
        ImageError: It is not DICOM, or an identifier is invalid. The message quotes no value.
    """
    if not is_dicom(data):
        raise UnsupportedImageError("a DICOM report needs a DICOM file as its input")
    try:
        values = _read_attributes(data)
    except ImportError as error:
        raise UnsupportedImageError(
            f"reading DICOM needs {format_install_hint('dicom')}"
        ) from error
    except ImageError:
        raise
    except Exception:  # pydicom raises errors of every type, and they quote the file.
        raise CorruptImageError("the DICOM file is truncated or corrupt") from None
    for keyword in _UID_KEYWORDS:
        if not re.fullmatch(UID_PATTERN, values.get(keyword, "")):
            raise CorruptImageError(f"the DICOM file has no valid {keyword}")
    for keyword, value in values.items():
        if len(value) > _MAX_VALUE_CHARACTERS:
            raise CorruptImageError(f"the DICOM file's {keyword} is too long")
    study_uid, series_uid, class_uid, instance_uid = map(values.pop, _UID_KEYWORDS)
    return InstanceMetadata(study_uid, series_uid, class_uid, instance_uid, values)


def _read_attributes(data: bytes) -> dict[str, str]:
    from pydicom import dcmread

    from demur_scoring.images.formats.dicom import check_inflated_size

    check_inflated_size(data)
    keywords = [*_UID_KEYWORDS, *PATIENT_AND_STUDY_KEYWORDS]
    header = dcmread(BytesIO(data), stop_before_pixels=True, specific_tags=keywords)
    elements = (header[keyword] for keyword in keywords if header.get(keyword))
    return {
        element.keyword: "\\".join(map(str, element.value if element.VM > 1 else [element.value]))
        for element in elements
    }
