// Writes computed bytes with aligned 16-byte stores, to a destination at any alignment.
#pragma once

#include "common.cuh"

namespace gpuarr {

__device__ inline uint4 repeated_byte(u32 value) {
  const u32 word = value * 0x01010101;
  return make_uint4(word, word, word, word);
}

// The bytes of 16 calls of next().
template <class Next>
__device__ inline uint4 gather_vector(Next next) {
  u32 words[4] = {};
#pragma unroll
  for (u32 i = 0; i < kVectorBytes; i++) words[i / 4] |= u32(next()) << 8 * (i % 4);
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// The thread block fills out[first, end). vector_at(i) gives the 16 bytes from i, and byte_at(i)
// one byte of the unaligned ends. There is no barrier.
template <class VectorAt, class ByteAt>
__device__ inline void block_store(u8* out, u32 first, u32 end, VectorAt vector_at,
                                   ByteAt byte_at) {
  const u32 body = smaller(first + (kVectorBytes - misalignment(out + first)) % kVectorBytes, end);
  const u32 tail = end - (end - body) % kVectorBytes;
  for (u32 at = body + threadIdx.x * kVectorBytes; at < tail; at += blockDim.x * kVectorBytes) {
    *reinterpret_cast<uint4*>(out + at) = vector_at(at);
  }
  const u32 rank = threadIdx.x, lead = body - first;
  const u32 edge = rank < lead ? first + rank : tail + (rank - lead);
  if (edge < end) out[edge] = byte_at(edge);
}

__device__ inline void block_fill(u8* out, u8 value, u32 size) {
  block_store(out, 0, size, [=](u32) { return repeated_byte(value); }, [=](u32) { return value; });
}

}  // namespace gpuarr
