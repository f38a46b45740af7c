#include "choice.h"

#include <algorithm>
#include <utility>

#include "../format/sampling.h"
#include "analysis.h"
#include "chunk_encoder.h"
#include "kernels.h"
#include "scratch.h"

namespace gpuarr {
namespace {

constexpr u32 kMatchWindowBytes = 4096;
constexpr u32 kMatchSlots = 4096;
constexpr u32 kMatchCost = 24 * kBit;
constexpr u32 kMinBytesForGeneral = 16 << 10;  // below this, the saving cannot repay a trial

struct ChoiceScratch {
  u8 sample[kSampleBytes], sample_planes[kSampleBytes];
  u8 literals[kSampleBytes + kLiteralSlack];
  CodedRun runs[kSampleBytes / (kMinRepeats + 1)];
  u8 block_planes[kMaxStreamBytes];
  u32 last_seen[kMatchSlots];
};

struct Sample {
  u32 size;
  u32 varied_at;  // where in the chunk a window with content lies
};

Sample take_sample(const u8* data, u32 filled, u32 element_bytes, u32 thinning, u8* sample) {
  if (filled <= kSampleBytes) {
    std::memcpy(sample, data, filled);
    return {filled, 0};
  }
  Sample taken = {0, 0};
  for (u32 i = 0; i < kSampleWindows; i++) {
    SampleWindow window = sample_window(filled, element_bytes, i);
    window.size = window.size / thinning / element_bytes * element_bytes;
    u32 at = window.first;
    while (at + window.size <= window.last && is_constant(data + at, window.size))
      at += window.size;
    std::memcpy(sample + taken.size, data + at, window.size);
    taken.size += window.size;
    if (!is_constant(data + at, window.size) && (i <= kSampleWindows / 2 || !taken.varied_at))
      taken.varied_at = at;
  }
  return taken;
}

u64 literals_cost(const Histogram& counts, u32 total) {
  const u64 distinct = u64(256 - std::count(counts.begin(), counts.end(), 0u));
  return std::min(huffman_cost(counts) + distinct * kSampleBiasCost, u64(total) * 8 * kBit);
}

struct StreamCosts {
  u64 with_runs, best;
};

StreamCosts stream_costs(const u8* data, u32 size, ChoiceScratch& scratch) {
  if (is_constant(data, size)) return {0, 0};
  Histogram all = {};
  const RunScan scan = scan_runs(data, size, scratch.literals, scratch.runs, &all);
  const Histogram literals = count_bytes(scratch.literals, scan.literal_count);
  const u64 with_runs =
      literals_cost(literals, scan.literal_count) + u64(scan.run_count) * kRunCost;
  if (!scan.run_count) return {with_runs, with_runs};
  for (u32 symbol = 0; symbol < 256; symbol++) all[symbol] += literals[symbol];
  return {with_runs, std::min(with_runs, literals_cost(all, size))};
}

using PlaneCosts = std::array<u64, kMaxPlanes>;

u64 planes_cost(const Coding& coding, u32 sample_bytes, ChoiceScratch& scratch, PlaneCosts& each) {
  const u32 count = sample_bytes / coding.element_bytes;
  kernels().shuffle(scratch.sample, count, coding.element_bytes, coding.delta,
                    scratch.sample_planes);
  u64 total = 0;
  for (u32 plane = 0; plane < coding.element_bytes; plane++) {
    total += each[plane] = stream_costs(scratch.sample_planes + plane * count, count, scratch).best;
  }
  return total;
}

// What is left of `cost` after a greedy match search over the last `window` bytes of a stream.
// Bytes that repeat their neighbour earn nothing, since runs already cover them.
u64 cost_with_matches(const u8* data, u32 size, u32 window, u64 cost, ChoiceScratch& scratch) {
  if (!cost || size < 64) return cost;
  const u32 end = size - 8, start = end - std::min(window, end - 1);
  const auto changes = [&](u32 from, u32 to) {
    u32 count = 0;
    for (u32 i = from; i < to; i++) count += data[i] != data[i - 1];
    return count;
  };
  const u32 varied = changes(start, end);
  if (!varied) return cost;
  const u64 window_cost = stream_costs(data + start, end - start, scratch).best;
  if (!window_cost) return cost;  // the only change leads into the window

  const auto prefix = [&](u32 at) { return load_le<8>(data + at) << 16; };
  const auto slot = [&](u32 at) -> u32& {
    return scratch.last_seen[(prefix(at) * 0x9E3779B97F4A7C15 >> 32) % kMatchSlots];
  };
  std::fill_n(scratch.last_seen, kMatchSlots, 0);
  for (u32 at = 0; at < start; at += 61) slot(at) = at;
  u64 saved = 0;
  for (u32 at = start, matched_to = start; at < end; at++) {
    const u32 distance = at - std::exchange(slot(at), at);
    if (prefix(at - distance) != prefix(at)) continue;
    u32 from = at;
    while (from > matched_to && from > distance && data[from - 1] == data[from - 1 - distance])
      from--;
    while (at < end && data[at] == data[at - distance]) at++;
    saved += std::max<u64>(window_cost * changes(from, at) / varied, kMatchCost) - kMatchCost;
    matched_to = at;
  }
  return cost - cost * saved / window_cost;
}

// The better of matching on a block as it is and on its planes.
u64 general_cost(const u8* block, u32 size, u32 item_bytes, u32 window, u64 whole_cost,
                 const PlaneCosts& plane_costs, ChoiceScratch& scratch) {
  const u64 unshuffled = cost_with_matches(block, size, window, whole_cost, scratch);
  if (item_bytes == 1) return unshuffled;
  const u32 count = size / item_bytes;
  kernels().shuffle(block, count, item_bytes, false, scratch.block_planes);
  u64 shuffled = 0;
  for (u32 plane = 0; plane < item_bytes; plane++) {
    shuffled += cost_with_matches(scratch.block_planes + plane * count, count, window / item_bytes,
                                  plane_costs[plane], scratch);
  }
  return std::min(unshuffled, shuffled);
}

}  // namespace

Choice choose_coding(const ChunkLayout& layout, const u8* data, u32 filled, u32 thinning) {
  if (layout.block_bytes > kMaxStreamBytes)
    return {{Recipe::general, layout.type_bytes(), false}, true, 0};
  Coding best = {Recipe::runs, layout.type_bytes(), false};
  if (layout.item_bytes > kMaxPlanes) return {best, filled >= kMinBytesForGeneral, 0};

  auto& scratch = thread_scratch<ChoiceScratch>();
  const Sample sample =
      take_sample(data, filled, layout.pixel_bytes, std::min(thinning, 4u), scratch.sample);
  const StreamCosts whole = stream_costs(scratch.sample, sample.size, scratch);
  u64 best_cost = whole.with_runs;
  if (!best_cost) return {best, false, 0};

  PlaneCosts item_costs = {}, other_costs;
  u64 lowest_cost = whole.best;
  const auto consider = [&](Coding coding, PlaneCosts& each) {
    const u64 cost = planes_cost(coding, sample.size, scratch, each);
    lowest_cost = std::min(lowest_cost, cost);
    if (planes_win(cost, best_cost, best.recipe == Recipe::runs, sample.size)) {
      best = coding;
      best_cost = cost;
    }
  };
  consider({Recipe::planes, layout.item_bytes, false}, item_costs);
  if (layout.pixel_bytes != layout.item_bytes)
    consider({Recipe::planes, layout.pixel_bytes, false}, other_costs);
  consider({Recipe::planes, layout.pixel_bytes, true}, other_costs);

  if (filled < kMinBytesForGeneral) return {best, false, 0};
  const u32 block = layout.block_of(sample.varied_at);
  const u32 whole_block = layout.block_filled(block, filled), pixel = layout.pixel_bytes;
  const u32 size = std::min(whole_block, kMaxStreamBytes / thinning / pixel * pixel);
  const u32 skipped = std::min(sample.varied_at - layout.block_start(block), whole_block - size);
  const u8* const start = data + layout.block_start(block) + skipped / pixel * pixel;
  const u64 matched =
      general_cost(start, size, layout.item_bytes, kMatchWindowBytes / std::min(thinning, 4u),
                   whole.best, item_costs, scratch);
  if (best.recipe == Recipe::planes && copies_pay(best, start, size)) best.recipe = Recipe::general;
  // Copies do not raise this bar: the estimate is too rough to say that stock zstd would lose.
  return {best, matched < lowest_cost - lowest_cost / 12, block};
}

}  // namespace gpuarr
