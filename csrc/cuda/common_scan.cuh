// Scans and reductions. Every thread of the warp, or of the thread block, must make the call.
#pragma once

#include "../format/base.h"

namespace gpuarr {

constexpr u32 kWarpLanes = 32;
constexpr u32 kAllLanes = 0xFFFFFFFF;

__device__ inline u32 lane_index() { return threadIdx.x % kWarpLanes; }
__device__ inline u32 warp_index() { return threadIdx.x / kWarpLanes; }

// Ways to combine values. Any other must be associative and have zero as its identity.
struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Maximum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return larger(a, b);
  }
};
struct ExclusiveOr {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a ^ b;
  }
};

// Combines the values of this lane and those below it.
template <class T, class Combine = Sum>
__device__ inline T warp_inclusive_scan(T value, Combine combine = {}) {
#pragma unroll
  for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(below, value);
  }
  return value;
}

// Gives every lane the result. `combine` must be commutative.
template <class T, class Combine = Sum>
__device__ inline T warp_reduce(T value, Combine combine = {}) {
#pragma unroll
  for (u32 flip = 1; flip < kWarpLanes; flip *= 2) {
    value = combine(value, T(__shfl_xor_sync(kAllLanes, value, flip)));
  }
  return value;
}

template <class T>
struct Scanned {
  T before;  // over the lower threads only
  T total;
};

// A barrier too, and safe to call again at once.
template <u32 Threads, class T, class Combine = Sum>
__device__ inline Scanned<T> block_scan(T value, Combine combine = {}) {
  __shared__ T warp_totals[Threads / kWarpLanes];
  const T inclusive = warp_inclusive_scan(value, combine);
  const T below = __shfl_up_sync(kAllLanes, inclusive, 1);
  if (lane_index() == kWarpLanes - 1) warp_totals[warp_index()] = inclusive;
  __syncthreads();
  Scanned<T> result = {0, 0};
#pragma unroll
  for (u32 warp = 0; warp < Threads / kWarpLanes; warp++) {
    if (warp == warp_index()) result.before = result.total;
    result.total = combine(result.total, warp_totals[warp]);
  }
  __syncthreads();
  if (lane_index()) result.before = combine(result.before, below);
  return result;
}

// Gives every thread the result. A barrier too, and safe to call again at once.
template <u32 Threads, class T, class Combine = Sum>
__device__ inline T block_reduce(T value, Combine combine = {}) {
  return block_scan<Threads>(value, combine).total;
}

}  // namespace gpuarr
