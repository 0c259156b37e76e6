import tracemalloc

import pytest

from demur_calibration.fingerprints import ImageFingerprints, compute_fingerprints
from demur_service.storage.model_registry import Registry
from tests.support.certified import make_certificate

CERTIFICATE_COUNT = 20


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_certificate_list_is_newest_first_and_includes_later_registrations(settings, database):
    registry, certificates = Registry(database, settings.home), []
    for seed in range(2):
        certificates.insert(0, make_certificate("model", seed=seed))
        Registry(database, settings.home).add_certificate(certificates[0], "test")
        assert [stored.certificate for stored in registry.list_certificates()] == certificates


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_listing_loads_one_certificate_at_a_time_and_only_once(settings, database):
    registry = Registry(database, settings.home)
    fingerprints = compute_fingerprints([str(index) for index in range(20_000)])
    update = {"image_fingerprints": ImageFingerprints.from_array(fingerprints, True)}
    data = make_certificate("model").data.model_copy(update=update)
    for seed in range(CERTIFICATE_COUNT):
        certificate = make_certificate("model", data=data, seed=seed)
        registry.add_certificate(certificate, "test")
    document_bytes = len(certificate.to_json())

    assert measure_peak_bytes(registry.list_certificates) < CERTIFICATE_COUNT / 2 * document_bytes
    assert measure_peak_bytes(registry.list_certificates) < document_bytes / 2
    assert registry.get_certificate(certificate.id) == certificate
