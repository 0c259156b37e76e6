"""Converting an ONNX file from any framework to a model directory. It needs no torch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from demur_core.errors import BadInput, ModelError
from demur_scoring.engines.factory import create_engine
from demur_scoring.engines.openvino_engine import compute_graph_outputs
from demur_scoring.export.onnx_head import ProbeOutputs, add_head, remove_unused_outputs
from demur_scoring.export.onnx_input import SourceInput
from demur_scoring.export.onnx_source import read_source_graph
from demur_scoring.export.options import ImportOptions
from demur_scoring.export.staging import stage_model_directory, write_config, write_training_hashes
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.images.scan import ImageFile, collect_image_hashes
from demur_scoring.model.artifact import GRAPH_FILE, WEIGHTS_FILE, Model
from demur_scoring.model.config import ONNX_GRAPH
from demur_scoring.model.reference_check import (
    ReferenceCase,
    ReferenceOutputs,
    make_reference_input,
)

type OriginalNetwork = Callable[[NDArray[np.float32]], Sequence[NDArray[np.float32]]]
"""Maps one normalised image (1, C, H, W) to each of its outputs."""

_EXPORT_TOLERANCE = 1e-3
_PROBE_CELL_SIZES_PX = (1, 4, 16, 4096)
_BATCH_TOLERANCE = 1e-4
# Lets the staged directory be loaded before its reference logits are known.
_PLACEHOLDER_REFERENCE = ReferenceOutputs(
    tolerance=_BATCH_TOLERANCE, cases=[ReferenceCase(cell_px=1, logits=[0, 0])]
)


def import_onnx(
    path: Path,
    options: ImportOptions,
    output_directory: Path,
    training_files: Sequence[ImageFile] = (),
    run_original: OriginalNetwork | None = None,
) -> Model:
    """Write a model directory that runs the ONNX file `path` in fp32, and return its model.

    Args:
        path: A graph from one batch of images to logits or probabilities. Any external data must
            be in its directory.
        options: The labels and preprocessing with which it was trained.
        output_directory: Must not contain a model. It is not created if the import fails.
        training_files: If given, the input checks are fitted to them, and their hashes are stored
            so that calibration refuses them.
        run_original: The network from which `path` was exported, whose outputs it must reproduce.

    Raises:
        BadInput: `output_directory` contains a model, or `options` do not match the graph.
        ModelError: The file is corrupt or unsupported, or differs from `run_original`.
    """
    if options.confidence == "mc-dropout":
        raise BadInput("mc-dropout needs a checkpoint with one or two logits and RGB input")
    options.get_positive_indices()  # Fails before the weights are copied.
    with stage_model_directory(output_directory) as directory:
        source = read_source_graph(path, directory / WEIGHTS_FILE)
        remove_unused_outputs(source.graph, options.output_name)
        source_input = SourceInput.from_graph(source.graph)
        options = source_input.complete_options(options)
        config = options.build_config(ONNX_GRAPH, training_files)

        def connect_pixels(batch_size: int) -> onnx.ModelProto:
            order = options.channel_order
            return source_input.connect_pixels(source, config.preprocessing, order, batch_size)

        (directory / GRAPH_FILE).write_bytes(source.SerializeToString())
        write_config(directory, config, _PLACEHOLDER_REFERENCE)
        model = Model.load(directory)
        proto, probes = _select_batch_size(model, connect_pixels, source_input.batch_size or 1)
        if run_original:
            _verify_export(run_original, probes, config.preprocessing, options.channel_order)
        add_head(proto.graph, probes, options)
        model = replace(model, graph=proto.SerializeToString())
        (directory / GRAPH_FILE).write_bytes(model.graph)
        write_config(directory, config, _record_reference(model))
        if training_files:
            write_training_hashes(directory, collect_image_hashes(training_files))
        del model  # Only one copy of the weights is in memory at a time.
    return Model.load(output_directory)


def _select_batch_size(
    model: Model, connect_pixels: Callable[[int], onnx.ModelProto], declared_size: int
) -> tuple[onnx.ModelProto, ProbeOutputs]:
    """Return the graph for a batch of 1 if that gives the same outputs, else of `declared_size`."""
    proto = connect_pixels(declared_size)
    expected = _probe_graph(model, proto, declared_size)
    if declared_size > 1:
        with contextlib.suppress(ModelError):  # The batch size is a constant within the graph.
            actual = _probe_graph(model, single_proto := connect_pixels(1), 1)
            if all(
                actual[name].shape == values.shape
                and np.allclose(actual[name], values, _BATCH_TOLERANCE, _BATCH_TOLERANCE)
                for name, values in expected.items()
            ):
                return single_proto, actual
    return proto, expected


def _make_probe_images(preprocessing: Preprocessing) -> list[InputPixels]:
    input_format = preprocessing.input_format
    return [make_reference_input(input_format, cell_px)[0] for cell_px in _PROBE_CELL_SIZES_PX]


def _probe_graph(model: Model, proto: onnx.ModelProto, batch_size: int) -> ProbeOutputs:
    images = _make_probe_images(model.preprocessing)
    outputs = compute_graph_outputs(replace(model, graph=proto.SerializeToString()), images)
    return {
        output.name: values[:, : max(1, values.shape[1] // batch_size)]
        for output, values in zip(proto.graph.output, outputs, strict=True)
    }


def _verify_export(
    run_original: OriginalNetwork,
    probes: ProbeOutputs,
    preprocessing: Preprocessing,
    channel_order: str,
) -> None:
    """Raise ModelError unless each output in `probes` is one of those of `run_original`."""
    for index, pixels in enumerate(_make_probe_images(preprocessing)):
        image = ((pixels / 255 - preprocessing.mean) / preprocessing.std).transpose(2, 0, 1)
        batch = np.array([image[::-1] if channel_order == "bgr" else image], np.float32)
        originals = [output.ravel() for output in run_original(batch)]
        for row in (values[index] for values in probes.values()):
            tolerance = _EXPORT_TOLERANCE * max(1, np.abs(row).max())
            if not any(
                original.shape == row.shape and np.abs(original - row).max() <= tolerance
                for original in originals
            ):
                raise ModelError(
                    "the exported graph does not reproduce the network's outputs. The network may "
                    "branch on its input's values, or compute outside torch"
                )


def _record_reference(model: Model) -> ReferenceOutputs:
    infer = create_engine(model, "cpu", thread_count=1).infer
    input_format = model.preprocessing.input_format
    reference = ReferenceOutputs.from_engine(infer, input_format)
    reference.verify_engine(infer, input_format, "a second run of the graph")
    return reference
