"""Problems are canonical, and an invalid one names its field."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from strategies import convolutions, products

import kernelpick as kp
from kernelpick.kernels.operations import problem_from_dict

SIZES = {"input": (1, 4, 9, 9), "weight": (6, 4, 3, 3)}


def test_equivalent_spellings_are_equal():
    spellings = [
        kp.Conv2d(**SIZES, padding=1),
        kp.Conv2d(**SIZES, padding="same", stride=(1, 1), dtype=np.float32, layout="NCHW"),
        kp.Conv2d([1, 4, 9, 9], np.array([6, 4, 3, 3]), 1, [[1, 1], 1], dtype=np.dtype("f4")),
    ]
    assert len(set(spellings)) == 1


def test_same_padding_puts_the_odd_pixel_last():
    problem = kp.Conv2d((1, 1, 6, 7), (1, 1, 3, 4), 2, "same")
    assert (problem.padding, problem.output) == (((0, 1), (1, 2)), (1, 1, 3, 4))


@given(convolutions() | products())
def test_json_round_trip(problem):
    assert problem_from_dict(json.loads(json.dumps(problem.to_dict()))) == problem


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", (1, 4, 9)),
        ("input", (1, 4, 9.5, 9)),
        ("input", (2**30, 4, 2**30, 9)),
        ("weight", (6, 5, 3, 3)),
        ("weight", (6, 4, 11, 3)),
        ("stride", 0),
        ("stride", True),
        ("padding", -1),
        ("padding", "full"),
        ("padding", (1, 1, 1, 1)),
        ("dilation", "2"),
        ("groups", 4),
        ("dtype", "int8"),
        ("layout", "chwn"),
    ],
)
def test_an_invalid_convolution_names_its_field(field, value):
    with pytest.raises(kp.ProblemError, match=f"with {field}=") as caught:
        kp.Conv2d(**SIZES | {field: value})
    assert caught.value.field == field


def test_a_pickle_needs_to_hold_only_the_fields():
    problem, other = kp.Conv2d(**SIZES), kp.Conv2d(**SIZES, stride=2)
    older = kp.Conv2d(**SIZES)
    del older.__dict__["_packed"]
    loaded = pickle.loads(pickle.dumps(older))
    assert loaded == problem != other
    assert hash(loaded) == hash(problem)
    assert kp.select(loaded) == kp.select(problem)
