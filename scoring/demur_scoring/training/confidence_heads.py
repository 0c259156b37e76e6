"""Fitting the SVM and SELE confidence heads to the embeddings of a trained network."""

from typing import Any

import torch
from sklearn.svm import LinearSVC
from torch import Tensor
from torch.nn import functional

from demur_core.errors import BadInput
from demur_scoring.networks.classifier import Classifier, LearnedConfidence
from demur_scoring.training.config import TrainingConfig
from demur_scoring.training.dataset import DIHEDRAL_TRANSFORM_COUNT, ImageDataset

_SVM_C = 0.1
_SELE_L2_PENALTY = 0.1
# The loss is over all pairs of a wrong and a correct prediction; this limits each of the two sets.
_MAX_SELE_SAMPLE_COUNT = 4000


def fit_confidence_head(
    classifier: Classifier, dataset: ImageDataset, config: TrainingConfig
) -> None:
    """Fit the head of the confidence function `margin` or `score` in place. Others have none.

    Raises:
        BadInput: Every image of `dataset` has the same embedding.
    """
    if config.confidence not in ("margin", "score"):
        return
    transforms = range(DIHEDRAL_TRANSFORM_COUNT if config.augment else 1)
    features = torch.cat(
        [dataset.extract_features(classifier, config.batch_size, index) for index in transforms]
    )
    classifier.cpu()
    with torch.no_grad():
        embeddings = classifier.network.forward_embedding(features.cpu())
    labels = torch.from_numpy(dataset.labels).repeat(len(transforms))
    last_layer = classifier.network.last_layer
    if isinstance(classifier.confidence, LearnedConfidence):
        logits = last_layer(embeddings).detach()
        fit_sele(classifier.confidence.correction, logits, embeddings, labels)
    else:
        fit_svm(last_layer, embeddings, labels)


@torch.no_grad()
def fit_svm(layer: torch.nn.Linear, embeddings: Tensor, labels: Tensor) -> None:
    """Set `layer` so that its logit margin is the decision function <w, x> + b of a linear SVM."""
    mean, std = compute_standardization(embeddings)
    svm = LinearSVC(C=_SVM_C, class_weight="balanced", dual=False)
    svm.fit(((embeddings - mean) / std).numpy(), labels.numpy())
    set_decision_function(layer, svm, mean, std)


@torch.no_grad()
def set_decision_function(
    layer: torch.nn.Linear, estimator: Any, mean: Tensor, std: Tensor
) -> None:
    """Set the logit margin of `layer` to that of a linear `estimator` of standardised features."""
    weight = torch.tensor(estimator.coef_, dtype=torch.float32) / std
    class_factors = torch.tensor([-0.5, 0.5])
    layer.weight.copy_(class_factors.unsqueeze(1) * weight)
    layer.bias.copy_(class_factors * (float(estimator.intercept_[0]) - weight @ mean))


def fit_sele(layer: torch.nn.Linear, logits: Tensor, embeddings: Tensor, labels: Tensor) -> None:
    """Fit `layer`, a correction of the logit margin, to rank wrong predictions below correct ones.

    The loss is SELE with the 0/1 loss: a logistic loss on each pair of a wrong and a correct
    prediction, which is a smooth surrogate for the area under the risk-coverage curve. The L2
    penalty shrinks towards no correction, which gives the ranking of softmax. `layer` is unchanged
    if all predictions are correct or all are wrong.
    """
    y_pred = logits.argmax(dim=1)
    permutation = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    is_correct = (y_pred == labels)[permutation]
    wrong_rows = permutation[~is_correct][:_MAX_SELE_SAMPLE_COUNT]
    correct_rows = permutation[is_correct][:_MAX_SELE_SAMPLE_COUNT]
    if not len(wrong_rows) or not len(correct_rows):
        return
    mean, std = compute_standardization(embeddings)
    standardized = (embeddings - mean) / std
    margins = (logits[:, 1] - logits[:, 0]).abs()
    weight = torch.zeros_like(layer.weight, requires_grad=True)
    bias = torch.zeros_like(layer.bias, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def compute_confidences(rows: Tensor) -> Tensor:
        corrections = functional.linear(standardized[rows], weight, bias)
        return margins[rows] + corrections.gather(1, y_pred[rows, None])[:, 0]

    def compute_loss_and_gradients() -> Tensor:
        optimizer.zero_grad()
        differences = compute_confidences(wrong_rows)[:, None] - compute_confidences(correct_rows)
        ranking_loss = functional.softplus(differences).mean()
        loss = ranking_loss + _SELE_L2_PENALTY * (weight.square().sum() + bias.square().sum())
        torch.autograd.backward(loss)
        return loss

    optimizer.step(compute_loss_and_gradients)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        layer.weight.copy_(weight / std)
        layer.bias.copy_(bias - layer.weight @ mean)


def compute_standardization(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each column."""
    std = embeddings.std(dim=0)
    if not std.max() > 0:
        raise BadInput("the network gives every image the same features: lower the learning rate")
    # The lower limit keeps a unit that is rarely active from getting a very large weight.
    return embeddings.mean(dim=0), std.clamp(min=0.1 * std.mean().item())
