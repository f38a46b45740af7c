// Picks a chunk's recipe from a small sample of it, as the CPU encoder does.
#pragma once

#include "../format/sampling.h"
#include "encode_analysis.cuh"

namespace gpuarr {

constexpr u32 kChoiceThreads = kSampleWindows * kWarpLanes;  // a warp for each window
constexpr u32 kPlaneCandidates = 3;

struct ChoiceMemory {
  alignas(kVectorBytes) u8 sample[kSampleBytes];
  u32 counts[kSampleWindows][256];  // per warp: all bytes in the low half, literals in the high
  u32 plane_costs[kPlaneCandidates];
  u32 runs_cost;
};

// By one warp. Returns where the window comes to rest.
__device__ inline u32 slide_to_content(const PaddedBytes& chunk, u32 at, u32 last, u32 window) {
  constexpr u32 kAtOnce = 4;  // windows whose loads are in flight together
  const u32 final_window = at + (last - at) / window * window;
  for (; at < final_window; at += kAtOnce * window) {
    u32 varied = 0;
#pragma unroll
    for (u32 i = 0; i < kAtOnce; i++) {
      const u32 start = at + i * window, first = chunk.byte(start) * 0x01010101;
      for (u32 offset = lane_index() * kVectorBytes; offset < window; offset += kWarpBytes) {
        const uint4 vector = chunk.vector(start + offset);
        const u32 same = equal_mask(vector, make_uint4(first, first, first, first));
        if (~same & mask_before(offset, window)) varied = larger(varied, kAtOnce - i);
      }
    }
    varied = warp_reduce(varied, Maximum{});
    if (varied) return smaller(at + (kAtOnce - varied) * window, final_window);
  }
  return final_window;
}

// Returns the sample's size.
__device__ inline u32 take_sample(const PaddedBytes& chunk, u32 element_bytes, u8* sample) {
  if (chunk.filled <= kSampleBytes) {
    block_copy(sample, chunk.data, chunk.filled);
    return chunk.filled;
  }
  const SampleWindow window = sample_window(chunk.filled, element_bytes, warp_index());
  const u32 at = slide_to_content(chunk, window.first, window.last, window.size);
  u8* const place = sample + warp_index() * window.size;
  copy_bytes(place, chunk.data + at, window.size, lane_index(), kWarpLanes);
  return kSampleWindows * window.size;
}

struct SamplePlane {
  const u8* first;
  u32 step;
  u32 size;
  bool delta;

  __device__ u32 byte(u32 at) const {
    return u8(first[at * step] - (delta && at ? first[(at - 1) * step] : 0));
  }
  // The marks of the 32 bytes from `start`.
  __device__ u32 marks(u32 start) const {
    const u32 at = start + lane_index();
    return __ballot_sync(kAllLanes, at && at < size && byte(at) == byte(at - 1));
  }
};

struct StreamCosts {
  u32 with_runs, best;
};

// By one warp, which owns counts[256].
__device__ inline StreamCosts stream_costs(const SamplePlane& plane, u32* counts) {
  clear_counts(counts);
  u32 before = 0, marks = plane.marks(0), repeats = 0, removed = 0, runs = 0;
  for (u32 start = 0; start < plane.size; start += kWarpLanes) {
    const u32 after = plane.marks(start + kWarpLanes);
    const u64 wide = covered_by_runs(before >> 16 | u64(marks) << 16 | u64(after) << 48);
    const u32 covered = u32(wide >> 16), at = start + lane_index();
    if (at < plane.size) {
      atomicAdd(&counts[plane.byte(at)], covered >> lane_index() & 1 ? 1u : 0x10001u);
    }
    repeats += __popc(marks);
    removed += __popc(covered);
    runs += __popc(covered & ~u32(wide >> 15));
    before = marks;
    marks = after;
  }
  __syncwarp();
  if (repeats + 1 == plane.size) return {0, 0};
  const auto cost = [&](u32 shift, u32 total) {
    const auto count_of = [&](u32 symbol) { return counts[symbol] >> shift & 0xFFFF; };
    return smaller(huffman_cost(count_of, total, kSampleBiasCost), total * 8 * kBit);
  };
  const u32 with_runs = cost(16, plane.size - removed) + runs * kRunCost;
  return {with_runs, smaller(with_runs, cost(0, plane.size))};
}

// Fastest first. An element size of 0 stands for a candidate that the layout does not have.
__device__ inline Coding plane_candidate(const ChunkLayout& layout, u32 index) {
  if (index == 0) return {Recipe::planes, layout.item_bytes, false};
  if (index == 2) return {Recipe::planes, layout.pixel_bytes, true};
  return {Recipe::planes, layout.pixel_bytes == layout.item_bytes ? 0 : layout.pixel_bytes, false};
}

// The sample as it is, and every plane of every candidate, are dealt out to the warps.
__device__ inline void cost_candidates(const ChunkLayout& layout, u32 size, ChoiceMemory& memory) {
  u32* const counts = memory.counts[warp_index()];
  if (!warp_index()) {
    const StreamCosts whole = stream_costs({memory.sample, 1, size, false}, counts);
    if (!lane_index()) memory.runs_cost = whole.with_runs;
    return;
  }
  for (u32 index = 0, turn = 0; index < kPlaneCandidates; index++) {
    const Coding coding = plane_candidate(layout, index);
    const u32 planes = coding.element_bytes;
    for (u32 plane = 0; plane < planes; plane++) {
      if (1 + turn++ % (kSampleWindows - 1) != warp_index()) continue;
      const SamplePlane bytes = {memory.sample + plane, planes, size / planes, coding.delta};
      const u32 cost = stream_costs(bytes, counts).best;
      if (!lane_index()) atomicAdd(&memory.plane_costs[index], cost);
    }
  }
}

// By a block of kChoiceThreads threads.
__device__ inline Coding choose_coding(const ChunkLayout& layout, const PaddedBytes& chunk) {
  __shared__ ChoiceMemory memory;
  Coding best = {Recipe::runs, layout.type_bytes(), false};
  if (layout.item_bytes > kMaxPlanes) return best;

  if (threadIdx.x < kPlaneCandidates) memory.plane_costs[threadIdx.x] = 0;
  const u32 size = take_sample(chunk, layout.pixel_bytes, memory.sample);
  __syncthreads();
  cost_candidates(layout, size, memory);
  __syncthreads();

  u32 best_cost = memory.runs_cost;
  if (!best_cost) return best;
  for (u32 index = 0; index < kPlaneCandidates; index++) {
    const Coding coding = plane_candidate(layout, index);
    const u32 cost = memory.plane_costs[index];
    if (coding.element_bytes && planes_win(cost, best_cost, best.recipe == Recipe::runs, size)) {
      best = coding;
      best_cost = cost;
    }
  }
  return best;
}

}  // namespace gpuarr
