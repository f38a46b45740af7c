// Looking at a stream's bytes: counts, runs, and what coding them would cost.
#pragma once

#include <array>
#include <cstring>

#include "../format/costs.h"
#include "../format/runs.h"
#include "../format/stream.h"

namespace gpuarr {

using Histogram = std::array<u32, 256>;

inline bool is_constant(const u8* data, size_t size) {
  return !std::memcmp(data, data + 1, size - 1);
}

Histogram count_bytes(const u8* data, u32 size);
// Counts about kHistogramSampleBytes, from pieces spread over a stream at least that long.
constexpr u32 kHistogramSampleBytes = 4096;
Histogram sample_bytes(const u8* data, u32 size);
// Gives a count to the symbols that a sample is most likely to have missed.
void add_likely_symbols(Histogram& sample);
u64 huffman_cost(const Histogram& counts);

struct Probe {
  bool noise;  // no coding will shrink it
  bool runs;   // worth scanning for runs
};
Probe probe_stream(const u8* data, u32 size);

// A stream with its runs taken out.
struct RunScan {
  u32 literal_count;
  u32 run_count;
};

constexpr u32 kLiteralSlack = 32;

// `literals` needs room for size + kLiteralSlack bytes, and `runs` for kMaxRuns. If `removed` is
// given, it gains the bytes that the runs stand for.
RunScan scan_runs(const u8* data, u32 size, u8* literals, CodedRun* runs, Histogram* removed);

}  // namespace gpuarr
