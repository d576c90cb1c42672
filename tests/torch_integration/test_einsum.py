"""An einsum runs on the kernels if it is a stack of products, with PyTorch's values and layout."""

import random

import pytest
import torch
from torch import nn

from kernelpick.torch import optimize


class Einsums(nn.Module):
    def __init__(self, equations):
        super().__init__()
        self.equations = equations
        self.eval()

    def forward(self, *operands):
        return [
            torch.einsum(each, *operands[2 * i : 2 * i + 2])
            for i, each in enumerate(self.equations)
        ]


def operands_of(equations, sizes):
    terms = [term for each in equations for term in each.partition("->")[0].split(",")]
    return [torch.randn([sizes[label] for label in term]) for term in terms]


def random_equation(rng):
    labels = iter("abcdefgh")
    stack, rows, columns, summed = (
        [next(labels) for _ in range(rng.randint(least, 2))] for least in (0, 1, 1, 1)
    )
    free = rng.choice([rows + columns, columns + rows])
    for label in stack:
        free.insert(rng.randint(0, len(free)), label)
    left, right = (rng.sample(term := stack + side + summed, len(term)) for side in (rows, columns))
    return f"{''.join(left)},{''.join(right)}->{''.join(free)}"


@pytest.mark.parametrize("seed", range(2))
def test_random_equations(seed, check, steps):
    rng = random.Random(seed)
    model = Einsums([random_equation(rng) for _ in range(6)])

    def draw(least):
        return operands_of(model.equations, {label: rng.randint(least, 4) for label in "abcdefgh"})

    fast = optimize(model, tuple(example := draw(2)))
    assert [type(step.operation).__name__ for step in steps] == ["Product"] * 6
    assert [y.stride() for y in fast(*example)] == [y.stride() for y in model(*example)]
    for operands in (example, draw(2), draw(1)):
        check(fast, model, *operands)


@pytest.mark.parametrize(
    ("equation", "left", "right", "products"),
    [
        ("...pd,...qd->...pq", (2, 3, 4, 5), (2, 3, 6, 5), 1),
        ("...pd, ...qd -> ...pq", (2, 3, 4, 5), (3, 6, 5), 1),
        ("...c,cb->...b", (2, 3, 4), (4, 5), 1),
        ("...pd,...qd->pq", (3, 4, 5), (3, 6, 5), 1),
        ("...pd,...qd->pq", (2, 3, 4, 5), (3, 6, 5), 0),
        ("bij,bjk->bik", (1, 3, 4), (2, 4, 5), 0),
        ("ij,jk->ik", (3, 1), (4, 5), 0),
        ("iij,jk->ik", (3, 3, 4), (4, 5), 0),
        ("hij,jk->ik", (2, 3, 4), (4, 5), 0),
        ("hij,jk->hki", (2, 3, 4), (4, 5), 0),
        ("bi,bj->bij", (2, 3), (2, 4), 0),
        ("bij,bj->bi", (2, 3, 4), (2, 4), 0),
        ("ij,jk", (3, 4), (4, 5), 0),
    ],
)
def test_what_is_a_product(equation, left, right, products, check, steps):
    model, operands = Einsums([equation]), (torch.randn(left), torch.randn(right))
    check(torch.compile(model, backend="kernelpick"), model, *operands)
    assert len(steps) == products
