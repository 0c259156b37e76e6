"""The two-convolution network of Jemelen et al., appendix D.1, with their parameter names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur_core.errors import ModelError
from demur_scoring.images.input_format import Size, get_width_and_height
from demur_scoring.networks.base import Network

_POOLED_SIZE = 4
_CHANNEL_COUNT = 32
_HIDDEN_SIZE = 64
_MIN_SIZE_PX = 7


class SmallCnn(Network):
    """Two convolutions with max pooling, adaptive average pooling, and two linear layers."""

    dropout_widths = (_CHANNEL_COUNT, _HIDDEN_SIZE)
    pooling: Tensor
    row_pooling: Tensor | None

    def __init__(self, size_px: Size, channel_count: int = 3) -> None:
        super().__init__()
        width_px, height_px = get_width_and_height(size_px)
        if min(width_px, height_px) < _MIN_SIZE_PX:
            raise ModelError(f"small-cnn needs a size of at least {_MIN_SIZE_PX} px")
        self.conv1 = nn.Conv2d(channel_count, 20, kernel_size=4, padding=1)
        self.conv2 = nn.Conv2d(20, _CHANNEL_COUNT, kernel_size=4, padding=1)
        self.fc1 = nn.Linear(_CHANNEL_COUNT * _POOLED_SIZE**2, _HIDDEN_SIZE)
        self.fc2 = nn.Linear(_HIDDEN_SIZE, self.num_classes)
        self.register_buffer("pooling", _build_pooling_matrix(width_px), persistent=False)
        # One matrix serves both axes of a square, as in the graphs of stored models.
        row_pooling = None if height_px == width_px else _build_pooling_matrix(height_px)
        self.register_buffer("row_pooling", row_pooling, persistent=False)

    @property
    def last_layer(self) -> nn.Linear:
        return self.fc2

    def forward_features(self, images: Tensor) -> Tensor:
        feature_maps = functional.max_pool2d(self.conv1(images).relu(), 2)
        feature_maps = functional.max_pool2d(self.conv2(feature_maps).relu(), 2)
        # Pooled in channels-last order, which is the memory format of the convolutions' output.
        row_pooling = self.pooling if self.row_pooling is None else self.row_pooling
        pooled_rows = row_pooling.T @ feature_maps.permute(0, 2, 3, 1).flatten(2)
        pooled_rows = torch.unflatten(pooled_rows, 2, (-1, _CHANNEL_COUNT)).permute(0, 3, 1, 2)
        return (pooled_rows @ self.pooling).flatten(1)

    def forward_embedding(self, features: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        if not masks:
            return torch.relu(self.fc1(features))
        # The paper drops channels right after conv2. Scaling a whole channel by a non-negative
        # factor commutes with ReLU and both poolings, so the mask can be applied here.
        channel_mask, hidden_mask = masks
        feature_mask = channel_mask.unsqueeze(2).expand(-1, -1, _POOLED_SIZE**2).flatten(1)
        return torch.relu(self.fc1(features * feature_mask) * hidden_mask)


def _build_pooling_matrix(side_px: int) -> Tensor:
    """ONNX has no adaptive pooling with uneven windows.

    It is linear and separable, so pooling the identity matrix gives an equivalent matrix.
    """
    feature_map_size = ((side_px - 1) // 2 - 1) // 2
    return functional.adaptive_avg_pool1d(torch.eye(feature_map_size), _POOLED_SIZE)
