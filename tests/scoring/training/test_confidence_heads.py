import pytest
import torch

from demur_scoring.training.confidence_heads import fit_sele, fit_svm


def test_svm_head_gives_unit_margin_to_support_vectors():
    layer = torch.nn.Linear(1, 2)
    embeddings = torch.tensor([[100.0], [104.0]]).repeat(500, 1)
    fit_svm(layer, embeddings, torch.tensor([0, 1]).repeat(500))
    margins = layer(torch.tensor([[100.0], [102.0], [104.0]])).diff().flatten().tolist()
    assert margins == pytest.approx([-1, 0, 1], abs=0.02)


def test_sele_head_ranks_errors_better_than_softmax():
    torch.manual_seed(0)
    embeddings, logits = torch.randn(2000, 4) + 5, torch.randn(2000, 2)
    y_pred, is_wrong = logits.argmax(1), embeddings[:, 0] > 6.3
    layer = torch.nn.Linear(4, 2)
    fit_sele(layer, logits[:1000], embeddings[:1000], (y_pred ^ is_wrong)[:1000])
    margin = logits.diff().abs()
    learned_confidence = (margin + layer(embeddings)).gather(1, y_pred[:, None])

    def count_errors_at_half_coverage(confidence):
        return is_wrong[1000:][confidence[1000:, 0].topk(500).indices].sum()

    assert (
        count_errors_at_half_coverage(learned_confidence)
        < count_errors_at_half_coverage(margin) / 2
    )
