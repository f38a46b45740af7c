// Long stretches of a block that repeat earlier ones, as repeated rows do. They are found once,
// among whole elements, and become the same zstd sequences in every plane. A general match search
// also takes the short matches that chance puts in a plane, which save little and decode slowly.
#pragma once

#include <vector>

#include "../format/chunk.h"
#include "../format/runs.h"

namespace gpuarr {

constexpr u32 kMinCopy = 32;  // in elements, and so in bytes of a plane
constexpr u32 kMaxCopies = kMaxStreamBytes / kMinCopy;
constexpr u32 kDistanceCodes = 18;
constexpr u32 kWholeShare = 1024;

// Take `literals` bytes, then repeat `length` bytes from `distance` back.
struct Copy {
  u32 literals;
  u32 length;
  u32 distance;
};

class CopyEncoder {
 public:
  // For a block of `count` elements. Returns the share of them that the copies leave. Flat
  // stretches become copies too, but count for nothing: runs do as well.
  u32 find(const u8* block, u32 count, const Coding& coding);
  // Makes the sequences section, once `find` has found any.
  void prepare();

  // Gathers what the copies leave of a plane, and returns how much that is.
  u32 take_literals(const u8* plane, u32 count, u8* literals) const;
  u8* write(u8* out) const;

 private:
  static constexpr u32 kMostSlots = 16 << 10;
  static constexpr u32 kMostTableBytes = 256, kMostCopyBytes = 10;

  u32 count_, section_bytes_;
  Copy copies_[kMaxCopies];
  u32 slots_[kMostSlots];
  u8 section_[kMostTableBytes + kMostCopyBytes * kMaxCopies];
};

// Safe on any input.
class CopyDecoder {
 public:
  // `section` is a frame's sequences section. Fills `out`, or returns false.
  bool expand(const u8* section, u32 section_bytes, const u8* literals, u32 literal_count, u8* out,
              u32 size);

 private:
  bool read(const u8* section, u32 section_bytes);

  std::vector<u8> source_;  // the section that `copies_` came from: the next plane repeats it
  std::vector<Copy> copies_;
};

}  // namespace gpuarr
