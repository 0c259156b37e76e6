"""Optional dependencies, detected without the cost of importing them."""

import functools
from importlib.util import find_spec
from typing import Literal

from demur_core.errors import MissingExtraError

type Extra = Literal["dicom", "slides", "torch", "transformers"]

_MODULES_BY_EXTRA: dict[Extra, tuple[str, ...]] = {
    "dicom": ("pydicom", "highdicom", "cryptography"),
    "slides": ("openslide", "pydicom", "shapely"),
    "torch": ("torch", "torchvision", "timm", "sklearn"),
    "transformers": ("transformers",),
}


def format_install_hint(extra: Extra) -> str:
    """Return how to install `extra`. demur is not on PyPI, so the hint never installs by name."""
    return (
        f"install the extra `{extra}`: `pip install '.[{extra}]'` in demur's source directory, "
        f"or `pip install 'demur[{extra}] @ git+URL'`"
    )


@functools.cache
def require_extra(extra: Extra) -> None:
    """Raise MissingExtraError, with the install command, unless `extra` is installed."""
    if missing := ", ".join(name for name in _MODULES_BY_EXTRA[extra] if not find_spec(name)):
        raise MissingExtraError(f"demur lacks {missing}; {format_install_hint(extra)}.")
