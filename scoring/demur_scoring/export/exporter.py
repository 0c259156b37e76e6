"""ONNX export, and writing a verified model directory."""

import io
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path

import onnx
import safetensors.numpy
import torch

from demur_core.errors import ModelError
from demur_scoring.engines.factory import create_engine
from demur_scoring.export.staging import (
    require_no_model,
    stage_model_directory,
    write_config,
    write_training_hashes,
)
from demur_scoring.images.input_format import InputFormat
from demur_scoring.input_checks.ood_detector import encode_array
from demur_scoring.model.artifact import (
    GRAPH_FILE,
    WEIGHTS_FILE,
    Model,
)
from demur_scoring.model.config import ModelConfig
from demur_scoring.model.reference_check import (
    ReferenceOutputs,
    compute_reference_embedding,
    make_reference_input,
)
from demur_scoring.model.weights import check_weights_size
from demur_scoring.networks.classifier import Classifier
from demur_scoring.outputs import EngineOutputs

# The relative deviation of an int8 or fp16 engine from torch in fp32. Rounding errors accumulate
# from layer to layer.
_REDUCED_PRECISION_TOLERANCE = 0.15


def save_model(
    classifier: Classifier,
    config: ModelConfig,
    output_directory: Path,
    training_hashes: Collection[str] | None = None,
    device: str = "cpu",
) -> Model:
    """Write a model directory, after verifying that its engine agrees with torch.

    Args:
        classifier: The module to export. It is moved to the CPU.
        config: The content of `model.json`.
        output_directory: Created if it does not exist.
        training_hashes: The `image_hash` of each training image, or None if they are unknown.
        device: `cpu` or `cuda`: where the engine is verified.

    Returns:
        The model, loaded from `output_directory`.

    Raises:
        BadInput: `output_directory` already contains a model.
        ModelError: The export fails, or the engine disagrees with torch. No file is left behind.
    """
    require_no_model(output_directory)
    classifier = classifier.cpu().eval()
    input_format = config.preprocessing.input_format
    with torch.no_grad():
        reference = ReferenceOutputs.from_engine(
            lambda pixels: EngineOutputs.from_array(
                config.confidence, classifier(torch.tensor(pixels)).numpy()
            ),
            input_format,
        )
    weights = {
        name: tensor.contiguous().numpy()
        for name, tensor in classifier.state_dict().items()
        if name not in ("mean", "std")  # These are stored in model.json.
    }
    check_weights_size(sum(array.nbytes for array in weights.values()))
    graph = export_graph(classifier, input_format)
    with stage_model_directory(output_directory) as directory:
        safetensors.numpy.save_file(weights, directory / WEIGHTS_FILE)
        (directory / GRAPH_FILE).write_bytes(graph)
        # `save_file` ignores the umask, and the service may run as another user.
        shutil.copymode(directory / GRAPH_FILE, directory / WEIGHTS_FILE)
        if training_hashes is not None:
            write_training_hashes(directory, training_hashes)
        write_config(directory, config, reference)
        infer = create_engine(Model.load(directory), device, thread_count=1).infer
        if config.precision != "fp32":
            # The outputs of these kernels are what is certified, so they become the reference.
            relaxed = reference.model_copy(update={"tolerance": _REDUCED_PRECISION_TOLERANCE})
            relaxed.verify_engine(infer, input_format, f"the {config.precision} engine")
            reference = ReferenceOutputs.from_engine(infer, input_format)
            if config.ood_check:
                embedding = encode_array(compute_reference_embedding(infer, input_format))
                check = config.ood_check.model_copy(update={"reference": embedding})
                config = config.model_copy(update={"ood_check": check})
            write_config(directory, config, reference)
        reference.verify_engine(infer, input_format, f"the {device} engine")
    return Model.load(output_directory)


def export_graph(classifier: Classifier, input_format: InputFormat) -> bytes:
    """Return the ONNX graph for one image of `input_format`, with the weights as named inputs.

    Raises:
        ModelError: torch cannot export `classifier`.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The reference logits verify the result.
        try:
            torch.onnx.export(
                classifier,
                (torch.from_numpy(make_reference_input(input_format, 1)),),
                buffer,  # type: ignore[arg-type]
                input_names=["pixels"],
                output_names=["outputs"],
                opset_version=17,
                dynamo=False,
                export_params=False,
                keep_initializers_as_inputs=True,
                do_constant_folding=False,
            )
        except (RuntimeError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise ModelError(f"this network cannot be exported to ONNX: {cause}") from error
    graph = onnx.load_from_string(buffer.getvalue())
    graph.ClearField("producer_version")  # The fingerprint must not depend on torch's version.
    serialized: bytes = graph.SerializeToString()
    return serialized
