// The AVX-512 table, with its filters and checksums.
#if defined(__x86_64__)

#include "avx512.h"
#include "loops.h"

namespace gpuarr {
namespace {

using namespace avx512;

// Places from 128 on are in `third`.
AVX512 inline Vector pick(Vector places, Vector first, Vector second, Vector third) {
  return _mm512_mask_permutexvar_epi8(_mm512_permutex2var_epi8(first, places, second),
                                      _mm512_movepi8_mask(places), places, third);
}

// Turns 64 RGB pixels into planes, or back.
AVX512 inline void select_pixels(const Pattern (&places)[3], Vector* v) {
  const Vector in[3] = {v[0], v[1], v[2]};
  for (u32 k = 0; k < 3; k++) v[k] = pick(load(places[k].bytes), in[0], in[1], in[2]);
}

// Each round parts the even bytes from the odd ones; log2(Size) rounds leave whole planes.
template <u32 Size>
AVX512 inline void to_planes(Vector* v) {
  static constexpr Pattern kEven = [](u32 i) { return 2 * i; };
  static constexpr Pattern kOdd = [](u32 i) { return 2 * i + 1; };
  static constexpr Pattern kColours[3] = {[](u32 i) { return 3 * i; },
                                          [](u32 i) { return 3 * i + 1; },
                                          [](u32 i) { return 3 * i + 2; }};
  if constexpr (Size == 3) return select_pixels(kColours, v);
#pragma GCC unroll 4
  for (u32 round = 1; round < Size; round *= 2) {
    Vector in[Size];
    for (u32 i = 0; i < Size; i++) in[i] = v[i];
    for (u32 i = 0; i < Size / 2; i++) {
      v[i] = pick(kEven, in[2 * i], in[2 * i + 1]);
      v[Size / 2 + i] = pick(kOdd, in[2 * i], in[2 * i + 1]);
    }
  }
}

constexpr u32 place_in_planes(u32 byte, u32 size) { return byte % size * 64 + byte / size; }

template <u32 Size>
AVX512 inline void to_elements(Vector* v) {
  static constexpr Pattern kLow = [](u32 i) { return place_in_planes(i, 2); };
  static constexpr Pattern kHigh = [](u32 i) { return place_in_planes(64 + i, 2); };
  static constexpr Pattern kPixels[3] = {[](u32 i) { return place_in_planes(i, 3); },
                                         [](u32 i) { return place_in_planes(64 + i, 3); },
                                         [](u32 i) { return place_in_planes(128 + i, 3); }};
  if constexpr (Size == 3) return select_pixels(kPixels, v);
#pragma GCC unroll 4
  for (u32 round = 1; round < Size; round *= 2) {
    Vector in[Size];
    for (u32 i = 0; i < Size; i++) in[i] = v[i];
    for (u32 i = 0; i < Size / 2; i++) {
      v[2 * i] = pick(kLow, in[i], in[Size / 2 + i]);
      v[2 * i + 1] = pick(kHigh, in[i], in[Size / 2 + i]);
    }
  }
}

// Adds to each byte those that lie a multiple of `Distance` before it.
template <u32 Distance>
AVX512 inline Vector running_sums(Vector v) {
  if constexpr (Distance < 64) {
    static constexpr Pattern kEarlier = [](u32 i) { return i - Distance; };
    const Vector earlier = _mm512_maskz_mov_epi8(~u64(0) << Distance, pick(kEarlier, v));
    return running_sums<2 * Distance>(_mm512_add_epi8(v, earlier));
  }
  return v;
}

template <u32 Size, bool Delta>
AVX512 void shuffle_fixed(const u8* elements, size_t count, u8* planes) {
  static constexpr Pattern kElementBefore = [](u32 i) { return 64 + i - Size; };
  Vector last = _mm512_setzero_si512();
  size_t i = 0;
  for (; i + 64 <= count; i += 64) {
    Vector v[Size];
    for (u32 k = 0; k < Size; k++) {
      const Vector next = load(elements + i * Size + 64 * k);
      v[k] = Delta ? _mm512_sub_epi8(next, pick(kElementBefore, last, next)) : next;
      last = next;
    }
    to_planes<Size>(v);
    for (u32 p = 0; p < Size; p++) store(planes + p * count + i, v[p]);
  }
  loops::shuffle<Size>(elements, i, count, Size, Delta, planes);
}

template <u32 Size, bool Delta>
AVX512 void unshuffle_fixed(const u8* const* __restrict planes, size_t count, u8* __restrict out) {
  static constexpr Pattern kLastElement = [](u32 i) { return 64 - Size + i % Size; };
  Vector carry = _mm512_setzero_si512();
  size_t i = 0;
  for (; i + 64 <= count; i += 64) {
    Vector v[Size];
    for (u32 p = 0; p < Size; p++) v[p] = load(planes[p] + i);
    to_elements<Size>(v);
    for (u32 k = 0; k < Size; k++) {
      if constexpr (Delta) {
        const Vector sums = running_sums<Size>(v[k]);
        v[k] = _mm512_add_epi8(sums, carry);
        // Where elements divide a vector, the carry need not wait for a permutation of itself.
        carry =
            64 % Size ? pick(kLastElement, v[k]) : _mm512_add_epi8(carry, pick(kLastElement, sums));
      }
      store(out + i * Size + 64 * k, v[k]);
    }
  }
  loops::unshuffle<Size>(planes, i, count, Size, Delta, out);
}

template <u32 Size, bool Delta>
struct Filters {
  static constexpr auto shuffle = shuffle_fixed<Size, Delta>;
  static constexpr auto unshuffle = unshuffle_fixed<Size, Delta>;
};

// What has the same CRC as `v`, from `Bytes` further on.
template <u32 Bytes>
AVX512 inline Vector move_on(Vector v) {
  // A carry-less product of reversed bits comes out one place too far, which the factors allow for.
  constexpr u32 kEarlier = crc_advance(crc_skip_factor(Bytes + 3), 7);
  constexpr u32 kLater = crc_advance(crc_skip_factor(Bytes - 5), 7);
  const Vector factors = _mm512_set4_epi64(kLater, kEarlier, kLater, kEarlier);
  return _mm512_clmulepi64_epi128(v, factors, 0x00) ^ _mm512_clmulepi64_epi128(v, factors, 0x11);
}

AVX512 inline u32 feed_crc(u64 crc, const u8* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) crc = _mm_crc32_u64(crc, load_le<8>(data));
  for (; size; data++, size--) crc = _mm_crc32_u8(u32(crc), *data);
  return u32(crc);
}

AVX512 u32 crc32c(const u8* data, size_t size) {
  if (size < 256) return ~feed_crc(0xFFFFFFFF, data, size);
  Vector sums[4];
  for (u32 k = 0; k < 4; k++) sums[k] = load(data + 64 * k);
  sums[0] ^= _mm512_maskz_set1_epi32(1, -1);
  for (data += 256, size -= 256; size >= 256; data += 256, size -= 256) {
    for (u32 k = 0; k < 4; k++) sums[k] = move_on<256>(sums[k]) ^ load(data + 64 * k);
  }
  u8 folded[64];
  store(folded, move_on<192>(sums[0]) ^ move_on<128>(sums[1]) ^ move_on<64>(sums[2]) ^ sums[3]);
  return ~feed_crc(feed_crc(0, folded, 64), data, size);
}

AVX512 u32 fletcher32(const u8* data, size_t size) {
  using Lanes = u32 __attribute__((vector_size(64)));
  return loops::fletcher32<Lanes>(data, size);
}

}  // namespace

bool add_avx512(Kernels& table) {
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vbmi") ||
      !__builtin_cpu_supports("avx512vbmi2") || !__builtin_cpu_supports("vpclmulqdq")) {
    return false;
  }
  table.name = "avx512";
  table.shuffle = loops::shuffle_with<Filters>;
  table.unshuffle = loops::unshuffle_with<Filters>;
  table.huffman_encode = huffman_encode;
  table.uses_pairs = false;
  table.huffman_decode = huffman_decode;
  table.crc32c = crc32c;
  table.fletcher32 = fletcher32;
  return true;
}

}  // namespace gpuarr

#endif
