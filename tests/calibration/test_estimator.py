import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import demur
from demur_core.errors import UnitRequiredError
from tests.support.populations import make_binormal_scores

X, Y = make_classification(16_000, class_sep=0.9, random_state=0)
NAMES = np.where(Y, "cancer", "normal")  # The positive class sorts first.
TRAIN, CALIBRATION, TEST = slice(1000), slice(1000, 5000), slice(5000, None)


@pytest.mark.parametrize(
    "classifier",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        LinearSVC(),
        RandomForestClassifier(30, random_state=0),
    ],
)
def test_certified_rate_holds_on_test_data(classifier, tmp_path):
    classifier.fit(X[TRAIN], NAMES[TRAIN])
    unselective_fnr = np.mean(classifier.predict(X[TEST])[Y[TEST] == 1] == "normal")
    wrapper = demur.AbstainingClassifier.certify(
        classifier, X[CALIBRATION], pd.Series(NAMES[CALIBRATION]), "fnr<=0.03", positive="cancer"
    )
    predictions = wrapper.predict(X[TEST])
    accepted_positives = predictions[(predictions != "abstain") & (Y[TEST] == 1)]
    assert np.mean(accepted_positives == "normal") < 0.03 < unselective_fnr
    assert "Of the cancer samples that it answers" in repr(wrapper)

    wrapper.certificate.save(tmp_path / "c.json")
    reloaded = demur.AbstainingClassifier(classifier, demur.Certificate.load(tmp_path / "c.json"))
    classifier.fit(X[:20], NAMES[20:40])
    assert reloaded.predict(X[TEST]).tolist() == predictions.tolist()


@pytest.mark.parametrize("classes", [(0, 1), (-1, 1), (False, True)])
def test_numeric_classes_need_no_positive_argument(classes):
    labels = np.array(classes)[Y]
    fitted = LogisticRegression().fit(X[TRAIN], labels[TRAIN])
    wrapper = demur.AbstainingClassifier.certify(
        fitted, X[CALIBRATION], labels[CALIBRATION], "risk<=0.04", groups=np.arange(4000) // 2
    )
    assert wrapper.certificate.unit == "patient"
    assert set(wrapper.predict(X[TEST])) == {*classes, "abstain"}


def test_class_0_can_be_the_positive_class():
    fitted = LogisticRegression().fit(X[TRAIN], Y[TRAIN])
    wrapper = demur.AbstainingClassifier.certify(
        fitted, X[CALIBRATION], Y[CALIBRATION], "fnr<=0.03", positive=0
    )
    assert wrapper.certificate.data.positives == np.sum(Y[CALIBRATION] == 0)
    predictions = wrapper.predict(X[TEST])[Y[TEST] == 0]
    assert np.mean(predictions[predictions != "abstain"] == 1) < 0.03


def test_invalid_classifier_or_labels_are_rejected():
    certify, fitted = demur.AbstainingClassifier.certify, LinearSVC().fit(X[TRAIN], NAMES[TRAIN])
    with pytest.raises(demur.BadInput, match="fit the classifier first"):
        certify(LinearSVC(), X, Y, "fnr<=0.1")
    with pytest.raises(demur.BadInput, match="positive='cancer' or 'normal'"):
        certify(fitted, X, NAMES, "fnr<=0.1")
    with pytest.raises(demur.BadInput, match="is not in classifier"):
        certify(fitted, X, Y, "fnr<=0.1", positive="cancer")


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_calibrate_accepts_dict_pandas_and_polars(frame):
    arrays = make_binormal_scores(2000)
    columns = dict(zip(("y_true", "y_pred", "confidence"), arrays, strict=True))
    table = frame(columns | {"site": ["a", "b"] * 1000})
    certificate = demur.calibrate(table, "fnr<=0.05", unit="image")
    assert certificate.policy() == demur.certify(*arrays, "fnr<=0.05")


def test_softmax_certificate_is_rejected():
    arrays = make_binormal_scores(2000)
    table = dict(zip(("y_true", "y_pred", "confidence"), arrays, strict=True))
    certificate = demur.calibrate(table, "fnr<=0.05", labels=("0", "1"))
    classifier = LogisticRegression().fit(arrays[1][:, None], arrays[0])
    with pytest.raises(demur.BadInput, match="on softmax confidences"):
        demur.AbstainingClassifier(classifier, certificate)


def certify_frame(frame_type=pd.DataFrame, *, columns, **options):
    """Certify a pipeline that selects the feature `margin` from a frame with extra `columns`."""
    y_true, y_pred, confidence = make_binormal_scores(3000)
    features = frame_type({"margin": (2 * y_pred - 1) * confidence, **columns})
    selector = make_column_transformer(("passthrough", ["margin"]))
    pipeline = make_pipeline(selector, LogisticRegression()).fit(features, y_true)
    wrapper = demur.AbstainingClassifier.certify(pipeline, features, y_true, "risk<=0.2", **options)
    return wrapper.certificate.unit, wrapper.certificate.data.units


GROUP_INDICES = np.arange(3000) // 5


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_patient_column_of_features_groups_the_rows(frame_type):
    columns = {"Patient": GROUP_INDICES}
    assert certify_frame(frame_type, columns=columns) == ("patient", 600)
    assert certify_frame(frame_type, columns=columns, unit="image") == ("image", 3000)
    assert certify_frame(frame_type, columns=columns, groups=GROUP_INDICES // 2) == ("patient", 300)


@pytest.mark.parametrize(
    "ids", [GROUP_INDICES, GROUP_INDICES.astype(float), [f"C{index}" for index in GROUP_INDICES]]
)
def test_feature_column_that_may_hold_group_ids_requires_unit(ids):
    columns = {"case_id": ids}
    with pytest.raises(UnitRequiredError, match="case_id"):
        certify_frame(columns=columns)
    assert certify_frame(columns=columns, group_by="case_id") == ("case", 600)
    assert certify_frame(columns=columns, unit="image") == ("image", 3000)


def test_measurement_and_unique_feature_columns_need_no_unit():
    columns = {"size": GROUP_INDICES / 7, "row": np.arange(3000), "flag": GROUP_INDICES > 9}
    assert certify_frame(columns=columns) == ("image", 3000)
