// Makes chunks that the encoder cannot read where they lie: strided, padded or to be rounded.
// In both kernels x counts chunks, and the thread blocks along y share one.
#pragma once

#include "../format/rounding.h"
#include "encode_batch.cuh"

namespace gpuarr {

constexpr u32 kStagingThreads = 256;
constexpr u32 kMaxAxes = 17;  // an array's, and one for the bytes of an item

// A chunk's axes, innermost first. The innermost counts words.
struct GatherAxes {
  i64 strides[kMaxAxes];       // in bytes
  u32 extents[kMaxAxes];       // with padding
  u32 edge_extents[kMaxAxes];  // without it, in the array's last chunk along the axis
  u32 count;
  u32 word_bytes;
};

struct BoxSource {
  const u8* origin;
  u64 edges;  // a bit for each axis along which this chunk is the last
};

template <class Word>
__device__ inline void gather_words(const GatherAxes& axes, BoxSource box, ChunkSource target) {
  Word* const out = reinterpret_cast<Word*>(const_cast<u8*>(target.data));
  const u32 words = u32(target.filled / sizeof(Word)), turn = gridDim.y * kStagingThreads;
  for (u32 word = blockIdx.y * kStagingThreads + threadIdx.x; word < words; word += turn) {
    i64 offset = 0;
    bool padding = false;
    for (u32 axis = 0, rest = word; axis < axes.count; axis++) {
      const u32 at = rest % axes.extents[axis];
      rest /= axes.extents[axis];
      offset += at * axes.strides[axis];
      padding |= (box.edges >> axis & 1) && at >= axes.edge_extents[axis];
    }
    out[word] = padding ? Word{} : *reinterpret_cast<const Word*>(box.origin + offset);
  }
}

extern "C" __global__ void __launch_bounds__(kStagingThreads, 4)
    gather_chunks(const BoxSource* boxes, const ChunkSource* targets, GatherAxes axes) {
  const BoxSource box = boxes[blockIdx.x];
  const ChunkSource target = targets[blockIdx.x];
  if (axes.word_bytes == 1) gather_words<u8>(axes, box, target);
  if (axes.word_bytes == 2) gather_words<u16>(axes, box, target);
  if (axes.word_bytes == 4) gather_words<u32>(axes, box, target);
  if (axes.word_bytes == 8) gather_words<u64>(axes, box, target);
  if (axes.word_bytes == 16) gather_words<uint4>(axes, box, target);
}

// Rounds the floats that eight bytes hold.
template <class Bits>
__device__ inline u64 round_items(u64 items, u32 mantissa_bits, u32 dropped) {
  u64 rounded = 0;
  for (u32 shift = 0; shift < 64; shift += 8 * sizeof(Bits)) {
    rounded |= u64(round_mantissa(Bits(items >> shift), mantissa_bits, dropped)) << shift;
  }
  return rounded;
}

extern "C" __global__ void __launch_bounds__(kStagingThreads, 4)
    round_floats(const ChunkSource* sources, const ChunkSource* targets, u32 item_bytes,
                 u32 mantissa_bits, u32 dropped) {
  const auto round = [&](u32 low, u32 high) {
    const u64 items = low | u64(high) << 32;
    if (item_bytes == 2) return round_items<u16>(items, mantissa_bits, dropped);
    if (item_bytes == 4) return round_items<u32>(items, mantissa_bits, dropped);
    return round_items<u64>(items, mantissa_bits, dropped);
  };
  const ChunkSource source = sources[blockIdx.x];
  u8* const target = const_cast<u8*>(targets[blockIdx.x].data);
  const u32 size = u32(source.filled), turn = gridDim.y * kStagingThreads * kVectorBytes;
  for (u32 at = (blockIdx.y * kStagingThreads + threadIdx.x) * kVectorBytes; at < size;
       at += turn) {
    const uint4 vector = load_vector(source.data, size, at);
    *reinterpret_cast<ulonglong2*>(target + at) =
        make_ulonglong2(round(vector.x, vector.y), round(vector.z, vector.w));
  }
}

}  // namespace gpuarr
