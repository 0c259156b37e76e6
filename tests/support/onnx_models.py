"""Small ONNX classifiers, and their outputs according to onnx's reference evaluator."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.models import SIZE_PX

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISATION_OPTIONS = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")


def make_onnx_classifier(
    image_type=f"float[N,3,{SIZE_PX},{SIZE_PX}]",
    prefix="x = Identity(image)",
    suffix="y = Identity(logits)",
    outputs="float[N,K] y",
    class_count=2,
    dtype=np.float32,
    opset=17,
    functions="",
):
    """Return a CNN whose last logit grows with blueness.

    `prefix` computes `x` (N, 3, H, W) from `image`, and `suffix` the `outputs` from `logits`.
    """
    proto = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}, "local": 1]>
        classifier ({image_type} image) => ({outputs}) {{
            {prefix}
            a = Conv <strides = [4, 4]> (x, mean)
            b = Tanh(a)
            c = Conv(b, pixels)
            d = GlobalAveragePool(c)
            features = Flatten(d)
            logits = Gemm <transB = 1> (features, std, bias)
            {suffix}
        }}
        {functions}
    """)
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 0.5, (9, 3, 2, 2)), rng.normal(0, 0.05, (9, 9, 1, 1))
    last = rng.normal(0, 0.3, (class_count, 9))
    first[0], second[0, 0], last[-1, 0] = np.reshape([-0.2, 0, 0.2], (3, 1, 1)), 1, 3
    # The names are those of demur's own inputs, with which they must not collide.
    weights = {"mean": first, "pixels": second, "std": last, "bias": np.zeros(class_count)}
    proto.graph.initializer.extend(
        numpy_helper.from_array(array.astype(dtype), name) for name, array in weights.items()
    )
    return proto


def normalize_images(pixels, mean=MEAN, std=STD):
    """Map uint8 `pixels` (N, H, W, 3) to a float32 batch (N, 3, H, W)."""
    return ((np.asarray(pixels) / 255 - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)


def evaluate_onnx(proto, images, output_name="y"):
    """Return an output of `proto` for the input `images`, as float64."""
    return ReferenceEvaluator(proto).run([output_name], {"image": images})[0].astype(np.float64)
