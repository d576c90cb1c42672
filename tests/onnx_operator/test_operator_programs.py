"""Random programs, in which lines meet every layout that others leave, give what NumPy gives."""

import random

import numpy as np
import pytest
from onnx_operator.hand_built import Fixed, assert_close, normal, ours, spelled


class Writer:
    """Adds random lines, and works out their values in float64."""

    def __init__(self, seed):
        self.draw, self.inputs, self.lines, self.values = random.Random(seed), [], [], {}
        shape = [self.draw.choice([1, 2, 3, 8, 9, 17]) for _ in range(self.draw.randint(3, 4))]
        self.values[self.input(normal(*shape))] = normal(*shape).astype(np.float64)

    def input(self, array):
        self.inputs.append(array)
        return f"%{len(self.inputs) - 1}"

    def add(self, line, value):
        """A line's number is known only when all the inputs are."""
        self.lines.append(line)
        self.values[name := f"%{{{len(self.lines) - 1}}}"] = value
        return name

    def step(self):
        name = self.draw.choice([*self.values, *[list(self.values)[-1]] * len(self.values)])
        x = self.values[name]
        kind = self.draw.choice([each for each in vars(Writer) if each.startswith("line_")])
        line, value = getattr(self, kind)(name, x, self.draw.randrange(x.ndim))
        if value.size < 50_000:
            self.add(line, value)

    def alike(self, shape):
        return self.draw.choice([name for name, x in self.values.items() if x.shape == shape])

    def line_transpose(self, name, x, axis):
        order = self.draw.sample(range(x.ndim), x.ndim)
        return f"transpose {name} {spelled(perm=order)}", x.transpose(order)

    def line_reshape(self, name, x, axis):
        shape = self.draw.sample(x.shape, x.ndim)
        shape = self.draw.choice([shape, [*shape[:2], -1], [shape[0], 1, shape[1], -1]])
        return f"reshape {name} {spelled(shape=shape)}", x.reshape(shape)

    def line_slice(self, name, x, axis):
        start, step = self.draw.randrange(x.shape[axis]), self.draw.choice([1, 2, -1, -1, -2])
        start = self.draw.choice([start, -(step < 0)])
        line = f"slice {name} {spelled(axis=axis, start=start, end=step << 40, step=step)}"
        return line, x[(slice(None),) * axis + (slice(start, None, step),)]

    def line_concat(self, name, x, axis):
        other = self.alike(x.shape)
        return f"concat {other} {name} axis={axis}", np.concatenate([self.values[other], x], axis)

    def line_expand(self, name, x, axis):
        shape = [self.draw.choice([1, 3]) if size == 1 else size for size in x.shape]
        return f"expand {name} {spelled(shape=shape)}", np.broadcast_to(x, shape)

    def line_pad(self, name, x, axis):
        mode = self.draw.choice(["constant", "reflect", "edge"])
        sides = [[self.draw.randrange(min(size, 3)) for size in x.shape] for _ in range(2)]
        line = f"pad {name} {spelled(pads=sides[0] + sides[1], mode=mode)}"
        return line, np.pad(x, np.transpose(sides), mode)

    def line_add(self, name, x, axis):
        other = self.alike(x.shape)
        return f"add {name} {other}", x + self.values[other]

    def line_where(self, name, x, axis):
        mask, other = normal(*x.shape[axis:]) > 0, self.alike(x.shape)
        return f"where {self.input(mask)} {name} {other}", np.where(mask, x, self.values[other])

    def line_sin(self, name, x, axis):
        return f"sin {name}", np.sin(x)

    def line_mean(self, name, x, axis):
        return f"mean {name} axes={axis}", x.mean(axis, keepdims=True)

    def line_softmax(self, name, x, axis):
        return f"softmax {name} axis={axis}", softmax(x, axis)

    def line_resize(self, name, x, axis):
        scales = [1] * (x.ndim - 1) + [2]
        return f"resize {name} {spelled(scales=scales)}", x.repeat(2, -1)

    def line_conv(self, name, x, axis):
        weight = normal(self.draw.choice([x.shape[1], 5]), x.shape[1], *[1] * (x.ndim - 2))
        weight /= x.shape[1] ** 0.5
        y = np.einsum("nc...,kc->nk...", x, weight.reshape(weight.shape[:2]))
        line = f"conv {name} {self.input(Fixed(weight))}"
        if y.shape != x.shape:
            return line, y
        other = self.alike(x.shape)
        return f"{line} residual={other}", y + self.values[other]

    def line_linear(self, name, x, axis):
        weight = normal(x.shape[-1], self.draw.choice([x.shape[-1], 7])) / x.shape[-1] ** 0.5
        return f"matmul {name} {self.input(Fixed(weight))}", x @ weight

    def line_product(self, name, x, axis):
        other = self.alike(x.shape)
        bounded = self.add(f"sin {other}", np.sin(self.values[other]))
        if axis % 2:
            return f"matmul {bounded} {name} transpose_a=1", self.values[bounded].mT @ x
        return f"matmul {name} {bounded} transpose_b=1", x @ self.values[bounded].mT

    def line_attention(self, name, x, axis):
        if x.ndim < 4:
            return self.line_sin(name, x, axis)
        k, v = self.alike(x.shape), self.alike(x.shape)
        weights = softmax(x @ self.values[k].mT / 64, 3)
        return f"attention {name} {k} {v} scale={1 / 64}", weights @ self.values[v]


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def check(seed):
    writer = Writer(seed)
    for _ in range(10):
        writer.step()
    names = [list(writer.values)[-1], *writer.draw.choices(list(writer.values), k=2)]
    lines = ";".join([*writer.lines, *(f"output {name}" for name in names)])
    lines = lines.format(*range(len(writer.inputs), len(writer.inputs) + len(writer.lines)))
    for got, name in zip(ours(lines, *writer.inputs), names, strict=True):
        assert_close(got, writer.values[name], 2e-3, (seed, lines))


@pytest.mark.parametrize("first", [0, 100])
def test_random_programs(first):
    for seed in range(first, first + 100):
        check(seed)
