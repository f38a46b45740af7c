// x86-64 with AVX2 and BMI2. Only functions marked AVX2 may use them: a compiler flag would leak
// the instructions into inline functions that the portable kernels share.
#if defined(__x86_64__)

#include <immintrin.h>

#include "huffman_loops.h"
#include "kernels.h"

#define AVX2 __attribute__((target("avx2,bmi,bmi2,sse4.2")))

namespace gpuarr {
namespace {

using Vector = __m256i;

AVX2 inline Vector load(const u8* at) {
  return _mm256_loadu_si256(reinterpret_cast<const Vector*>(at));
}
AVX2 inline void store(u8* at, Vector v) { _mm256_storeu_si256(reinterpret_cast<Vector*>(at), v); }

// The low halves of a group of vectors hold 16 elements and the high halves the next 16, so that
// the transposes below never cross the middle of a vector.
template <u32 Size>
AVX2 inline Vector load_halves(const u8* at) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(at + 16 * Size),
                             reinterpret_cast<const __m128i*>(at));
}

// Byte selections that turn 16 RGB pixels into planes, and back.
struct PixelMasks {
  alignas(16) u8 split[3][3][16] = {}, join[3][3][16] = {};
  constexpr PixelMasks() {
    for (u32 to = 0; to < 48; to++) {
      const u32 in_pixels = to % 16 * 3 + to / 16, in_planes = to % 3 * 16 + to / 3;
      for (u32 from = 0; from < 3; from++) {
        split[to / 16][from][to % 16] = u8(in_pixels / 16 == from ? in_pixels % 16 : 0x80);
        join[to / 16][from][to % 16] = u8(in_planes / 16 == from ? in_planes % 16 : 0x80);
      }
    }
  }
};
constexpr PixelMasks kPixelMasks;

AVX2 inline void select_pixels(const u8 (&masks)[3][3][16], Vector* v) {
  const Vector in[3] = {v[0], v[1], v[2]};
  for (u32 to = 0; to < 3; to++) {
    v[to] = _mm256_setzero_si256();
    for (u32 from = 0; from < 3; from++) {
      const __m128i mask = _mm_load_si128(reinterpret_cast<const __m128i*>(masks[to][from]));
      v[to] |= _mm256_shuffle_epi8(in[from], _mm256_broadcastsi128_si256(mask));
    }
  }
}

// Each round parts the even bytes from the odd ones; log2(Size) rounds leave whole planes.
template <u32 Size>
AVX2 inline void to_planes(Vector* v) {
  if constexpr (Size == 3) return select_pixels(kPixelMasks.split, v);
  const Vector parity = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
#pragma GCC unroll 4
  for (u32 round = 1; round < Size; round *= 2) {
    Vector parted[Size];
    for (u32 i = 0; i < Size; i++) parted[i] = _mm256_shuffle_epi8(v[i], parity);
    for (u32 i = 0; i < Size / 2; i++) {
      v[i] = _mm256_unpacklo_epi64(parted[2 * i], parted[2 * i + 1]);
      v[Size / 2 + i] = _mm256_unpackhi_epi64(parted[2 * i], parted[2 * i + 1]);
    }
  }
}

template <u32 Size>
AVX2 inline void to_elements(Vector* v) {
  if constexpr (Size == 3) return select_pixels(kPixelMasks.join, v);
#pragma GCC unroll 4
  for (u32 round = 1; round < Size; round *= 2) {
    Vector parted[Size];
    for (u32 i = 0; i < Size; i++) parted[i] = v[i];
    for (u32 i = 0; i < Size / 2; i++) {
      v[2 * i] = _mm256_unpacklo_epi8(parted[i], parted[Size / 2 + i]);
      v[2 * i + 1] = _mm256_unpackhi_epi8(parted[i], parted[Size / 2 + i]);
    }
  }
}

// The last element of each half, in every place of that half.
template <u32 Size>
AVX2 inline Vector last_elements(Vector v) {
  constexpr u64 kPlaces = 0x0706050403020100 & (Size - 1) * 0x0101010101010101;
  if constexpr (Size == 16) return v;
  return _mm256_shuffle_epi8(v, _mm256_set1_epi64x(kPlaces + (16 - Size) * 0x0101010101010101));
}

// Bytewise running sums over 32 elements. `carry` holds the sum so far in every element.
template <u32 Size>
AVX2 inline void running_sums(Vector* v, Vector& carry) {
  Vector sums = _mm256_setzero_si256();
  for (u32 k = 0; k < Size; k++) {
    if (Size <= 1) v[k] = _mm256_add_epi8(v[k], _mm256_slli_si256(v[k], 1));
    if (Size <= 2) v[k] = _mm256_add_epi8(v[k], _mm256_slli_si256(v[k], 2));
    if (Size <= 4) v[k] = _mm256_add_epi8(v[k], _mm256_slli_si256(v[k], 4));
    if (Size <= 8) v[k] = _mm256_add_epi8(v[k], _mm256_slli_si256(v[k], 8));
    v[k] = _mm256_add_epi8(v[k], sums);
    sums = last_elements<Size>(v[k]);
  }
  // The high halves also follow all of the low ones.
  const Vector before = _mm256_add_epi8(carry, _mm256_permute2x128_si256(sums, sums, 0x08));
  for (u32 k = 0; k < Size; k++) v[k] = _mm256_add_epi8(v[k], before);
  carry = _mm256_add_epi8(carry, _mm256_add_epi8(sums, _mm256_permute4x64_epi64(sums, 0x4E)));
}

template <u32 Size, bool Delta>
AVX2 void shuffle_fixed(const u8* elements, size_t count, u8* planes) {
  size_t i = 0;
  if (Delta && count) {
    for (u32 p = 0; p < Size; p++) planes[p * count] = elements[p];
    i = 1;
  }
  for (; i + 32 <= count; i += 32) {
    Vector v[Size];
    for (u32 k = 0; k < Size; k++) {
      const u8* at = elements + i * Size + 16 * k;
      v[k] = load_halves<Size>(at);
      if (Delta) v[k] = _mm256_sub_epi8(v[k], load_halves<Size>(at - Size));
    }
    to_planes<Size>(v);
    for (u32 p = 0; p < Size; p++) store(planes + p * count + i, v[p]);
  }
  loops::shuffle<Size>(elements, i, count, Size, Delta, planes);
}

template <u32 Size, bool Delta>
AVX2 void unshuffle_fixed(const u8* const* __restrict planes, size_t count, u8* __restrict out) {
  Vector carries[Size] = {};
  size_t i = 0;
  for (; i + 32 <= count; i += 32) {
    Vector v[Size];
    for (u32 p = 0; p < Size; p++) {
      v[p] = load(planes[p] + i);
      if constexpr (Delta && Size == 3) running_sums<1>(v + p, carries[p]);
    }
    to_elements<Size>(v);
    if constexpr (Delta && Size != 3) running_sums<Size>(v, carries[0]);
    for (u32 k = 0; k < Size; k++) {
      u8* at = out + i * Size + 16 * k;
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(at + 16 * Size),
                           reinterpret_cast<__m128i*>(at), v[k]);
    }
  }
  loops::unshuffle<Size>(planes, i, count, Size, Delta, out);
}

template <u32 Size, bool Delta>
struct Filters {
  static constexpr auto shuffle = shuffle_fixed<Size, Delta>;
  static constexpr auto unshuffle = unshuffle_fixed<Size, Delta>;
};

AVX2 inline u64 repeat_bits(const u8* at) {
  return u32(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load(at), load(at - 1))));
}

AVX2 void mark_repeats(const u8* data, u32 size, u64* marks) {
  *marks++ = loops::edge_marks(data, 0, size);
  size_t first = 64;
  for (; first + 64 <= size; first += 64) {
    *marks++ = repeat_bits(data + first) | repeat_bits(data + first + 32) << 32;
  }
  if (first < size) *marks = loops::edge_marks(data, u32(first), size);
}

AVX2 u8* huffman_encode(const u8* symbols, u32 count, const HuffmanCodes& code, const u64* pairs,
                        Lookahead& ahead, u8* out) {
  return loops::huffman_encode(symbols, count, code, pairs, ahead, out);
}

AVX2 bool huffman_decode(const HuffmanLookup& lookup, const u8* const* quarters, u32 count,
                         Upcoming& upcoming, u8* out) {
  return loops::huffman_decode(lookup, quarters, count, upcoming, out);
}

AVX2 void huffman_prepare(const u8* lengths, HuffmanLookup& lookup) {
  loops::huffman_prepare(lengths, lookup);
}

AVX2 inline u64 feed_crc(u64 crc, u64 word) { return _mm_crc32_u64(crc, word); }
AVX2 u32 crc32c(const u8* data, size_t size) { return loops::crc32c<feed_crc>(data, size); }
AVX2 u32 fletcher32(const u8* data, size_t size) { return loops::fletcher32(data, size); }

AVX2 void round_floats(const u8* in, size_t size, Rounding how, u8* out) {
  loops::round_floats(in, size, how, out);
}

}  // namespace

bool add_avx2(Kernels& table) {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return false;
  table = {"avx2",
           loops::shuffle_with<Filters>,
           loops::unshuffle_with<Filters>,
           mark_repeats,
           huffman_encode,
           true,
           huffman_decode,
           huffman_prepare,
           crc32c,
           fletcher32,
           round_floats};
  return true;
}

}  // namespace gpuarr

#endif
