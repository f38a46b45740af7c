// Reads byte ranges or a box of an array from its chunks: only the blocks needed, each checked
// first.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "../format/chunk.h"

namespace gpuarr {

struct Damage {
  u64 chunk;
  const char* what;
};

struct NewerSubset {
  u32 version;
};

// Stored bytes in memory, or else in a file. From a file, each block is read just before it is
// decoded, so that it is still in the cache.
struct StoredBytes {
  const u8* memory;
  size_t size;
  int descriptor;  // negative for memory
};

// Where chunks of an array lie.
struct ChunkTable {
  ChunkLayout layout;
  u32 salt;
  bool verify;
  StoredBytes stored;
  const i64* addresses;  // negative where a chunk is missing
  const i64* numbers;    // the ascending indices of the chunks listed, or null for all
  size_t listed;
  const u32* salts = nullptr;  // of each chunk listed, in an array that was edited

  u64 chunks() const { return numbers && listed ? u64(numbers[listed - 1]) + 1 : listed; }
};

// `start` counts through the chunks laid end to end, each at its full, unpadded size.
struct Range {
  i64 start;
  i64 size;
  i64 target;  // in the output
};

// Decodes a whole Blosc2 chunk with the stock library; false if that fails.
using StockDecoder = std::function<bool(const u8* chunk, size_t chunk_bytes, u8* out, size_t size)>;

// Ranges may come in any order and overlap. `zeroed` promises that `out` is all zero.
void read_ranges(const ChunkTable& table, const Range* ranges, size_t count, u8* out,
                 size_t out_bytes, bool zeroed, const StockDecoder& decode_stock);

// One side of a box of an array, and how the array is cut along it.
struct BoxAxis {
  i64 first, length;
  i64 chunk_extent, block_extent;
  i64 index_stride;   // between neighbouring chunks
  i64 target_stride;  // in bytes
};

// Each block goes from the decoder's cache straight to its place in `out`.
void read_box(const ChunkTable& table, const std::vector<BoxAxis>& axes, u8* out, bool zeroed,
              const StockDecoder& decode_stock);

// Reads and checks a chunk's head into `bytes`, which has room for layout.head_bytes().
Head read_head(const ChunkTable& table, u64 chunk, u8* bytes);

}  // namespace gpuarr
