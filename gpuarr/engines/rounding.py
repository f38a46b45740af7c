"""What `keep_bits` and `abs_error` mean for the bits of a dtype. Both engines' kernels take it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpuarr.layout.dtypes import float_format


class Rounding(NamedTuple):
    """As in csrc/format/rounding.h."""

    item_bytes: int  # of one float, so half of a complex value
    mantissa_bits: int
    dropped: int  # the most bits that a value may lose
    step: int  # values become multiples of the smallest subnormal times 2**step, unless it is 0
    is_swapped: bool


@functools.lru_cache(256)
def plan_rounding(
    dtype: np.dtype, keep_bits: int | None, abs_error: float | None
) -> Rounding | None:
    """With both options, both bounds hold. None if that leaves nothing to round."""
    floats = float_format(dtype)
    if floats is None:
        return None
    item_bytes, mantissa_bits = floats
    # With two bits more than its mantissa gone, a value is zero.
    dropped = mantissa_bits + 2 if keep_bits is None else mantissa_bits - keep_bits
    step = 0
    if abs_error is not None:
        exponent_bits = 8 * item_bytes - 1 - mantissa_bits
        subnormal_power = 2 - (1 << exponent_bits - 1) - mantissa_bits
        step = _step_power(abs_error, dtype.kind == "c") - subnormal_power
        if step <= 0:
            return None
    if dropped <= 0:
        return None
    return Rounding(item_bytes, mantissa_bits, dropped, step, not dtype.isnative)


def _step_power(bound: float, is_complex: bool) -> int:
    """The largest power of two whose multiples come within `bound` of every value.

    A real value is at most half a step from one, and a complex value √½ of a step.
    """
    fraction, power = math.frexp(bound)
    return power - 1 if is_complex and fraction < math.sqrt(0.5) else power
