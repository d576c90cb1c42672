"""Every kernel against float64."""

import pytest
import zoo
from zoo import HOPPER, TURING


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_shared_cases(name, gpu):
    kernel = zoo.KERNELS[name]
    zoo.check_all(kernel, gpu, list(zoo.enrolled(kernel, gpu)))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kernel in zoo.KERNELS.items()
        if kernel.family not in ("vendor", "strassen") and any(zoo.enrolled(kernel, TURING))
    ],
)
def test_on_turing(name, turing):
    kernel = zoo.KERNELS[name]
    trials = list(zoo.enrolled(kernel, turing))
    paths = ("aligned and deep", "odd small batch", "3x3 in whole vectors", "depthwise 3x3")
    zoo.check_all(kernel, turing, [trial for trial in trials if trial[0] in paths] or trials[:1])


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_the_cases_reach_every_dtype_that_a_kernel_takes(name):
    kernel = zoo.KERNELS[name]
    problems = [problem for _, problem, _ in zoo.enrolled(kernel, HOPPER)]
    taken = {form.dtype for problem in problems for form in zoo.forms(kernel, problem, HOPPER)}
    assert len(problems) >= 3
    assert {problem.dtype for problem in problems} == taken


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_a_kernel_reports_the_arithmetic_in_its_name(name):
    kernel, parts = zoo.KERNELS[name], set(name.split("."))
    tensor_cores = parts & {"mma", "cublas", "cudnn"}
    for _, problem, _ in zoo.enrolled(kernel, HOPPER):
        widened = "float64" if problem.dtype == "float64" else "float32"
        (expected,) = parts & {"tf32", "tf32x3"} or {problem.dtype if tensor_cores else widened}
        assert kernel.arithmetic(problem) == expected
