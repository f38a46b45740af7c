// 16-byte accesses to byte ranges at any alignment. Nothing here touches a byte outside its range.
#pragma once

#include "../format/base.h"

namespace gpuarr {

constexpr u32 kVectorBytes = 16;

__device__ inline u32 misalignment(const void* at) {
  return u32(reinterpret_cast<u64>(at)) % kVectorBytes;
}

// The 16 bytes that start `skip` < 16 bytes into `low` and go on in `high`.
__device__ inline uint4 shift_vectors(uint4 low, uint4 high, u32 skip) {
  if (skip & 8) {
    low = make_uint4(low.z, low.w, high.x, high.y);
    high = make_uint4(high.z, high.w, 0, 0);
  }
  if (skip & 4) {
    low = make_uint4(low.y, low.z, low.w, high.x);
    high.x = high.y;
  }
  const u32 bits = skip % 4 * 8;
  return make_uint4(__funnelshift_r(low.x, low.y, bits), __funnelshift_r(low.y, low.z, bits),
                    __funnelshift_r(low.z, low.w, bits), __funnelshift_r(low.w, high.x, bits));
}

// The 16 bytes from `offset` of data[0, size). Bytes past the end read as zero.
__device__ inline uint4 load_vector(const u8* data, u32 size, u32 offset) {
  if (offset >= size) return make_uint4(0, 0, 0, 0);
  const u32 skip = misalignment(data + offset), left = size - offset;
  const uint4* const aligned = reinterpret_cast<const uint4*>(data + offset - skip);
  if (!skip && left >= kVectorBytes) return *aligned;
  if (offset >= skip && left + skip >= 2 * kVectorBytes) {
    return shift_vectors(aligned[0], aligned[1], skip);
  }
  u64 low = 0, high = 0;
#pragma unroll 1
  for (u32 i = smaller(left, kVectorBytes); i--;) {
    high = high << 8 | low >> 56;
    low = low << 8 | data[offset + i];
  }
  return make_uint4(u32(low), u32(low >> 32), u32(high), u32(high >> 32));
}

// Threads with the ranks 0 to `threads` - 1 copy together. The ranges must not overlap.
__device__ inline void copy_bytes(u8* to, const u8* from, u32 size, u32 rank, u32 threads) {
  const u32 lead = smaller((kVectorBytes - misalignment(to)) % kVectorBytes, size);
  const u32 tail = size - (size - lead) % kVectorBytes;
  for (u32 at = rank; at < lead; at += threads) to[at] = from[at];
  for (u32 at = lead + rank * kVectorBytes; at < tail; at += threads * kVectorBytes) {
    *reinterpret_cast<uint4*>(to + at) = load_vector(from, size, at);
  }
  for (u32 at = tail + rank; at < size; at += threads) to[at] = from[at];
}

// The whole thread block copies. There is no barrier.
__device__ inline void block_copy(u8* to, const u8* from, u32 size) {
  copy_bytes(to, from, size, threadIdx.x, blockDim.x);
}

}  // namespace gpuarr
