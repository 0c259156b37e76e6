"""Detection of a usable CUDA device, and the reason if there is none."""

import ctypes
from pathlib import Path

from demur_core.errors import MissingExtraError
from demur_core.extras import require_extra

_DRIVER_LIBRARY = "libcuda.so.1"
_PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CLASS_PREFIX = "0x03"
_MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}


def has_nvidia_gpu() -> bool:
    """Return whether the PCI bus has an NVIDIA GPU, usable or not."""
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR_ID
        and (device / "class").read_text().startswith(_DISPLAY_CLASS_PREFIX)
        for device in _PCI_DEVICES_DIRECTORY.glob("*")
    )


def get_cuda_unavailable_reason() -> str | None:
    """Return why no GPU is usable, or None if one is. Without a driver, torch is not imported."""
    driver_cuda_major = _get_driver_cuda_major()
    if driver_cuda_major is None:
        return "no NVIDIA GPU driver was found (a container needs `--gpus`)"
    try:
        require_extra("torch")
    except MissingExtraError as error:
        return str(error).removesuffix(".")
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    torch_cuda_major = int(torch.version.cuda.partition(".")[0])
    if driver_cuda_major < torch_cuda_major:
        min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(torch_cuda_major)
        return (
            f"the NVIDIA driver supports CUDA {driver_cuda_major}, but torch was built for CUDA "
            f"{torch_cuda_major} and needs "
            + (f"driver {min_driver} or later" if min_driver else "a newer driver")
        )
    if not torch.cuda.is_available():
        return "torch finds no GPU (see `nvidia-smi` and CUDA_VISIBLE_DEVICES)"
    return None


def _get_driver_cuda_major() -> int | None:
    """Return the newest major CUDA version that the driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
