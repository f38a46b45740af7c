// Turns a chunk's bytes into a checksummed Blosc2 chunk.
#pragma once

#include <cstddef>

#include "../format/chunk.h"

namespace gpuarr {

struct ChunkPlace {
  u32 salt;
  u64 index;
};

// The room that `out` needs below.
size_t encode_capacity(const ChunkLayout& layout);

// `data` holds the chunk's first `filled` bytes; the rest is zero. Returns the stored size.
u32 encode_chunk(const ChunkLayout& layout, const Coding& coding, ChunkPlace place, const u8* data,
                 u32 filled, u8* out);

// Whether a block that suits this `planes` coding should have copies too.
bool copies_pay(const Coding& coding, const u8* block, u32 size);

// Gives a chunk from stock Blosc2 gpuarr's head. It holds the leading blocks, in order.
u32 adopt_chunk(const ChunkLayout& layout, ChunkPlace place, const u8* stock, size_t stock_bytes,
                u32 filled, u8* out);

// A block's bytes: in place, or copied to `spare` if it needs padding.
const u8* padded_block(const ChunkLayout& layout, const u8* data, u32 filled, u32 block, u8* spare);

}  // namespace gpuarr
