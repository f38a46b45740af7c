// One Blosc2 stream: constant, raw, or a zstd frame that holds exactly one compressed block.
#pragma once

#include "huffman.h"

namespace gpuarr {

constexpr u32 kMaxStreamBytes = 128 << 10;  // zstd's largest block
constexpr u32 kSizeFieldBytes = 4;
constexpr u64 kFramePrefix = 0x3800FD2FB528;  // magic, no optional fields, a 128 KiB window
constexpr u32 kFrameHeaderBytes = 9;          // the prefix and the block header
constexpr u32 kRawLiteralsHeaderBytes = 3;
constexpr u32 kHuffmanHeaderBytes = 5;
constexpr u32 kJumpTableBytes = 6;
constexpr u32 kMinHuffmanLiterals = 64;

GPUARR_SHARED u8* write_constant_stream(u8 value, u8* out) {
  store_le<4>(out, 0u - value);
  if (!value) return out + kSizeFieldBytes;
  out[kSizeFieldBytes] = 1;
  return out + kSizeFieldBytes + 1;
}

// The size field and the frame header, for a zstd block of `block_bytes`.
GPUARR_SHARED void write_frame_header(u32 block_bytes, u8* stream) {
  store_le<4>(stream, kFrameHeaderBytes + block_bytes);
  store_le<6>(stream + kSizeFieldBytes, kFramePrefix);
  store_le<3>(stream + kSizeFieldBytes + 6, block_bytes << 3 | 5);  // compressed, and the last
}

GPUARR_SHARED void write_raw_literals_header(u32 literal_count, u8* out) {
  store_le<3>(out, literal_count << 4 | 12);
}

// `coded_bytes` covers the description, the jump table and the four quarters.
GPUARR_SHARED void write_huffman_header(u32 literal_count, u32 coded_bytes, u8* out) {
  store_le<5>(out, u64(coded_bytes) << 22 | literal_count << 4 | 14);
}

// Literals are Huffman-coded as four separate bit streams. The last may hold fewer.
GPUARR_SHARED constexpr u32 quarter_start(u32 literal_count, u32 quarter) {
  return smaller(quarter * divide_up(literal_count, 4u), literal_count);
}

enum class StreamKind : u32 { invalid, constant, raw, frame };

struct Stream {
  StreamKind kind;
  u32 stored_bytes;  // with the size field
  u8 value;          // of a constant stream
};

// The stream at `data`, which decodes to `decoded_bytes` and must end within `size`.
GPUARR_SHARED Stream parse_stream(const u8* data, u32 size, u32 decoded_bytes) {
  const Stream invalid = {StreamKind::invalid, 0, 0};
  if (size < kSizeFieldBytes) return invalid;
  const u32 field = load32(data);
  if (!field) return {StreamKind::constant, kSizeFieldBytes, 0};
  if (0u - field < 256) {
    if (size == kSizeFieldBytes || data[kSizeFieldBytes] != 1) return invalid;
    return {StreamKind::constant, kSizeFieldBytes + 1, u8(0u - field)};
  }
  if (field > size - kSizeFieldBytes || field > decoded_bytes) return invalid;
  return {field == decoded_bytes ? StreamKind::raw : StreamKind::frame, kSizeFieldBytes + field, 0};
}

// Positions count from the frame's magic number.
struct Frame {
  u32 literal_count;
  bool huffman;
  u32 literals;     // the raw literals, or the Huffman description
  u32 quarters[5];  // where each bit stream starts, and where the last ends
  u32 runs;         // the sequences section, which fills the rest of the frame
};

GPUARR_SHARED bool parse_frame(const u8* data, u32 size, u32 decoded_bytes, Frame& out) {
  if (decoded_bytes > kMaxStreamBytes || size < kFrameHeaderBytes + kHuffmanHeaderBytes)
    return false;
  if (load_le<6>(data) != kFramePrefix) return false;
  if (load_le<3>(data + 6) != (u64(size - kFrameHeaderBytes) << 3 | 5)) return false;
  const u64 header = load_le<5>(data + kFrameHeaderBytes);
  out.huffman = (header & 15) == 14;
  if (!out.huffman) {
    out.literal_count = u32(header >> 4) & 0xFFFFF;
    out.literals = kFrameHeaderBytes + kRawLiteralsHeaderBytes;
    out.runs = out.literals + out.literal_count;
    return (header & 15) == 12 && out.literal_count <= decoded_bytes && out.runs < size;
  }
  out.literal_count = u32(header >> 4) & 0x3FFFF;
  out.literals = kFrameHeaderBytes + kHuffmanHeaderBytes;
  out.runs = out.quarters[4] = out.literals + u32(header >> 22);
  if (out.literal_count < kMinHuffmanLiterals || out.literal_count > decoded_bytes) return false;
  if (out.runs >= size) return false;
  const u32 jump_table = out.literals + description_size(data[out.literals]);
  out.quarters[0] = jump_table + kJumpTableBytes;
  if (out.quarters[0] > out.runs) return false;
  for (u32 q = 0; q < 3; q++) {
    out.quarters[q + 1] = out.quarters[q] + u32(load_le<2>(data + jump_table + 2 * q));
  }
  return out.quarters[3] < out.runs;
}

}  // namespace gpuarr
