// What a kernel built for the host shares with the scheduler in library/simt.cpp.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

namespace simt {

constexpr int kWarpSize = 32;

enum WarpOperation { kSync, kVote, kShuffle, kMatch };

struct Kernel {
  const char* name;
  void (*call)(void* const* arguments);
  const unsigned* parameter_sizes;  // ends with a zero
};

}  // namespace simt

#pragma GCC visibility push(default)
extern "C" {

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char simt_dynamic_shared[];

// Waits for the block's unfinished threads and returns how many voted true.
int simt_barrier(int vote);

// Waits for the lanes of `mask`. Returns their ballot, the value of `source_lane`, or the lanes
// with an equal value.
unsigned long long simt_warp(simt::WarpOperation operation, unsigned mask,
                             unsigned long long value, int source_lane);

// Ends the launch, which then reports cudaErrorLaunchFailure.
[[noreturn]] void simt_fail(const char* reason);
}
#pragma GCC visibility pop
