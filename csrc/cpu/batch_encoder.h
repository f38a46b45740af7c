// Encodes batches of chunks, from an array's values in any order to the bytes that a file gets.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "../format/rounding.h"
#include "choice.h"
#include "framing.h"
#include "strided_copy.h"

namespace gpuarr {

enum class Method { recipes, raw, outside };

// How the chunks of arrays of one kind are encoded.
struct Encoding {
  ChunkLayout layout;
  std::vector<i64> chunk_shape;
  Method method;
  Rounding rounding;
  Framing framing;
  size_t capacity;  // the most that encoding one chunk may write, without its framing
  u32 thinning;     // for choose_coding
};

// A box of one array's chunks, whose indices rise by `index_step` in C order.
struct Stack {
  const Encoding* encoding;
  u32 salt;
  u64 first_index, index_step;
  size_t axis;  // for encode_sparse, the only one that has several chunks
  const u8* values;
  std::vector<CopyAxis> axes;  // without their target strides

  i64 count_along(size_t on) const { return divide_up(axes[on].length, encoding->chunk_shape[on]); }
  size_t count() const {
    size_t chunks = 1;
    for (size_t on = 0; on < axes.size(); on++) chunks *= size_t(count_along(on));
    return chunks;
  }
};

struct OutsideJob {
  size_t stack;
  u64 index;
  const Choice* choice;  // null for Method::outside
  const u8* data;
  size_t size;
  u8* out;  // has Encoding::capacity bytes
};

// Encodes a chunk with another library and returns its size, or returns 0 to accept `choice`.
using OutsideEncoder = std::function<size_t(const OutsideJob&)>;

// Writes the framed chunks to `out`, end to end, and returns where each one ends. `scratch` holds
// any chunk that is not encoded where it lies, and `out` has each chunk's capacity and framing.
std::vector<size_t> encode_batch(const std::vector<Stack>& stacks, u8* scratch,
                                 size_t scratch_bytes, u8* out, const OutsideEncoder& outside);

// The same bytes for a stack that is mostly zeros and unbroken along its axis, whose items a
// SparseBand takes. `workspace` holds a chunk and the band. It stops early where `out` is too
// small, and encodes nothing where the workspace is.
std::vector<size_t> encode_sparse(const Stack& stack, u8* workspace, size_t workspace_bytes,
                                  u8* out, size_t out_bytes, const OutsideEncoder& outside);

}  // namespace gpuarr
