from demur_calibration.attempt_log import Attempt, record_attempts
from demur_calibration.fingerprints import ImageFingerprints, compute_fingerprints
from demur_calibration.overlap import DatasetSignature
from demur_service.storage.attempt_log import DatabaseAttemptLog
from demur_service.storage.model_registry import Registry
from tests.support.certified import make_certificate


def count_attempts(database, data_hash, image_hashes=None):
    fingerprints = compute_fingerprints(image_hashes) if image_hashes else None
    attempt = Attempt(key=data_hash, delta=0.02, hash=data_hash, sketch=())
    dataset = DatasetSignature(data_hash, (), fingerprints)
    spent = record_attempts([attempt], dataset, DatabaseAttemptLog(database))
    return spent.attempts, spent.total


def test_repeated_attempt_counts_once_and_imported_policies_count(settings, database, certified):
    data_hash = certified.certificate.data.hash
    assert [count_attempts(database, data_hash) for _ in range(2)] == [(1, 0.02)] * 2
    Registry(database, settings.home).add_certificate(certified.certificate, "me")
    assert count_attempts(database, data_hash) == (3, 0.03)


def test_one_shared_image_accumulates_delta(settings, database, certified):
    assert count_attempts(database, "first", ["a", "b"]) == (1, 0.02)
    assert count_attempts(database, "disjoint", ["c", "d"]) == (1, 0.02)
    assert count_attempts(database, "overlapping", ["b", "e"]) == (2, 0.04)
    assert count_attempts(database, "first", ["a", "b"]) == (2, 0.04)

    fingerprints = ImageFingerprints.from_array(compute_fingerprints(["x", "y"]), True)
    data = certified.certificate.data.model_copy(update={"image_fingerprints": fingerprints})
    imported = make_certificate(certified.model.fingerprint, data=data)
    Registry(database, settings.home).add_certificate(imported, "me")
    assert count_attempts(database, "overlapping the imported", ["y", "z"]) == (3, 0.03)
