// Everything in csrc/format compiles for the CPU and, under NVRTC, for the GPU: no standard
// headers, no allocation, no floating point. Callers own all working memory.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define GPUARR_SHARED __device__ inline
#define GPUARR_ON_DEVICE 1
#else
#define GPUARR_SHARED inline
#define GPUARR_ON_DEVICE 0
#endif

namespace gpuarr {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
GPUARR_SHARED constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GPUARR_SHARED constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
GPUARR_SHARED constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

// floor(log2(value)), for value > 0.
GPUARR_SHARED u32 top_bit(u32 value) {
#if GPUARR_ON_DEVICE
  return 31 - __clz(value);
#else
  return 31 - __builtin_clz(value);
#endif
}

// Little-endian, at any alignment.
template <int Bytes>
GPUARR_SHARED u64 load_le(const u8* at) {
  u64 value = 0;
#if GPUARR_ON_DEVICE
  for (int i = 0; i < Bytes; i++) value |= u64(at[i]) << (8 * i);
#else
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "gpuarr needs a little-endian CPU");
  __builtin_memcpy(&value, at, Bytes);
#endif
  return value;
}

template <int Bytes>
GPUARR_SHARED void store_le(u8* at, u64 value) {
#if GPUARR_ON_DEVICE
  for (int i = 0; i < Bytes; i++) at[i] = u8(value >> (8 * i));
#else
  __builtin_memcpy(at, &value, Bytes);
#endif
}

GPUARR_SHARED u32 load32(const u8* at) { return u32(load_le<4>(at)); }

}  // namespace gpuarr
