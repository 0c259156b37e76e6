import pytest

from demur_core.errors import ModelError
from demur_scoring.model.graph_validation import validate_stored_graph
from tests.support.onnx_models import make_onnx_classifier


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ("x = Add(image)", "corrupt"),
        ('x = Add(image, "")', "corrupt"),
        ("x = Transpose <perm = 1.5> (image)", "corrupt"),
        (
            "c = Constant <value = bool {1}> () x = If (c) <"
            "then_branch = a () => (float t) { t = RandomUniformLike(image) }, "
            "else_branch = b () => (float e) { e = Identity(image) }>",
            "RandomUniformLike",
        ),
    ],
    ids=["missing-input", "empty-input", "attribute-type", "random-in-subgraph"],
)
def test_invalid_stored_graph_is_refused(prefix, cause):
    with pytest.raises(ModelError, match=cause):
        validate_stored_graph(make_onnx_classifier(prefix=prefix).SerializeToString(), "graph.onnx")
