// Undoes bytedelta and the shuffle, a tile at a time through shared memory.
#pragma once

#include "../format/chunk.h"
#include "decode_store.cuh"

namespace gpuarr {

constexpr u32 kPlaneTileBytes = 16 << 10;
constexpr u32 kWarpVectorBytes = kWarpLanes * kVectorBytes;
constexpr u32 kPlaneSkewBytes = kVectorBytes;  // starts each plane of a tile in another bank

struct PlaneSource {
  const u8* data;  // null for a constant plane
  u8 value;
  u8 sum;  // of the bytes in earlier tiles
};

// Running sums of the four bytes of `word`, on top of the last byte of `previous`.
__device__ inline u32 sum_bytes(u32 word, u32 previous) {
  word = __vadd4(word, word << 8);
  word = __vadd4(word, word << 16);
  return __vadd4(word, __byte_perm(previous, 0, 0x3333));
}

// Running sums through the vectors of a warp, on top of `sum`, which then takes in all of them.
__device__ inline uint4 undo_delta(uint4 vector, u32& sum) {
  vector.x = sum_bytes(vector.x, 0);
  vector.y = sum_bytes(vector.y, vector.x);
  vector.z = sum_bytes(vector.z, vector.y);
  vector.w = sum_bytes(vector.w, vector.z);
  const u32 own = vector.w >> 24, through_here = sum + warp_inclusive_scan(own);
  sum = __shfl_sync(kAllLanes, through_here, kWarpLanes - 1);
  const u32 before = __byte_perm(through_here - own, 0, 0);
  return make_uint4(__vadd4(vector.x, before), __vadd4(vector.y, before), __vadd4(vector.z, before),
                    __vadd4(vector.w, before));
}

// For a warp. Moves at least `count` bytes from `first` of a plane to its row of the tile.
__device__ inline void stage_plane(PlaneSource& source, u32 plane_size, bool delta, u32 first,
                                   u32 count, u8* row) {
  const u8* const data = source.data;
  u32 sum = source.sum;
  for (u32 done = 0; done < count; done += kWarpVectorBytes) {
    const u32 at = done + lane_index() * kVectorBytes;
    const uint4 vector =
        data ? load_vector(data, plane_size, first + at) : repeated_byte(source.value);
    *reinterpret_cast<uint4*>(row + at) = delta ? undo_delta(vector, sum) : vector;
  }
  __syncwarp();  // a shuffle does not order the other lanes' reads of the old sum
  if (delta && lane_index() == 0) source.sum = u8(sum);
}

// For a thread block. Writes the first `size` bytes of the elements. `sources` is shared memory.
__device__ inline void interleave_planes(PlaneSource* sources, u32 planes, u32 plane_size,
                                         bool delta, u8* out, u32 size) {
  __shared__ __align__(16) u8 tile[kPlaneTileBytes + kMaxPlanes * kPlaneSkewBytes];
  const u32 tile_elements = kPlaneTileBytes / planes / kWarpVectorBytes * kWarpVectorBytes;
  const u32 pitch = tile_elements + kPlaneSkewBytes;
  for (u32 first = 0; first * planes < size; first += tile_elements) {
    const u32 tile_bytes = smaller(tile_elements * planes, size - first * planes);
    for (u32 plane = warp_index(); plane < planes; plane += blockDim.x / kWarpLanes) {
      stage_plane(sources[plane], plane_size, delta, first, divide_up(tile_bytes, planes),
                  tile + plane * pitch);
    }
    __syncthreads();
    const auto place = [&](u32 at) { return at % planes * pitch + at / planes; };
    const auto vector_at = [&](u32 at) {
      u32 from = place(at);
      return gather_vector([&] {
        const u8 byte = tile[from];
        from += pitch;
        if (from >= planes * pitch) from -= planes * pitch - 1;  // on to the next element
        return byte;
      });
    };
    block_store(out + first * planes, 0, tile_bytes, vector_at,
                [&](u32 at) { return tile[place(at)]; });
    __syncthreads();
  }
}

}  // namespace gpuarr
