// Decodes blocks in gpuarr's subset of zstd. Safe on any input.
#pragma once

#include "../format/chunk.h"
#include "../format/runs.h"
#include "copies.h"
#include "huffman_loops.h"

namespace gpuarr {

class BlockDecoder {
 public:
  // Fills `out` with `size` bytes, or returns false. `zeroed` promises that `out` is all zero,
  // which spares writing zeros to it. `destination` is where it will be copied to, if anywhere.
  bool decode(const Coding& coding, const u8* stored, u32 stored_bytes, u8* out, u32 size,
              bool zeroed, const Upcoming& destination = {});

 private:
  // The description that a table was last built from: neighbouring blocks often repeat it.
  struct Described {
    u32 size = 0;
    u8 bytes[256];
    bool starts(const u8* data, u32 available) const;
    void remember(const u8* data, u32 described_bytes);
  };

  struct Table {
    Described source;
    HuffmanLookup lookup;
  };

  bool decode_frame(const u8* frame, u32 frame_bytes, u8* out, u32 size, bool zeroed,
                    bool may_copy);
  bool decode_literals(const u8* data, const Frame& frame, u8* out);

  // One for each of a block's first few frames.
  static constexpr u32 kTables = 4;
  Table tables_[kTables];
  u32 frames_ = 0;
  Upcoming upcoming_;
  Described runs_source_;
  DescriptionReader description_;
  RunDecoders run_tables_;
  CopyDecoder copies_;
  u8 literals_[kMaxStreamBytes];
  alignas(64) u8 planes_[kMaxStreamBytes];
};

}  // namespace gpuarr
