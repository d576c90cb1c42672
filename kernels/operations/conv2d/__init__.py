"""2-D convolution."""

from ..operation import Operation
from .problem import Conv2d


class Conv2dOperation(Operation[Conv2d]):
    problem_class = Conv2d
