// The inner loops, in one table per instruction set. All tables give the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "../format/base.h"
#include "../format/rounding.h"

namespace gpuarr {

struct HuffmanLookup;

// The code-table entry of a symbol that has no code. It lies between the length and the code.
constexpr u64 kNoCode = u64(1) << 32;
// The entry of two symbols that must be looked up one by one: a length that fits no word.
constexpr u64 kNoPair = 64;

// Each symbol's code. A value fits a byte, since canonical order gives long codes the low values.
struct HuffmanCodes {
  u8 values[256];
  u8 lengths[256];   // 0 for a symbol that has no code
  u64 entries[256];  // both: the value in the top bits and the length in the low byte
};

// Memory to fetch while coding keeps a core busy: `step` more bytes for every eight symbols.
struct Lookahead {
  uintptr_t at = 0;
  u32 step = 0;
};

// A box of memory that will be written next, to fetch while decoding keeps a core busy.
struct Upcoming {
  // About what one round's symbols become, where a plane in four is coded.
  static constexpr i64 kRoundBytes = 256;

  uintptr_t at = 0;
  i64 row_bytes = 0, rows = 0, row_stride = 0, layers = 0, layer_stride = 0;
  i64 row = 0;

  void fetch_row() {
    if (!layers) return;
    for (i64 line = 0; line < row_bytes; line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(at + line), 1, 2);
    at += row_stride;
    if (++row == rows) row = 0, layers--, at += layer_stride - rows * row_stride;
  }
};

struct Kernels {
  const char* name;

  // Splits `count` elements into planes of `count` bytes; with `delta`, each plane holds the
  // differences between neighbours.
  void (*shuffle)(const u8* elements, u32 count, u32 element_bytes, bool delta, u8* planes);
  void (*unshuffle)(const u8* const* planes, u32 count, u32 element_bytes, bool delta, u8* out);

  // Sets bit i of `marks` where data[i] == data[i - 1], and clears the rest of the last word.
  void (*mark_repeats)(const u8* data, u32 size, u64* marks);

  // `pairs` is null, or holds an entry for each two neighbours as a little-endian index.
  // Returns the end of the bit stream, or null if a symbol had no code. May write 64 bytes more.
  u8* (*huffman_encode)(const u8* symbols, u32 count, const HuffmanCodes& code, const u64* pairs,
                        Lookahead& ahead, u8* out);
  bool uses_pairs;
  // `quarters` are the five bounds of four bit streams, with 16 readable bytes before the first.
  bool (*huffman_decode)(const HuffmanLookup& lookup, const u8* const* quarters, u32 count,
                         Upcoming& upcoming, u8* out);
  void (*huffman_prepare)(const u8* lengths, HuffmanLookup& lookup);

  u32 (*crc32c)(const u8* data, size_t size);
  u32 (*fletcher32)(const u8* data, size_t size);
  void (*round_floats)(const u8* in, size_t size, Rounding how, u8* out);
};

// The table in use: the fastest that this CPU runs, unless use_kernels chose another.
const Kernels& kernels();
std::vector<std::string> available_kernels();
void use_kernels(const std::string& name);

Kernels portable_kernels();
// Each replaces what its instructions do faster, or returns false if this CPU lacks them.
bool add_avx2(Kernels& table);
bool add_avx512(Kernels& table);
bool add_neon(Kernels& table);

}  // namespace gpuarr
