import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from demur_core.errors import ModelError
from demur_core.score import CONFIDENCE_KINDS
from demur_scoring.outputs import EngineOutputs
from demur_scoring.postprocessing import score_outputs

WIDTHS = {"softmax": 2, "margin": 2, "score": 4, "mc-dropout": 62}


def score_row(kind, row):
    [score] = score_outputs(kind, EngineOutputs.from_array(kind, row[None]))
    return score


@pytest.mark.parametrize("kind", WIDTHS)
def test_third_logit_raises_model_error(kind):
    with pytest.raises(ModelError, match=f"need {WIDTHS[kind]} values"):
        score_row(kind, np.float32([0, 1, 9]))


@pytest.mark.parametrize("kind", WIDTHS)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(data=st.data())
def test_confidence_is_in_range_unless_outputs_are_not_finite(kind, data):
    outputs = data.draw(arrays(np.float32, WIDTHS[kind]))
    score = score_row(kind, outputs)
    if np.isfinite(outputs).all():
        assert score.y_pred == np.argmax(outputs[:2])
        assert CONFIDENCE_KINDS[kind].minimum <= score.confidence <= CONFIDENCE_KINDS[kind].maximum
    else:
        assert score.reason == "not_finite"
        assert np.isnan(score.confidence)


def test_output_array_is_split_into_named_fields():
    array = np.float32([[0, 1, 7, -3]])
    outputs = EngineOutputs.from_array("score", array)
    assert outputs.logits.tolist() == [[0, 1]]
    assert outputs.auxiliary.tolist() == [[7, -3]]
    assert outputs.embedding is None
    assert outputs.to_array().tolist() == array.tolist()


def test_large_margins_give_distinct_softmax_confidences():
    lower, higher = (
        score_row("softmax", np.float32([0, margin])).confidence for margin in (25, 26)
    )
    assert lower < higher < 1


def test_mc_dropout_is_negated_variance_of_predicted_class_probability():
    pass_logits = np.log([[0.2, 0.8], [0.6, 0.4]])
    score = score_row("mc-dropout", np.float32([1, 0, *np.tile(pass_logits.ravel(), 15)]))
    assert score.y_pred == 0
    assert score.confidence == pytest.approx(-0.04)


def test_learned_confidence_uses_predicted_class():
    assert score_row("score", np.float32([0, 1, 7, -3])).confidence == -3
