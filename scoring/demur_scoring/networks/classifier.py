"""The complete torch module of a model: normalisation, a network and a confidence head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur_core.errors import ModelError
from demur_core.score import ConfidenceKindName
from demur_scoring.images.input_format import Size
from demur_scoring.model.artifact import WEIGHTS_FILE, Model
from demur_scoring.model.config import ONNX_GRAPH, SMALL_CNN, Architecture
from demur_scoring.networks.base import Network
from demur_scoring.networks.small_cnn import SmallCnn
from demur_scoring.outputs import MC_PASS_COUNT


class DropoutPasses(nn.Module):
    """The head of `mc-dropout`: the logits under fixed masks, which are stored with the weights."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        masks = network.sample_dropout_masks(MC_PASS_COUNT, torch.Generator().manual_seed(0))
        self.masks = nn.ParameterList(nn.Parameter(mask, requires_grad=False) for mask in masks)

    def forward(self, network: Network, features: Tensor) -> Tensor:
        return torch.flatten(network.forward_head(features.unsqueeze(1), list(self.masks)), 1)


class LearnedConfidence(nn.Module):
    """The head of `score`: the logit margin, plus a linear correction for each predicted class."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.correction = nn.Linear(network.last_layer.in_features, network.num_classes)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)

    def forward(self, network: Network, features: Tensor) -> Tensor:
        embedding = network.forward_embedding(features)
        logits: Tensor = network.last_layer(embedding)
        confidences: Tensor = (logits[:, 1:] - logits[:, :1]).abs() + self.correction(embedding)
        return confidences


class Classifier(nn.Module):
    """Maps pixels (N, H, W, C) to the array that `EngineOutputs.from_array` splits.

    The attribute names `network` and `confidence` are keys of `weights.safetensors`.

    Args:
        network: The feature extractor and its head.
        kind: The confidence function, which selects the confidence head.
        mean: The mean of each channel, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: Network,
        kind: ConfidenceKindName,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.network = network
        head_classes = {"mc-dropout": DropoutPasses, "score": LearnedConfidence}
        self.confidence = head_classes[kind](network) if kind in head_classes else None
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))
        self.eval()

    def forward_features(self, pixels: Tensor) -> Tensor:
        """Normalise `pixels` (N, H, W, C), from 0 to 255, and return pooled features (N, F)."""
        # Not folded into the first convolution, whose zero padding would then be black. Whole rows
        # vectorise well, and the result is channels-last, which the convolutions prefer.
        width_px = pixels.shape[2]
        scale = (1 / (255 * self.std)).repeat(width_px)
        shift = (-self.mean / self.std).repeat(width_px)
        images = (pixels.flatten(2).float() * scale + shift).view(pixels.shape).permute(0, 3, 1, 2)
        return self.network.forward_features(images)

    def forward_head(self, features: Tensor) -> Tensor:
        """Return the logits of `features`, followed by the outputs of any confidence head."""
        logits = self.network.forward_head(features)
        if self.confidence is None:
            return logits
        return torch.cat([logits, self.confidence(self.network, features)], dim=1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(pixels))


def build_network(
    architecture: Architecture, size_px: Size, pretrained: bool = False, channel_count: int = 3
) -> Network:
    """Build a network for inputs of `size_px`, with random or downloaded `pretrained` weights.

    Raises:
        ModelError: `architecture` does not exist, or does not support these arguments.
    """
    if architecture.name == ONNX_GRAPH:
        raise ModelError(
            "a model that was imported as an ONNX graph has no torch layers to train or quantise"
        )
    if architecture.arguments and not architecture.name.startswith("timm/"):
        raise ModelError(f"architecture arguments are for timm/NAME, not for {architecture.name}")
    if architecture.name != SMALL_CNN:
        from demur_scoring.networks.backbone import Backbone  # torchvision takes seconds to import.

        return Backbone(architecture, size_px, pretrained, channel_count)
    if pretrained or architecture.cut_after:
        raise ModelError("small-cnn has no pretrained weights and cannot be cut")
    return SmallCnn(size_px, channel_count)


def load_classifier(model: Model) -> Classifier:
    """Build the classifier of `model` on the CPU, in evaluation mode, with its weights in fp32.

    Raises:
        ModelError: `model` is int8, or its weights do not match its architecture.
    """
    if model.config.precision == "int8":
        raise ModelError("the model is already quantised, and runs only on the cpu engine")
    preprocessing = model.preprocessing
    network = build_network(
        model.config.architecture, preprocessing.size_px, channel_count=len(preprocessing.mean)
    )
    classifier = Classifier(network, model.kind, preprocessing.mean, preprocessing.std)
    state_dict = {name: torch.tensor(array) for name, array in model.tensors.items()}
    try:
        classifier.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ModelError(f"{WEIGHTS_FILE} does not match the model's architecture") from error
    return classifier
