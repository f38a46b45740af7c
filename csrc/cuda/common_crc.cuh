// CRC32C of a byte range, by a warp or a thread block. Threads take turns at its 16-byte vectors.
#pragma once

#include "../format/crc32c.h"
#include "common_bytes.cuh"
#include "common_scan.cuh"

namespace gpuarr {

// Feeds a fixed number of zero bytes to a CRC register. Each table covers five bits of it and so
// fills one cache line, which lets a warp's 32 lookups share one access.
struct alignas(128) CrcSkip {
  static constexpr u32 kTables = 7;
  u32 table[kTables][32] = {};

  __device__ constexpr explicit CrcSkip(u32 bytes) {
    const u32 factor = crc_skip_factor(bytes);
    for (u32 i = 0; i < kTables; i++) {
      for (u32 bits = 0; bits < 32; bits++) table[i][bits] = crc_multiply(bits << 5 * i, factor);
    }
  }

  __device__ u32 operator()(u32 crc) const {
    u32 result = 0;
#pragma unroll
    for (u32 i = 0; i < kTables; i++) result ^= __ldg(&table[i][crc >> 5 * i & 31]);
    return result;
  }
};

template <u32 Threads>
struct CrcTables {
  CrcSkip word{4};
  CrcSkip word_and_turn{4 + (Threads - 1) * kVectorBytes};
  u32 vector_factors[Threads] = {};  // for skipping this many vectors

  __device__ constexpr CrcTables() {
    const u32 one_vector = crc_skip_factor(kVectorBytes);
    vector_factors[0] = crc_skip_factor(0);
    for (u32 i = 1; i < Threads; i++) {
      vector_factors[i] = crc_multiply(vector_factors[i - 1], one_vector);
    }
  }
};

template <u32 Threads>
__device__ const CrcTables<Threads> kCrcTables{};

// One thread's share of the CRC register. The shares of all ranks XOR to the whole.
template <u32 Threads>
__device__ inline u32 crc32c_share(const u8* data, u32 size, u32 rank) {
  const CrcTables<Threads>& tables = kCrcTables<Threads>;
  const u32 lead = size % kVectorBytes;
  u32 crc = 0;
  if (!rank) {
    crc = 0xFFFFFFFF;
    for (u32 at = 0; at < lead; at++) crc = crc_advance(crc ^ data[at], 8);
  }
  for (u32 at = lead + rank * kVectorBytes; at < size; at += Threads * kVectorBytes) {
    const uint4 vector = load_vector(data, size, at);
    crc = tables.word(tables.word(tables.word(crc ^ vector.x) ^ vector.y) ^ vector.z) ^ vector.w;
    const u32 vectors_after = (size - at) / kVectorBytes - 1;
    if (vectors_after < Threads) {
      return crc_multiply(tables.word(crc), tables.vector_factors[vectors_after]);
    }
    crc = tables.word_and_turn(crc);
  }
  return crc;
}

// Every lane makes the call and gets the checksum.
__device__ inline u32 warp_crc32c(const u8* data, u32 size) {
  return ~warp_reduce(crc32c_share<kWarpLanes>(data, size, lane_index()), ExclusiveOr{});
}

// Every thread makes the call and gets the checksum. Put a barrier between writing and this.
template <u32 Threads>
__device__ inline u32 block_crc32c(const u8* data, u32 size) {
  return ~block_reduce<Threads>(crc32c_share<Threads>(data, size, threadIdx.x), ExclusiveOr{});
}

}  // namespace gpuarr
