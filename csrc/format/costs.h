// The size estimates and thresholds behind the choice of a recipe and of each stream's form.
// They steer the encoders only: a reader needs none of this.
#pragma once

#include "base.h"

namespace gpuarr {

constexpr u32 kBit = 256;  // costs count 256ths of a bit
constexpr u32 kRunCost = 13 * kBit;

GPUARR_SHARED u32 log2_cost(u32 value) {
  const u32 whole = top_bit(value);
  const u32 fraction = (value << (31 - whole) >> 15) & 0xFFFF;
  const u32 bulge = (fraction * (0x10000 - fraction) >> 16) * 22675 >> 16;
  return whole * kBit + ((fraction + bulge) >> 8);
}

// What `count` > 0 copies of one symbol cost among `total`. A code is at least one bit long.
GPUARR_SHARED u32 symbol_cost(u32 count, u32 total) {
  return count * larger(log2_cost(total) - log2_cost(count), kBit);
}

// A sample looks more orderly than its source, by about this much for each distinct symbol.
constexpr u32 kSampleBiasCost = 185;

// A coded stream must save 1/64 of its raw size to be worth decoding.
GPUARR_SHARED constexpr bool worth_coding(u64 coded, u64 raw) { return coded < raw - raw / 64; }

// A stream is probed with this many bytes, in pieces spread over it.
constexpr u32 kProbePieces = 32;
constexpr u32 kProbePieceBytes = 16;
constexpr u32 kProbeBytes = kProbePieces * kProbePieceBytes;

// Whether a probe whose byte counts have this sum of squares is as good as random.
GPUARR_SHARED constexpr bool looks_like_noise(u32 sum_of_squares) {
  constexpr u32 by_chance = kProbeBytes * (kProbeBytes - 1) / 256;
  return sum_of_squares - kProbeBytes < by_chance + by_chance / 5;
}

// A recipe that takes longer to run must save 1/64 over the best faster one.
GPUARR_SHARED constexpr bool clearly_cheaper(u64 slower, u64 faster) {
  return worth_coding(slower, faster);
}

}  // namespace gpuarr
