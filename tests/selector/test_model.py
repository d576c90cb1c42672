import copy
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpick as kp
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models import model as model_module
from kernelpick.selector.models.features import feature_matrix, feature_names
from kernelpick.selector.models.model import Model, Trees
from kernelpick.selector.models.shipped import model_files, read_model
from kernelpick.selector.training.boosting import boost, to_trees

SAMPLE = (Path(__file__).with_name("samples") / "example.model.json.gz").read_bytes()
DOCUMENT = json.loads(gzip.decompress(SAMPLE))


@pytest.mark.parametrize(("outputs", "depth"), [(1, 1), (1, 9), (7, 5)])
def test_native_trees_agree_with_xgboost(outputs, depth):
    rng = np.random.default_rng(0)
    features = np.round(rng.lognormal(3, 2, (1500, 12))).astype(np.float32)  # Many on a threshold.
    targets = 0.5 + 0.5 * np.sin(np.log1p(features) @ rng.normal(0, 0.3, (12, outputs)))
    strategy = "multi_output_tree" if outputs > 1 else "one_output_per_tree"
    options = {"objective": "reg:logistic", "base_score": 0.5, "max_depth": depth}
    booster = boost(features[:1000], targets[:1000], 45, multi_strategy=strategy, **options)
    trees = to_trees(booster, outputs)
    forest = trees.native(12, outputs)
    ours = np.array([forest.predict(row.tobytes()) for row in features])
    theirs = booster.inplace_predict(features, predict_type="margin").reshape(ours.shape)
    assert theirs.std() > 0.1
    assert np.abs(ours - theirs).max() <= 45 * trees.unit / 2 < 0.01


def test_features_are_what_their_names_say():
    conv = kp.Conv2d((6, 24, 17, 13), (40, 12, 3, 5), (2, 1), (1, 2), 1, 2, "bfloat16", "nhwc")
    product = kp.Matmul(100, 48, 7, 3, trans_b=True)
    expected = {
        conv: {"rows": 6 * 9 * 13, "columns": 20, "depth": 180, "count": 2, "bfloat16": 1, "s": 5}
        | {"stride_h": 2, "pad_w": 2, "nhwc": 1, "tiles_4": 72, "column_bytes": 117 * 360 * 2}
        | {"area": 17 * 13, "n_k": 240, "taps_fill_3": 5 / 6, "channel_alignment": 4},
        product: {"columns_alignment": 16, "columns_fill_64": 0.75, "waves_64": 1.5, "trans_b": 1}
        | {"last_wave_64": 0.5, "smallest": 7, "aspect": 100 / 48},
    }
    for problem, values in expected.items():
        found = dict(
            zip(feature_names(problem.op), feature_matrix(problem.op, [problem], 4)[0], strict=True)
        )
        values |= {"flops": problem.flops, "bytes": problem.nbytes}
        assert {name: found[name] for name in values} == pytest.approx(values)


def test_the_sample_answers_as_it_always_has():
    model = Model.from_bytes(SAMPLE)
    assert Model.from_bytes(model.to_bytes()) == model
    shapes = [((1, 8, 4, 4), 1), ((32, 256, 32, 32), 1), ((8, 64, 16, 16), 3)]
    problems = [kp.Conv2d(x, (64, x[1], taps, taps), padding="same") for x, taps in shapes]
    choices = [Selector.from_model(model).select(problem, "example") for problem in problems]
    assert [choice.kernel for choice in choices] == ["small", "large", "tiled"]
    assert choices[1].predicted_ms == pytest.approx(0.04 + problems[1].flops / 1e9, 0.3)


def test_an_unknown_operation_is_passed_over_and_kept():
    later = copy.deepcopy(DOCUMENT)
    later["rankers"]["softmax"] = {"in a form": "that nothing here reads"}
    later["card"]["ops"]["softmax"] = {"problems": 3, "tested": 0}
    later["card"]["worst_picks"].append(
        {"problem": {"op": "softmax"}, "picked": "a", "best": "b", "score": 0.5}
    )
    with pytest.warns(kp.KernelpickWarning, match="the operation 'softmax'"):
        model = Model.from_bytes(gzip.compress(json.dumps(later).encode()))
    known = Model.from_bytes(SAMPLE)
    assert (model.rankers, model.card) == (known.rankers, known.card)
    assert (
        json.loads(gzip.decompress(model.to_bytes()))["rankers"]["softmax"]
        == later["rankers"]["softmax"]
    )


def test_shipped_models_know_only_kernels_that_exist():
    from kernelpick.kernels import registry

    for model in map(read_model, model_files()):
        for op, ranker in model.rankers.items():
            assert set(ranker.names) <= set(registry.kernels(model.device.backend, op))


@pytest.mark.parametrize(
    "data",
    [b"", b"text", SAMPLE[:-9], gzip.compress(b"[]"), gzip.compress(b"[" * 10**5)],
    ids=range(5),
)
def test_what_is_no_model_is_refused(data):
    with pytest.raises(kp.DataError, match="cannot read a model"):
        Model.from_bytes(data)


def test_a_later_format_and_an_oversized_file_are_refused(monkeypatch):
    with pytest.raises(kp.DataError, match="its format is 2"):
        Model.from_bytes(gzip.compress(json.dumps(DOCUMENT | {"format": 2}).encode()))
    monkeypatch.setattr(model_module, "MAX_BYTES", 1000)
    with pytest.raises(kp.DataError, match="unpacks to more than 1000 bytes"):
        Model.from_bytes(SAMPLE)


@pytest.mark.parametrize(
    ("splits", "thresholds", "leaves"),
    [
        ([0, -1], 1, 1),
        ([4, -1, -1], 1, 2),
        ([0, -1, -1], 0, 2),
        ([0, -1, -1], 1, 1),
        ([0, -1] * 20 + [-1], 20, 21),
    ],
)
def test_malformed_trees_are_refused(splits, thresholds, leaves):
    trees = Trees(np.int16(splits).tobytes(), bytes(4 * thresholds), bytes(2 * leaves), 1.0)
    with pytest.raises(ValueError, match=r"tree|threshold"):
        trees.native(4, 1)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_field_is_refused_or_harmless(data):
    parent = document = copy.deepcopy(DOCUMENT)
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
        if not (parent[key] and isinstance(parent[key], dict | list)) or not data.draw(
            st.integers(0, 5)
        ):
            break
        parent = parent[key]
    odd = [None, -1, 0, 10**400, 1e300, float("nan"), "", "AAAA", [], [1], {}, {"a": 1}, True]
    parent[key] = data.draw(st.sampled_from(odd))
    try:
        model = Model.from_bytes(gzip.compress(json.dumps(document).encode(), 1))
    except kp.DataError:
        return
    choice = Selector.from_model(model).select(kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3)), model.device)
    assert choice.predicted_ms > 0
    assert 0 <= choice.confidence <= 1
    json.dumps(choice.to_dict(), allow_nan=False)
