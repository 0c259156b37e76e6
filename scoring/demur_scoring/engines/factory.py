"""Device selection and engine creation. torch and OpenVINO are imported only when needed."""

import logging
from typing import TYPE_CHECKING

from demur_core.errors import BadInput, ModelError
from demur_core.extras import require_extra
from demur_scoring.engines.cuda_support import get_cuda_unavailable_reason
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ONNX_GRAPH

if TYPE_CHECKING:
    from demur_scoring.engines.base import Engine


def resolve_device(device: str) -> str:
    """Resolve `auto`, `cpu` or `cuda` to `cpu` or `cuda`.

    Raises:
        BadInput: `device` is any other name.
        MissingExtraError: `device` is `cuda`, and the extra `torch` is not installed.
        ModelError: `device` is `cuda`, and no GPU is usable.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise BadInput(f"the device is auto, cpu or cuda, not {device!r}")
    if device == "cpu":
        return "cpu"
    if device == "cuda":
        require_extra("torch")
    reason = get_cuda_unavailable_reason()
    if reason and device == "cuda":
        raise ModelError(f"device cuda cannot be used: {reason}")
    return "cpu" if reason else "cuda"


def get_cpu_only_reason(model: Model) -> str | None:
    """Return why `model` cannot run on a GPU, or None. It imports torch for an imported graph."""
    if model.config.precision == "int8":
        return "an int8 model runs only on the CPU"
    if model.config.architecture.name == ONNX_GRAPH:
        from demur_scoring.engines.torch_graph import TorchGraph
        from demur_scoring.engines.torch_operators import UnsupportedOperatorError

        try:
            TorchGraph(model)
        except UnsupportedOperatorError as error:
            return str(error)
    return None


def create_verified_engine(model: Model, device: str, thread_count: int) -> Engine:
    """Call `create_engine` on the resolved `device`, and verify the engine at each batch size.

    Raises:
        MissingExtraError: The engine needs the extra `torch`, which is not installed.
        ModelError: `device` is unusable, or the engine does not reproduce the reference logits.
    """
    device = _select_device(model, device)
    engine = create_engine(model, device, thread_count)
    input_format = model.preprocessing.input_format
    for batch_size in engine.batch_sizes:
        model.reference.verify_engine(
            engine.infer, input_format, f"the {device} engine", batch_size
        )
    return engine


def _select_device(model: Model, device: str) -> str:
    if device != "auto":
        return resolve_device(device)
    # An int8 model is checked first, since probing the GPU imports torch.
    if model.config.precision == "int8" or resolve_device(device) == "cpu":
        return "cpu"
    if reason := get_cpu_only_reason(model):
        logging.getLogger(__name__).warning("The GPU is not used: %s.", reason)
    return "cpu" if reason else "cuda"


def create_engine(model: Model, device: str, thread_count: int) -> Engine:
    """Create an unverified engine on `cpu` or `cuda`, ready for `thread_count` callers.

    Raises:
        MissingExtraError: `cuda` or an fp16 model needs the extra `torch`, which is not installed.
        ModelError: The model's files are inconsistent.
    """
    if device == "cuda" or model.config.precision == "fp16":
        require_extra("torch")
        from demur_scoring.engines.torch_engine import TorchEngine

        return TorchEngine(model, device)
    from demur_scoring.engines.openvino_engine import OpenVinoEngine, SharedOpenVinoEngine

    if model.mapping:
        return SharedOpenVinoEngine(model, model.mapping)
    return OpenVinoEngine(model, thread_count)
