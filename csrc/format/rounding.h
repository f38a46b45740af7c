// keep_bits: rounding IEEE floats to fewer mantissa bits, with integer operations only.
#pragma once

#include "base.h"

namespace gpuarr {

// Rounds to nearest, ties to even, clearing the low `dropped` >= 1 of `mantissa_bits` bits.
// NaN and infinity pass unchanged, and a value that would round to infinity rounds down.
template <class Bits>
GPUARR_SHARED Bits round_mantissa(Bits value, u32 mantissa_bits, u32 dropped) {
  const Bits magnitude = Bits(Bits(~Bits(0)) >> 1);
  const Bits infinity = Bits(magnitude >> mantissa_bits << mantissa_bits);
  const Bits low = Bits((Bits(1) << dropped) - 1);
  const Bits rounded = Bits((value + (low >> 1) + (value >> dropped & 1)) & ~low);
  const Bits finite = Bits(rounded & magnitude) >= infinity ? Bits(value & ~low) : rounded;
  return Bits(value & magnitude) >= infinity ? value : finite;
}

}  // namespace gpuarr
