// Rounds floats for keep_bits and abs_error, before they are encoded.
#pragma once

#include "../format/rounding.h"
#include "encode_batch.cuh"

namespace gpuarr {

constexpr u32 kRoundingThreads = 256;

// Rounds the floats that eight bytes hold.
template <class Bits>
__device__ inline u64 round_items(u64 items, const Rounding& how) {
  u64 rounded = 0;
  for (u32 shift = 0; shift < 64; shift += 8 * sizeof(Bits)) {
    rounded |= u64(round_float(Bits(items >> shift), how)) << shift;
  }
  return rounded;
}

// `target` is aligned, has room for a whole number of vectors, and may be `source`.
extern "C" __global__ void __launch_bounds__(kRoundingThreads, 4)
    round_floats(const u8* source, u8* target, u32 size, u32 item_bytes, u32 mantissa_bits,
                 u32 dropped, u32 step, u32 is_swapped) {
  const Rounding how = {item_bytes, mantissa_bits, dropped, step, is_swapped};
  const auto round = [&](u32 low, u32 high) {
    const u64 items = low | u64(high) << 32;
    if (item_bytes == 2) return round_items<u16>(items, how);
    if (item_bytes == 4) return round_items<u32>(items, how);
    return round_items<u64>(items, how);
  };
  const u32 turn = gridDim.x * kRoundingThreads * kVectorBytes;
  for (u32 at = (blockIdx.x * kRoundingThreads + threadIdx.x) * kVectorBytes; at < size;
       at += turn) {
    const uint4 vector = load_vector(source, size, at);
    *reinterpret_cast<ulonglong2*>(target + at) =
        make_ulonglong2(round(vector.x, vector.y), round(vector.z, vector.w));
  }
}

}  // namespace gpuarr
