// Kernels for any little-endian CPU.
#include "huffman_loops.h"
#include "kernels.h"

namespace gpuarr {
namespace {

void shuffle(const u8* elements, u32 count, u32 size, bool delta, u8* planes) {
  loops::with_element_size(
      size, [&](auto fixed) { loops::shuffle<fixed()>(elements, 0, count, size, delta, planes); });
}

void unshuffle(const u8* const* planes, u32 count, u32 size, bool delta, u8* out) {
  loops::with_element_size(
      size, [&](auto fixed) { loops::unshuffle<fixed()>(planes, 0, count, size, delta, out); });
}

// One bit for each zero byte.
u64 zero_bytes(u64 word) {
  constexpr u64 kLow = 0x7F7F7F7F7F7F7F7F;
  return (~(((word & kLow) + kLow) | word | kLow) >> 7) * 0x0102040810204080 >> 56;
}

void mark_repeats(const u8* data, u32 size, u64* marks) {
  for (u32 first = 0; first < size; first += 64) {
    if (!first || first + 64 > size) {
      *marks++ = loops::edge_marks(data, first, size);
      continue;
    }
    u64 changes[8], any = 0, word = 0;
    for (u32 i = 0; i < 8; i++) {
      any |= changes[i] = load_le<8>(data + first + 8 * i) ^ load_le<8>(data + first + 8 * i - 1);
    }
    for (u32 i = 0; any && i < 8; i++) word |= zero_bytes(changes[i]) << 8 * i;
    *marks++ = any ? word : ~u64(0);
  }
}

struct CrcSlices {
  u32 by_byte[8][256] = {};
  constexpr CrcSlices() {
    for (u32 value = 0; value < 256; value++) {
      for (u32 slice = 8, crc = value; slice--;) by_byte[slice][value] = crc = crc_advance(crc, 8);
    }
  }
};
constexpr CrcSlices kCrcSlices;

inline u64 feed_crc(u64 crc, u64 word) {
  word ^= crc;
  u32 next = 0;
  for (u32 i = 0; i < 8; i++) next ^= kCrcSlices.by_byte[i][word >> 8 * i & 255];
  return next;
}

}  // namespace

Kernels portable_kernels() {
  return {"portable",
          shuffle,
          unshuffle,
          mark_repeats,
          loops::huffman_encode,
          true,
          loops::huffman_decode,
          loops::huffman_prepare,
          loops::crc32c<feed_crc>,
          loops::fletcher32,
          loops::round_floats};
}

}  // namespace gpuarr
