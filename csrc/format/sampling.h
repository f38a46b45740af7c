// Where the encoders sample a chunk to choose its recipe. A reader needs none of this.
#pragma once

#include "stream.h"

namespace gpuarr {

constexpr u32 kSampleWindows = 8;
constexpr u32 kSampleWindowBytes = 1024;
constexpr u32 kSampleBytes = kSampleWindows * kSampleWindowBytes;  // a smaller chunk is taken whole

// Flat stretches cost nothing under any recipe, so a window slides on, by its own size, until it
// finds content or would start after `last`.
struct SampleWindow {
  u32 size;
  u32 first;
  u32 last;
};

// For `filled` > kSampleBytes. Windows hold whole elements.
GPUARR_SHARED SampleWindow sample_window(u32 filled, u32 element_bytes, u32 index) {
  const u32 size = kSampleWindowBytes / element_bytes * element_bytes;
  const u32 spacing = filled / kSampleWindows / element_bytes * element_bytes;
  // The offsets are uneven so that the windows do not all meet the same columns.
  const u32 offset = (spacing - size) / 19 * (index * 7 % kSampleWindows);
  const u32 first = index * spacing + offset / element_bytes * element_bytes;
  return {size, first, smaller(first + kMaxStreamBytes / 2, (index + 1) * spacing - size)};
}

}  // namespace gpuarr
