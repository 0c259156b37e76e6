"""A network that was loaded with its own configuration, and the pooling of an encoder's tokens."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from demur_scoring.export.options import ImportOptions, Pooling


class PretrainedNetwork(NamedTuple):
    """A network with its weights.

    Attributes:
        module: Maps normalised images (N, C, H, W) to logits, or an encoder's to embeddings.
        options: The user's options, completed from the network's configuration.
    """

    module: nn.Module
    options: ImportOptions


def pool_tokens(tokens: Tensor, pooling: Pooling, prefix_token_count: int) -> Tensor:
    """Map `tokens` (N, T, C), which start with the class and register tokens, to embeddings."""
    if pooling == "cls":
        return tokens[:, 0]
    patch_mean = tokens[:, prefix_token_count:].mean(dim=1)
    return patch_mean if pooling == "mean" else torch.cat([tokens[:, 0], patch_mean], dim=1)


def make_labels_unique(names: Sequence[str]) -> tuple[str, ...] | None:
    """Return the labels of a configuration's output `names`, or None if they are placeholders."""
    if all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return None
    if len(names) == 1:
        return f"non-{names[0]}", names[0]
    counts = Counter(names)
    return tuple(
        name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)
    )
