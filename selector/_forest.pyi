from collections.abc import Sequence

def conv_features(
    input: Sequence[int],
    weight: Sequence[int],
    output: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[Sequence[int]],
    dilation: Sequence[int],
    groups: int,
    nhwc: bool,
    max_pool: bool,
    itemsize: int,
    bfloat16: bool,
    units: int,
    /,
) -> bytes: ...
def matmul_features(
    sizes: Sequence[int],
    trans_a: bool,
    trans_b: bool,
    constant_b: bool,
    itemsize: int,
    bfloat16: bool,
    units: int,
    /,
) -> bytes: ...

class Forest:
    def __init__(
        self,
        splits: bytes,
        thresholds: bytes,
        leaves: bytes,
        unit: float,
        inputs: int,
        outputs: int,
        /,
    ) -> None: ...
    def predict(self, row: bytes, /) -> list[float]: ...

class Scorer:
    def __init__(self, kernels: int, /) -> None: ...
    def add(
        self,
        columns: Sequence[int],
        trees: Forest,
        ceiling: float,
        power: float,
        gate: Forest | None,
        /,
    ) -> None: ...
    def predict(self, row: bytes, /) -> list[float]: ...
    def leaders(self, row: bytes, /) -> tuple[int, float, float]: ...

class Box:
    def __init__(self, low: Sequence[float], high: Sequence[float], /) -> None: ...
    def holds(self, row: bytes, /) -> bool: ...
