"""The base class of the networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur_scoring.outputs import NUM_CLASSES

DROPOUT_RATE = 0.2


class Network(nn.Module, ABC):
    """A feature extractor and a head. Dropout is only in the head, so MC dropout is cheap.

    The attribute names of submodules are keys of `weights.safetensors`, and must not change.

    Attributes:
        num_classes: The number of logits.
        dropout_widths: The number of units of each dropout layer.
        trains_with_dropout: Whether the trainer applies dropout masks.
    """

    num_classes = NUM_CLASSES
    dropout_widths: tuple[int, ...]
    trains_with_dropout = True

    @property
    @abstractmethod
    def last_layer(self) -> nn.Linear:
        """The layer that maps an embedding to the logits."""

    @abstractmethod
    def forward_features(self, images: Tensor) -> Tensor:
        """Map normalised images (N, C, H, W) to pooled features (N, F): nearly all the FLOPs."""

    @abstractmethod
    def forward_embedding(self, features: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        """Map `features` to the input of `last_layer`; `masks` is as for `forward_head`."""

    def forward_head(self, features: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        """Map `features` to logits. `masks` has one mask for each dropout layer, or is empty."""
        logits: Tensor = self.last_layer(self.forward_embedding(features, masks))
        return logits

    def sample_dropout_masks(
        self, count: int, generator: torch.Generator | None = None
    ) -> list[Tensor]:
        """Return `count` masks (count, width) for each dropout layer, scaled to a mean of 1."""
        return [
            (torch.rand(count, width, generator=generator) >= DROPOUT_RATE) / (1 - DROPOUT_RATE)
            for width in self.dropout_widths
        ]
