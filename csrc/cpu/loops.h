// Plain C++ loops. Each kernel table inlines them, so each compiles them for its own CPU.
#pragma once

#include <cstddef>
#include <cstring>
#include <type_traits>

#include "../format/crc32c.h"
#include "../format/rounding.h"

#define GPUARR_LOOP inline __attribute__((always_inline))

namespace gpuarr::loops {

// Passes `size` as a constant if the filters have code of their own for it, and else 0.
template <class Call>
void with_element_size(u32 size, Call call) {
  switch (size) {
    case 1: return call(std::integral_constant<u32, 1>());
    case 2: return call(std::integral_constant<u32, 2>());
    case 3: return call(std::integral_constant<u32, 3>());
    case 4: return call(std::integral_constant<u32, 4>());
    case 8: return call(std::integral_constant<u32, 8>());
    case 16: return call(std::integral_constant<u32, 16>());
    default: return call(std::integral_constant<u32, 0>());
  }
}

// Elements [first, count). A fixed `Size` lets the compiler vectorise; 0 takes `size` instead.
template <u32 Size>
GPUARR_LOOP void shuffle(const u8* __restrict elements, size_t first, size_t count, size_t size,
                         bool delta, u8* __restrict planes) {
  if (Size) size = Size;
  for (size_t i = first; i < (delta ? smaller<size_t>(count, 1) : count); i++) {
    for (size_t p = 0; p < size; p++) planes[p * count + i] = elements[i * size + p];
  }
  if (!delta) return;
  for (size_t i = larger<size_t>(first, 1); i < count; i++) {
    for (size_t p = 0; p < size; p++) {
      planes[p * count + i] = u8(elements[i * size + p] - elements[(i - 1) * size + p]);
    }
  }
}

template <u32 Size>
GPUARR_LOOP void unshuffle(const u8* const* __restrict planes, size_t first, size_t count,
                           size_t size, bool delta, u8* __restrict out) {
  if (Size) size = Size;
  if (!delta) {
    for (size_t i = first; i < count; i++) {
      for (size_t p = 0; p < size; p++) out[i * size + p] = planes[p][i];
    }
    return;
  }
  for (size_t p = 0; p < size; p++) {
    u8 sum = first ? out[(first - 1) * size + p] : 0;
    for (size_t i = first; i < count; i++) out[i * size + p] = sum = u8(sum + planes[p][i]);
  }
}

// For a table whose `Filters<Size, Delta>` has vector code for each fixed size.
template <template <u32, bool> class Filters>
void shuffle_with(const u8* elements, u32 count, u32 size, bool delta, u8* planes) {
  with_element_size(size, [&](auto fixed) {
    if constexpr (fixed() == 0) {
      shuffle<0>(elements, 0, count, size, delta, planes);
    } else {
      (delta ? Filters<fixed(), true>::shuffle : Filters<fixed(), false>::shuffle)(elements, count,
                                                                                   planes);
    }
  });
}

template <template <u32, bool> class Filters>
void unshuffle_with(const u8* const* planes, u32 count, u32 size, bool delta, u8* out) {
  with_element_size(size, [&](auto fixed) {
    if constexpr (fixed() == 0) {
      unshuffle<0>(planes, 0, count, size, delta, out);
    } else {
      (delta ? Filters<fixed(), true>::unshuffle : Filters<fixed(), false>::unshuffle)(planes,
                                                                                       count, out);
    }
  });
}

// The marks of bytes [first, first + 64), where the vector forms would read out of bounds.
GPUARR_LOOP u64 edge_marks(const u8* data, u32 first, u32 size) {
  u64 marks = 0;
  for (u32 i = larger(first, 1u); i < smaller(first + 64, size); i++) {
    marks |= u64(data[i] == data[i - 1]) << (i - first);
  }
  return marks;
}

using EightLanes = u32 __attribute__((vector_size(32)));

// HDF5's variant: big-endian 16-bit words, and 0xFFFF rather than 0 for a multiple of 0xFFFF.
template <class Lanes = EightLanes>
GPUARR_LOOP u32 fletcher32(const u8* data, size_t size) {
  constexpr u64 kModulus = 0xFFFF, kWords = sizeof(Lanes) / 2;
  constexpr size_t kStepsBeforeOverflow = 256;
  // Sums run over little-endian words: swapping bytes multiplies by 256 under this modulus.
  u64 sum = 0, weighted = 0;
  while (size >= sizeof(Lanes)) {
    const size_t steps = smaller(size / sizeof(Lanes), kStepsBeforeOverflow);
    Lanes even = {}, odd = {}, even_weighted = {}, odd_weighted = {};
    for (size_t i = 0; i < steps; i++, data += sizeof(Lanes), size -= sizeof(Lanes)) {
      Lanes pairs;
      std::memcpy(&pairs, data, sizeof pairs);
      even_weighted += even += pairs & 0xFFFF;
      odd_weighted += odd += pairs >> 16;
    }
    weighted += sum % kModulus * steps * kWords;
    for (u64 lane = 0; lane < kWords / 2; lane++) {
      weighted += kWords * even_weighted[lane] - 2 * lane * even[lane];
      weighted += kWords * odd_weighted[lane] - (2 * lane + 1) * odd[lane];
      sum += u64(even[lane]) + odd[lane];
    }
    weighted %= kModulus;
  }
  for (size_t i = 0; i < size; i += 2)
    weighted += sum += i + 1 < size ? load_le<2>(data + i) : data[i];
  if (!sum) return 0;
  const auto finish = [](u64 total) {
    return u32((total % kModulus * 256 + kModulus - 1) % kModulus + 1);
  };
  return finish(weighted) << 16 | finish(sum);
}

// A CRC instruction has a latency of about three, so three stripes run at once and are joined.
struct CrcStripes {
  static constexpr size_t kBytes = 1024;
  u32 skip[4][256] = {};

  constexpr CrcStripes() {
    const u32 factor = crc_skip_factor(kBytes);
    for (u32 i = 0; i < 1024; i++)
      skip[i / 256][i % 256] = crc_multiply(i % 256 << i / 256 * 8, factor);
  }
  u32 join(u64 left, u64 right) const {
    return skip[0][left & 255] ^ skip[1][left >> 8 & 255] ^ skip[2][left >> 16 & 255] ^
           skip[3][left >> 24 & 255] ^ u32(right);
  }
};
inline constexpr CrcStripes kCrcStripes;

template <u64 (*FeedWord)(u64, u64)>
GPUARR_LOOP u32 crc32c(const u8* data, size_t size) {
  constexpr size_t kStripe = CrcStripes::kBytes;
  u64 crc = 0xFFFFFFFF;
  for (; size >= 3 * kStripe; data += 3 * kStripe, size -= 3 * kStripe) {
    u64 second = 0, third = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < kStripe; i += 8) {
      crc = FeedWord(crc, load_le<8>(data + i));
      second = FeedWord(second, load_le<8>(data + kStripe + i));
      third = FeedWord(third, load_le<8>(data + 2 * kStripe + i));
    }
    crc = kCrcStripes.join(kCrcStripes.join(crc, second), third);
  }
  for (; size >= 8; data += 8, size -= 8) crc = FeedWord(crc, load_le<8>(data));
  for (; size; data++, size--) crc = crc_advance(u32(crc) ^ *data, 8);
  return ~u32(crc);
}

template <class Bits>
GPUARR_LOOP void round_each(const u8* in, size_t size, Rounding how, u8* out) {
  for (size_t at = 0; at + sizeof(Bits) <= size; at += sizeof(Bits)) {
    Bits value;
    std::memcpy(&value, in + at, sizeof value);
    value = round_float(value, how);
    std::memcpy(out + at, &value, sizeof value);
  }
}

// Each branch gets a loop of its own, which does not compute the other cases' results too.
template <class Bits>
GPUARR_LOOP void round_items(const u8* in, size_t size, Rounding how, u8* out) {
  if (how.is_swapped) return round_each<Bits>(in, size, how, out);
  if (how.step) return round_each<Bits>(in, size, how, out);
  round_each<Bits>(in, size, how, out);
}

GPUARR_LOOP void round_floats(const u8* in, size_t size, Rounding how, u8* out) {
  if (how.item_bytes == 2) round_items<u16>(in, size, how, out);
  if (how.item_bytes == 4) round_items<u32>(in, size, how, out);
  if (how.item_bytes == 8) round_items<u64>(in, size, how, out);
}

}  // namespace gpuarr::loops
