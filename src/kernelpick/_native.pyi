from collections.abc import Sequence
from typing import Any

# Dtypes, features and kernels' descriptions: src/bindings/descriptions.cpp

class Dtype:
    name: str
    accumulator: str
    unit_roundoff: float
    default_max_error: float

class Kernel:
    name: str
    op: str
    family: str
    version: int
    exact: bool
    dtypes: list[str]
    arithmetic: str
    counterpart: str
    def declines(self, problem: Any, device: Any, /) -> str | None: ...
    def workspace(self, problem: Any, device: Any, /) -> float: ...
    def error(self, problem: Any, /) -> float: ...
    def estimate_ms(self, problem: Any, device: Any, /) -> float: ...
    def estimate_prepare_ms(self, problem: Any, device: Any, /) -> float: ...

def dtypes() -> list[Dtype]: ...
def varied_sum_error(dtype: str, terms: float, amplification: float, /) -> float: ...
def sum_error(dtype: str, terms: float, /) -> float: ...
def feature_names(op: str, /) -> list[str]: ...
def features(problem: Any, units: int, /) -> bytes: ...
def exclusion(constraints: Any, kernel: Any, problem: Any, device: Any, /) -> str | None: ...

# The rules for fields: src/bindings/fields.cpp

MAX_SIZE: int

def set_fields(problem: Any, fields: Any, op: str, given: tuple[Any, ...], /) -> None: ...
def is_sequence(value: object, /) -> bool: ...
def read_size(fields: Any, name: str, value: object, least: int, most: int, /) -> int: ...
def read_flag(fields: Any, name: str, value: object, /) -> bool: ...
def read_word(fields: Any, name: str, value: object, allowed: tuple[str, ...], /) -> str: ...

# This machine: src/bindings/host.cpp

MAX_THREADS: int

def host_processor() -> str: ...
def host_instruction_set() -> str: ...
def host_threads(cpus: int, root: str = "") -> int: ...
def cpu_name(processor: str, isa: str, threads: int, /) -> str: ...

# The CPU kernels: src/bindings/cpu.cpp

INSTRUCTION_SETS: tuple[str, ...]
HOST_INSTRUCTION_SETS: tuple[str, ...]
HOST_CAPABILITIES: tuple[str, ...]
ACTIVATIONS: tuple[str, ...]
CACHE_LINE: int

class Machine:
    threads: int
    def __init__(self, device: Any, dtype: str, /) -> None: ...
    def product_cycles(self, rows: float, columns: int, depth: float, /) -> float: ...
    def stream_cycles(self, nbytes: float, footprint: float, /) -> float: ...
    def to_ms(self, cycles: float, /) -> float: ...

class CpuKernel(Kernel):
    packing: str
    def weight_form(self, problem: Any, device: Any, /) -> str: ...

class Weights: ...

class Runner:
    workspace: int
    spans: list[tuple[int, int]]
    def __call__(self, *arrays: Any) -> Any: ...

def cpu_kernels() -> list[CpuKernel]: ...
def plan(
    kernel: str,
    problem: Any,
    device: Any,
    weight: Any,
    bias: Any,
    activation: str | None,
    weights: Weights,
    /,
) -> Runner: ...
def bytes_to_cache_line(array: Any, /) -> int: ...
def evict(address: int, nbytes: int, threads: int, /) -> None: ...
def activate(activation: str, dtype: str, array: Any, count: int, /) -> None: ...
def max_pool(x: Any, y: Any, sizes: Sequence[int], threads: int, /) -> None: ...

# Graphs: src/bindings/graph.cpp

_Form = tuple[tuple[int, ...], tuple[int, ...]]

class Graph:
    def add(
        self,
        op: str,
        inputs: Sequence[int],
        integers: Sequence[int],
        sizes: Sequence[int],
        number: float,
        /,
    ) -> int: ...
    def add_output(self, node: int, order: Sequence[int] | None, /) -> None: ...
    def plan(
        self, inputs: Sequence[_Form], sizes: Sequence[int], device: Any, plan_layer: Any, /
    ) -> Schedule: ...

class Schedule:
    arena_bytes: int
    outputs: list[_Form]
    instructions: list[tuple[int, str]]
    def views(self, index: int, /) -> list[tuple[int, int, _Form]]: ...
    def run(self, arena: int, tensors: Sequence[int], first: int, end: int, /) -> None: ...

# Models and rankings: src/bindings/selector.cpp

LEAST_SCORE: float
MAX_KERNELS: int
UNKNOWN_KERNEL: str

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

class Head:
    def __init__(
        self,
        columns: Sequence[int],
        trees: Forest,
        ceiling: float,
        power: float,
        gate: Forest | None,
        /,
    ) -> None: ...

class Ranker:
    def __init__(
        self,
        kernels: Sequence[str],
        heads: Sequence[Head],
        roofline: Sequence[float],
        slowdown: Forest,
        calibration: Sequence[float],
        low: Sequence[float],
        high: Sequence[float],
        workspace: Sequence[float | None],
        /,
    ) -> None: ...
    def scores(self, row: bytes, /) -> list[float]: ...
    def best_ms(self, row: bytes, flops: float, nbytes: float, /) -> float: ...
    def covers(self, row: bytes, /) -> bool: ...
    def confidence(self, score: float, runner_up: float, /) -> float: ...

_Question = tuple[Any, Any, Any]  # A problem, a request and facts.

class Chooser:
    def __init__(
        self,
        device: Any,
        kernels: Sequence[tuple[Any, str]],
        denied: Sequence[str],
        ranker: Ranker | None,
        home: Any,
        choice_class: type,
        /,
    ) -> None: ...
    def choose(self, question: _Question, /) -> Any: ...
    def alternatives(
        self, question: _Question, chosen: str, most: int | None, /
    ) -> list[dict[str, Any]]: ...
    def entries(self, question: _Question, /) -> list[tuple[str, float, Any]]: ...
    def exclusion(self, question: _Question, kernel: str, /) -> str | None: ...
    def excluded(self, question: _Question, /) -> list[tuple[str, str]]: ...

def confidence_terms(score: float, runner_up: float, /) -> list[float]: ...
def pattern_covers(pattern: str, kernel: str, /) -> bool: ...
