import sys

import pytest
import torch

from demur_core.extras import format_install_hint, require_extra
from demur_scoring.engines import cuda_support
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
from demur_service.server.main import check_device


@pytest.mark.parametrize(
    ("driver_cuda_major", "torch_cuda", "is_available", "expected"),
    [
        (None, "13.0", False, "no NVIDIA GPU driver"),
        (12, "13.0", False, "needs driver 580 or later"),
        (13, "99.0", False, "needs a newer driver"),
        (13, None, False, "built without CUDA"),
        (13, "13.0", False, "torch finds no GPU"),
        (13, "12.8", True, None),
    ],
)
def test_cuda_unavailable_reason_names_cause(
    monkeypatch, driver_cuda_major, torch_cuda, is_available, expected
):
    monkeypatch.setattr(cuda_support, "_get_driver_cuda_major", lambda: driver_cuda_major)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    reason = cuda_support.get_cuda_unavailable_reason()
    assert expected in reason if expected else reason is None


@pytest.mark.parametrize(
    ("vendor", "device_class", "device", "expected"),
    [
        ("0x10de", "0x030200", "auto", f"demur lacks torch; {format_install_hint('torch')}"),
        ("0x10de", "0x030200", "cpu", None),
        ("0x10de", "0x020000", "auto", None),
        ("0x8086", "0x030000", "auto", None),
    ],
)
def test_check_device_reports_unused_gpu(
    tmp_path, monkeypatch, vendor, device_class, device, expected
):
    pci_device = tmp_path / "pci" / "0000:01:00.0"
    pci_device.mkdir(parents=True)
    (pci_device / "vendor").write_text(f"{vendor}\n")
    (pci_device / "class").write_text(f"{device_class}\n")
    monkeypatch.setattr(cuda_support, "_PCI_DEVICES_DIRECTORY", pci_device.parent)
    monkeypatch.setattr(cuda_support, "_get_driver_cuda_major", lambda: 13)
    monkeypatch.setitem(sys.modules, "torch", None)
    require_extra.cache_clear()
    assert check_device(Model.load(BUNDLED_MODEL_DIRECTORY), device) == ("cpu", False, expected)
