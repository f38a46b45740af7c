// Looking at bytes: which repeat, which belong to runs, and what coding them would cost.
#pragma once

#include "../format/costs.h"
#include "../format/runs.h"
#include "encode_batch.cuh"

namespace gpuarr {

constexpr u32 kWholeVector = 0xFFFF;  // masks have one bit for each byte of a vector
constexpr u32 kWarpBytes = kWarpLanes * kVectorBytes;

// `index` must be known at compile time, or the vector leaves its registers.
__device__ inline u32 byte_of(uint4 vector, u32 index) {
  const u32 word = index < 4 ? vector.x : index < 8 ? vector.y : index < 12 ? vector.z : vector.w;
  return word >> index % 4 * 8 & 255;
}

// Each byte's predecessor.
__device__ inline uint4 bytes_before(uint4 vector, u32 previous_byte) {
  return shift_vectors(make_uint4(0, 0, 0, previous_byte << 24), vector, kVectorBytes - 1);
}

__device__ inline u32 equal_mask(uint4 a, uint4 b) {
  const auto four = [](u32 x, u32 y) { return (__vcmpeq4(x, y) & 0x08040201) * 0x01010101 >> 24; };
  return four(a.x, b.x) | four(a.y, b.y) << 4 | four(a.z, b.z) << 8 | four(a.w, b.w) << 12;
}

// The bytes of the vector at `at` that lie before `end`.
__device__ inline u32 mask_before(u32 at, u32 end) {
  return at < end ? (1u << smaller(end - at, kVectorBytes)) - 1 : 0;
}

// Given marks on the bytes that repeat their predecessor, keeps those that runs stand for.
// The outer six bits on each side are context only.
template <class Bits>
__device__ inline Bits covered_by_runs(Bits marks) {
  static_assert(kMinRepeats == 7);
  marks &= marks >> 1;
  marks &= marks >> 2;
  marks &= marks >> 3;
  marks |= marks << 1;
  marks |= marks << 2;
  return marks | marks << 3;
}

__device__ inline void clear_counts(u32* counts) {
  __syncwarp();
  for (u32 symbol = lane_index(); symbol < 256; symbol += kWarpLanes) counts[symbol] = 0;
  __syncwarp();
}

__device__ inline void count_vector(uint4 vector, u32 mask, u32* counts) {
#pragma unroll
  for (u32 i = 0; i < kVectorBytes; i++) {
    if (mask >> i & 1) atomicAdd(&counts[byte_of(vector, i)], 1u);
  }
}

// A warp sums term(symbol) over all byte values.
template <class Term>
__device__ inline u32 sum_over_symbols(Term term) {
  u32 sum = 0;
  for (u32 symbol = lane_index(); symbol < 256; symbol += kWarpLanes) sum += term(symbol);
  return warp_reduce(sum);
}

template <class CountOf>
__device__ inline u32 huffman_cost(CountOf count_of, u32 total, u32 cost_per_symbol = 0) {
  return sum_over_symbols([&](u32 symbol) {
    const u32 count = count_of(symbol);
    return count ? symbol_cost(count, total) + cost_per_symbol : 0;
  });
}

struct Probe {
  bool noise;  // no coding will shrink it
  bool runs;   // worth scanning for runs
};

// By one warp, which owns counts[256].
__device__ inline Probe probe_stream(const PaddedBytes& stream, u32* counts) {
  static_assert(kProbePieces == kWarpLanes && kProbePieceBytes == kVectorBytes);
  if (stream.size < 8 * kProbeBytes) return {false, true};
  clear_counts(counts);
  const u32 stride = (stream.size - kProbePieceBytes) / (kProbePieces - 1);
  const uint4 piece = stream.vector(lane_index() * stride);
  count_vector(piece, kWholeVector, counts);
  __syncwarp();
  const auto flat = [](u32 low, u32 high) { return low == high && low == low % 256 * 0x01010101; };
  const u32 flat_words = warp_reduce(u32(flat(piece.x, piece.y) + flat(piece.z, piece.w)));
  const u32 squares = sum_over_symbols([&](u32 symbol) { return counts[symbol] * counts[symbol]; });
  return {looks_like_noise(squares), flat_words >= kProbeBytes / 8 / 8};
}

}  // namespace gpuarr
