// Shuffle and bytedelta. A thread turns 16 elements into one vector of each plane.
#pragma once

#include "encode_analysis.cuh"

namespace gpuarr {

// byte_at(i) for i from 0 to 15.
template <class ByteAt>
__device__ inline uint4 gather_vector(ByteAt byte_at) {
  const auto word = [&](u32 i) {
    return byte_at(i) | byte_at(i + 1) << 8 | byte_at(i + 2) << 16 | byte_at(i + 3) << 24;
  };
  return make_uint4(word(0), word(4), word(8), word(12));
}

// Stores a plane's bytes of the 16 elements from `first`.
__device__ inline void store_plane_vector(const BatchBlock& block, const PaddedBytes& source,
                                          u32 plane, u32 first, uint4 bytes) {
  if (block.coding.delta) {
    const u32 previous = first ? source.byte((first - 1) * block.coding.element_bytes + plane) : 0;
    const uint4 before = bytes_before(bytes, previous);
    bytes = make_uint4(__vsub4(bytes.x, before.x), __vsub4(bytes.y, before.y),
                       __vsub4(bytes.z, before.z), __vsub4(bytes.w, before.w));
  }
  *reinterpret_cast<uint4*>(block.plane(plane) + first) = bytes;
}

// The common element sizes are transposed in registers.
template <u32 Size>
__device__ inline void split_in_registers(const BatchBlock& block, const PaddedBytes& source) {
  for (u32 first = threadIdx.x * kVectorBytes; first * Size < source.size;
       first += blockDim.x * kVectorBytes) {
    uint4 elements[Size];
#pragma unroll
    for (u32 i = 0; i < Size; i++) elements[i] = source.vector(first * Size + i * kVectorBytes);
#pragma unroll
    for (u32 plane = 0; plane < Size; plane++) {
      store_plane_vector(block, source, plane, first, gather_vector([&](u32 element) {
                           const u32 at = element * Size + plane;
                           return byte_of(elements[at / kVectorBytes], at % kVectorBytes);
                         }));
    }
  }
}

// Neighbouring threads take different planes of the same elements, and so share cache lines.
__device__ inline void split_bytewise(const BatchBlock& block, const PaddedBytes& source) {
  const u32 size = block.coding.element_bytes;
  const u32 vectors = size * divide_up(source.size / size, kVectorBytes);
  for (u32 vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
    const u32 plane = vector % size, first = vector / size * kVectorBytes;
    const auto byte_at = [&](u32 element) { return source.byte((first + element) * size + plane); };
    store_plane_vector(block, source, plane, first, gather_vector(byte_at));
  }
}

__device__ inline void split_block(const BatchBlock& block, const PaddedBytes& source) {
  const u32 size = block.coding.element_bytes;
  if (size == 1) return split_in_registers<1>(block, source);
  if (size == 2) return split_in_registers<2>(block, source);
  if (size == 3) return split_in_registers<3>(block, source);
  if (size == 4) return split_in_registers<4>(block, source);
  if (size == 8) return split_in_registers<8>(block, source);
  split_bytewise(block, source);
}

}  // namespace gpuarr
