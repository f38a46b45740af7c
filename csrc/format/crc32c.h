// The arithmetic of CRC32C. Pieces checksummed apart combine with crc_multiply.
#pragma once

#include "base.h"

namespace gpuarr {

constexpr u32 kCrcPolynomial = 0x82F63B78;  // bit-reversed, so bit 31 stands for x^0

// Feeds `bits` zero bits to a raw CRC register.
GPUARR_SHARED constexpr u32 crc_advance(u32 crc, u32 bits) {
  for (u32 i = 0; i < bits; i++) crc = crc >> 1 ^ (crc & 1 ? kCrcPolynomial : 0);
  return crc;
}

GPUARR_SHARED constexpr u32 crc_multiply(u32 a, u32 b) {
  u32 product = 0;
  for (; a; a <<= 1, b = crc_advance(b, 1)) product ^= a >> 31 ? b : 0;
  return product;
}

// crc(A + B) == crc_multiply(crc(A), crc_skip_factor(size of B)) ^ crc(B).
GPUARR_SHARED constexpr u32 crc_skip_factor(u64 bytes) {
  u32 factor = 1u << 31;
  for (u32 power = 1u << 23; bytes; bytes >>= 1, power = crc_multiply(power, power)) {
    if (bytes & 1) factor = crc_multiply(factor, power);
  }
  return factor;
}

// Stored checksums are XORed with the CRC32C of (salt, chunk, block), so that intact bytes in the
// wrong place fail too.
GPUARR_SHARED constexpr u32 position_key(u32 salt, u64 chunk, u32 block) {
  u32 crc = crc_advance(~salt, 32);
  crc = crc_advance(crc ^ u32(chunk), 32);
  crc = crc_advance(crc ^ u32(chunk >> 32), 32);
  return ~crc_advance(crc ^ block, 32);
}

}  // namespace gpuarr
