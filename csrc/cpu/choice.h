// Picks a chunk's recipe from a small sample of it.
#pragma once

#include "../format/chunk.h"

namespace gpuarr {

struct Choice {
  Coding coding;  // the best of our own, unless blocks exceed kMaxStreamBytes, which rules out all
  bool try_general;  // the sample has repeats that a matching compressor might gain from
  u32 sample_block;  // a block that is fit for that trial
};

constexpr u32 kMostThinning = 8;

// With a `thinning` of n, it looks at about an nth as much, for an array of many small chunks.
Choice choose_coding(const ChunkLayout& layout, const u8* data, u32 filled, u32 thinning = 1);

}  // namespace gpuarr
