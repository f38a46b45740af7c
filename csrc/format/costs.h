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

// Whether a planes candidate should replace the best coding so far, given their costs on a sample.
// Candidates come fastest first, so each must earn the extra time that it takes.
GPUARR_SHARED constexpr bool planes_win(u64 cost, u64 best_cost, bool best_is_runs,
                                        u32 sample_bytes) {
  if (!best_is_runs) return worth_coding(cost, best_cost);
  const bool few_runs = 2 * best_cost > u64(sample_bytes) * 8 * kBit;  // then planes are faster too
  return few_runs ? cost <= best_cost : cost < best_cost - best_cost / 12;
}

}  // namespace gpuarr
