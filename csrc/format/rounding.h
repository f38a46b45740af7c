// keep_bits and abs_error: rounding IEEE floats with integer operations only, so that every
// processor gives the same bits.
#pragma once

#include "base.h"

namespace gpuarr {

struct Rounding {
  u32 item_bytes, mantissa_bits;
  u32 dropped;     // the most bits that a value may lose. Nothing is rounded if it is 0.
  u32 step;        // abs_error's step is the smallest subnormal times 2^step. 0 means no step.
  u32 is_swapped;  // the floats are big-endian
};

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

// Rounds to the nearest multiple of the step, ties to even, but clears at most `most_dropped` bits
// of the significand. Every zero comes out positive, since random signs would not compress.
// NaN and infinity pass unchanged. So does a value that would round to infinity, since rounding it
// down could break the bound. `Word` is at least as wide as `Bits`.
template <class Bits, class Word>
GPUARR_SHARED Bits round_to_step(Word value, u32 mantissa_bits, u32 most_dropped, u32 step) {
  const Word largest = Bits(~Bits(0)) >> 1, infinity = largest >> mantissa_bits << mantissa_bits;
  const Word magnitude = value & largest;
  // The magnitude is the smallest subnormal times significand * 2^scale.
  const Word scale = larger(magnitude >> mantissa_bits, Word(1)) - 1;
  const Word significand = magnitude - (scale << mantissa_bits);
  const u32 dropped = smaller(larger(step, u32(scale)) - u32(scale), most_dropped);
  // Two shifts of 32 bits, since GCC does not vectorise one of 64.
  const Word unit =
      sizeof(Word) == 4 ? 1u << dropped : Word(1u << dropped / 2) * (1u << (dropped + 1) / 2);
  const Word low = unit - 1, odd = significand & unit ? low & 1 : 0;
  const Word kept = (significand + (low >> 1) + odd) & ~low;
  const Word rounded = (scale << mantissa_bits) + kept;
  const Word finite = kept ? (value - magnitude) | rounded : 0;
  return Bits(larger(magnitude, rounded) >= infinity ? value : finite);
}

template <class Bits>
GPUARR_SHARED Bits swap_bytes(Bits value) {
  Bits swapped = 0;
  for (u32 shift = 0; shift < 8 * sizeof(Bits); shift += 8) {
    swapped = Bits(swapped << 8 | (value >> shift & 0xFF));
  }
  return swapped;
}

template <class Bits>
GPUARR_SHARED Bits round_float(Bits value, const Rounding& how) {
  using Word = decltype(value + 0u);  // vectors shift lanes of 32 and 64 bits only
  if (how.is_swapped) value = swap_bytes(value);
  value = how.step ? round_to_step<Bits, Word>(value, how.mantissa_bits, how.dropped, how.step)
                   : round_mantissa(value, how.mantissa_bits, how.dropped);
  return how.is_swapped ? swap_bytes(value) : value;
}

}  // namespace gpuarr
