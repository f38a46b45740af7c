// A Blosc2 chunk as gpuarr lays it out. docs/format.md has the byte-by-byte description.
//
//   Blosc2 header | block starts | mark, subset, recipe, filled | block CRCs | head CRC | blocks
//   '-------------------------------------- the head --------------------------------'
#pragma once

#include "crc32c.h"
#include "stream.h"

namespace gpuarr {

constexpr u32 kBloscHeaderBytes = 32;
constexpr u32 kChunkMark = 'G' | 'A' << 8;
constexpr u32 kSubsetVersion = 1;
constexpr u32 kHeadBlock = 0xFFFFFFFF;  // the block number in the head's own position key
constexpr u32 kMaxPlanes = 16;
constexpr u32 kMaxTypeBytes = 255;
constexpr u8 kShuffleFilter = 1;
constexpr u8 kByteDeltaFilter = 35;
constexpr u8 kUnsplitFlag = 0x10;

enum class Recipe : u32 { raw, runs, planes, general };

// As a coding of gpuarr's own, `general` is `planes` with the copies of cpu/copies.h.
struct Coding {
  Recipe recipe;
  u32 element_bytes;  // Blosc2's type size
  bool delta;

  GPUARR_SHARED bool has_planes() const { return recipe >= Recipe::planes; }
  GPUARR_SHARED u32 streams() const { return has_planes() ? element_bytes : 1; }
};

// A chunk's bytes, in C order, are `strips` equal strips. Each strip is cut into blocks, and its
// last block is padded with zeros.
struct ChunkLayout {
  u32 item_bytes;
  u32 pixel_bytes;  // another element size worth trying, such as 3 for RGB bytes; else item_bytes
  u32 block_bytes;
  u32 strip_bytes;
  u32 strips;

  GPUARR_SHARED u32 chunk_bytes() const { return strips * strip_bytes; }
  GPUARR_SHARED u32 blocks_per_strip() const { return divide_up(strip_bytes, block_bytes); }
  GPUARR_SHARED u32 blocks() const { return strips * blocks_per_strip(); }
  GPUARR_SHARED u32 type_bytes() const { return item_bytes <= kMaxTypeBytes ? item_bytes : 1; }

  GPUARR_SHARED u32 block_start(u32 block) const {
    return block / blocks_per_strip() * strip_bytes + block % blocks_per_strip() * block_bytes;
  }
  GPUARR_SHARED u32 block_of(u32 position) const {
    return position / strip_bytes * blocks_per_strip() + position % strip_bytes / block_bytes;
  }
  // The bytes of a block that are not padding, when the chunk's first `filled` bytes hold data.
  GPUARR_SHARED u32 block_filled(u32 block, u32 filled) const {
    const u32 start = block_start(block);
    if (start >= filled) return 0;
    return smaller(smaller(block_bytes, strip_bytes - start % strip_bytes), filled - start);
  }

  // Places in the head.
  GPUARR_SHARED u32 start_field(u32 block) const { return kBloscHeaderBytes + 4 * block; }
  GPUARR_SHARED u32 mark_field() const { return start_field(blocks()); }
  GPUARR_SHARED u32 crc_field(u32 block) const { return mark_field() + 8 + 4 * block; }
  GPUARR_SHARED u32 head_crc_field() const { return crc_field(blocks()); }
  GPUARR_SHARED u32 head_bytes() const { return head_crc_field() + 4; }

  GPUARR_SHARED u32 max_stored_block_bytes() const {
    return block_bytes + (kSizeFieldBytes + 1) * larger(type_bytes(), pixel_bytes % 256);
  }
  GPUARR_SHARED u64 max_stored_bytes() const {
    return head_bytes() + u64(blocks()) * max_stored_block_bytes();
  }
};

GPUARR_SHARED void write_chunk_sizes(u32 block_bytes, u32 blocks, u32 stored_bytes, u8* header) {
  store_le<4>(header + 4, blocks * block_bytes);
  store_le<4>(header + 8, block_bytes);
  store_le<4>(header + 12, stored_bytes);
}

// All of the Blosc2 header but its sizes.
GPUARR_SHARED void write_blosc_header(const Coding& coding, u8* header) {
  const bool planes = coding.has_planes();
  for (u32 i = 16; i < kBloscHeaderBytes; i++) header[i] = 0;
  header[0] = 5;                                    // chunk format
  header[1] = 1;                                    // codec format
  header[2] = planes ? 0x85 : 0x85 | kUnsplitFlag;  // zstd, extended header
  header[3] = u8(coding.element_bytes);
  header[20] = planes ? kShuffleFilter : 0;
  header[21] = coding.delta ? kByteDeltaFilter : 0;
  header[22] = 5;  // zstd
  header[29] = u8(coding.delta ? coding.element_bytes : 0);
}

GPUARR_SHARED void write_mark(const ChunkLayout& layout, Recipe recipe, u32 filled, u8* chunk) {
  store_le<4>(chunk + layout.mark_field(), kChunkMark | kSubsetVersion << 16 | u32(recipe) << 24);
  store_le<4>(chunk + layout.mark_field() + 4, filled);
}

struct Head {
  Coding coding;
  u32 subset;
  u32 filled;
  u32 stored_bytes;
};

// Where `block` starts; the end of the chunk for the block after the last.
GPUARR_SHARED u32 stored_block_start(const ChunkLayout& layout, const u8* head, u32 block) {
  return load32(head + (block < layout.blocks() ? layout.start_field(block) : 12));
}

GPUARR_SHARED bool splits_into(const ChunkLayout& layout, u32 planes) {
  return planes && planes <= kMaxPlanes && layout.block_bytes % planes == 0;
}

// Checks all but the checksum, so that every block can then be found and sized safely.
GPUARR_SHARED bool parse_head(const ChunkLayout& layout, const u8* head, Head& out) {
  const u8* mark = head + layout.mark_field();
  if (load_le<2>(mark) != kChunkMark || mark[3] > u32(Recipe::general)) return false;
  out = {{Recipe(mark[3]), head[3], head[21] == kByteDeltaFilter},
         mark[2],
         load32(mark + 4),
         load32(head + 12)};
  const u32 blocks = layout.blocks();
  if (load32(head + 4) != blocks * layout.block_bytes) return false;
  if (load32(head + 8) != layout.block_bytes || out.filled > layout.chunk_bytes()) return false;
  if (out.coding.recipe == Recipe::planes && !splits_into(layout, out.coding.element_bytes))
    return false;
  u32 start = layout.head_bytes();
  if (stored_block_start(layout, head, 0) != start) return false;
  for (u32 block = 1; block <= blocks; block++) {
    const u32 end = stored_block_start(layout, head, block);
    if (end <= start || end - start > layout.max_stored_block_bytes()) return false;
    start = end;
  }
  return true;
}

}  // namespace gpuarr
