import pytest

from demur_core.errors import StorageUnavailableError
from demur_service.storage.writer_lock import acquire_writer_lock


def test_writer_lock_times_out_when_held(tmp_path):
    with (
        acquire_writer_lock(tmp_path, 1),
        pytest.raises(StorageUnavailableError),
        acquire_writer_lock(tmp_path, 0.05),
    ):
        pass
    with acquire_writer_lock(tmp_path, 0):
        pass
