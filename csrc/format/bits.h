// zstd's bit streams: written forwards, lowest bit first; most are read backwards.
#pragma once

#include "base.h"

namespace gpuarr {

// May write up to 8 bytes past the end of the finished stream.
struct BitWriter {
  u8* at;
  u64 pending = 0;
  u32 pending_bits = 0;

  GPUARR_SHARED explicit BitWriter(u8* out) : at(out) {}

  // At most 56 bits may be added between flushes.
  GPUARR_SHARED void add(u32 value, u32 bits) {
    pending |= (value & ((u64(1) << bits) - 1)) << pending_bits;
    pending_bits += bits;
  }

  GPUARR_SHARED void flush() {
    const u32 bytes = pending_bits / 8;
#if GPUARR_ON_DEVICE
    for (u32 i = 0; i < bytes; i++) at[i] = u8(pending >> (8 * i));
#else
    store_le<8>(at, pending);
#endif
    at += bytes;
    pending >>= 8 * bytes;
    pending_bits %= 8;
  }

  // Pads to a whole byte and returns the end.
  GPUARR_SHARED u8* finish() {
    flush();
    if (pending_bits) *at++ = u8(pending);
    return at;
  }

  // The closing 1 bit tells a backward reader where to begin.
  GPUARR_SHARED u8* finish_with_mark() {
    flush();
    add(1, 1);
    return finish();
  }
};

// `count` <= 32 bits from bit `position` on. Bits outside the buffer read as zero.
GPUARR_SHARED u32 bits_at(const u8* data, u32 size, i32 position, u32 count) {
  const u32 missing = position < 0 ? u32(-position) : 0;
  if (missing >= count) return 0;
  const u32 first = position < 0 ? 0 : u32(position);
  u64 word = 0;
  if (first / 8 + 8 <= size) {
    word = load_le<GPUARR_ON_DEVICE ? 5 : 8>(data + first / 8);
  } else {
    for (u32 i = first / 8; i < size; i++) word |= u64(data[i]) << (8 * (i - first / 8));
  }
  return u32((word >> (first % 8) << missing) & ((u64(1) << count) - 1));
}

// The bits of a backward stream that lie below its closing mark; -1 if it has no mark.
GPUARR_SHARED i32 bits_below_mark(const u8* data, u32 size) {
  return size && data[size - 1] ? i32(8 * (size - 1) + top_bit(data[size - 1])) : -1;
}

// Never reads outside its buffer. `remaining` goes negative once the stream is overdrawn.
struct BackwardReader {
  const u8* data;
  u32 size;
  i32 remaining;

  GPUARR_SHARED BackwardReader(const u8* stream, u32 bytes)
      : data(stream), size(bytes), remaining(bits_below_mark(stream, bytes)) {}

  GPUARR_SHARED u32 read(u32 count) {
    remaining -= i32(count);
    return bits_at(data, size, remaining, count);
  }
};

}  // namespace gpuarr
