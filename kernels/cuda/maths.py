"""The ways to multiply, with what each needs and how far it errs."""

from dataclasses import dataclass

from ..devices import Device
from ..dtypes import STORAGE, accumulator, varied_sum_error
from . import gpus

HALVES = ("float16", "bfloat16")
TF32_ROUNDOFF = 2**-11

# Tensor cores truncate a sum each time they add a block of products to it. The losses all have the
# sum's sign, so they add up linearly. A block is 16 bytes of depth, or more.
_TRUNCATION = 2**-24
_BLOCK = {"half": 8, "tf32": 4}


def truncation(unit: str, terms: int) -> float:
    """What tensor cores lose of a sum of `terms` products."""
    return terms / _BLOCK[unit] * _TRUNCATION


@dataclass(frozen=True)
class Math:
    name: str
    product: str
    """The template in warp_product.cuh."""
    dtypes: tuple[str, ...]
    tensor_unit: str | None
    share: float
    """The share of what its instructions can attain that estimates assume for a large tile."""

    @property
    def exact(self) -> bool:
        """The tail of an infinity is NaN, where one product would give an infinity."""
        return self.name != "tf32x3"

    def unit(self, dtype: str) -> str:
        return self.tensor_unit or accumulator(dtype)

    def arithmetic(self, dtype: str) -> str:
        """As `Kernel.arithmetic` names it. Only tensor cores multiply half types unwidened."""
        return {"simt": accumulator(dtype), "mma": dtype}.get(self.name, self.name)

    def declines(self, dtype: str, device: Device) -> str | None:
        if dtype not in self.dtypes:
            return f"it takes {' and '.join(self.dtypes)}, not {dtype}"
        if self.tensor_unit and dtype != "float16" and gpus.capability(device) < 80:
            return f"tensor cores take {dtype} from sm_80 on, and {device.name} is {device.isa}"
        return None

    def error(self, dtype: str, terms: int, amplification: float = 1.0) -> float:
        """A bound for a sum of `terms` products, whose errors a transform may then amplify."""
        added = {
            "simt": 0.0,
            "mma": truncation("half", terms),
            "tf32": 0.8 * TF32_ROUNDOFF + truncation("tf32", terms),
            # The dropped tails, and the truncations within one tile.
            "tf32x3": 2**-20 + truncation("tf32", 64),
        }[self.name]
        return varied_sum_error(dtype, terms, amplification) + added * amplification


SIMT = Math("simt", "Simt", tuple(STORAGE), None, 0.7)
MMA = Math("mma", "Mma", HALVES, "half", 0.5)
TF32 = Math("tf32", "Tf32", ("float32",), "tf32", 0.45)
TF32X3 = Math("tf32x3", "Tf32x3", ("float32",), "tf32", 0.5 / 3)


def vendor_math(dtype: str, tf32: bool) -> Math:
    """What cuBLAS and cuDNN multiply with."""
    return TF32 if tf32 else MMA if dtype in HALVES else SIMT
