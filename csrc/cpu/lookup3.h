// Bob Jenkins's hash, with which HDF5 checks its structures and orders a group's names.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "../format/base.h"

namespace gpuarr {

inline u32 lookup3(const u8* data, size_t size) {
  constexpr u32 kMixing[] = {4, 6, 8, 16, 19, 4}, kFinishing[] = {14, 11, 25, 16, 4, 14, 24};
  const auto rotated = [](u32 word, u32 bits) { return word << bits | word >> (32 - bits); };
  u32 state[3];
  std::fill_n(state, 3, 0xDEADBEEF + u32(size));
  if (!size) return state[2];
  for (; size > sizeof state; size -= sizeof state, data += sizeof state) {
    for (size_t i = 0; i < 3; i++) state[i] += load32(data + 4 * i);
    for (size_t step = 0; step < 6; step++) {
      u32 &a = state[step % 3], &b = state[(step + 1) % 3], &c = state[(step + 2) % 3];
      a = (a - c) ^ rotated(c, kMixing[step]);
      c += b;
    }
  }
  u8 last[sizeof state] = {};
  std::memcpy(last, data, size);
  for (size_t i = 0; i < 3; i++) state[i] += load32(last + 4 * i);
  for (size_t step = 0; step < 7; step++) {
    u32 &a = state[(step + 2) % 3], &b = state[(step + 1) % 3];
    a = (a ^ b) - rotated(b, kFinishing[step]);
  }
  return state[2];
}

}  // namespace gpuarr
