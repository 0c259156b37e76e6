import itertools

import pytest
from pydicom.uid import generate_uid

from tests.support.images import make_dicom_dataset
from tests.support.models import make_tile_pixels

_SEEDS = itertools.count()


@pytest.fixture
def make_instance():
    """A factory of DICOM instances in one study. Each patient identifier contains `Secret`."""
    study = {
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Secret^Zoë",
        "PatientID": "Secret-17",
        "AccessionNumber": "Secret-acc",
    }
    return lambda blueness, **elements: make_dicom_dataset(
        make_tile_pixels(blueness, next(_SEEDS)), **study | elements
    )
