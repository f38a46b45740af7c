#include "batch_encoder.h"

#include <algorithm>
#include <stdexcept>

#include "chunk_encoder.h"
#include "sparse_band.h"

namespace gpuarr {
namespace {

// One chunk of a stack, and how it maps to C order.
struct ChunkSource {
  const u8* data;
  std::vector<CopyAxis> axes;
  u32 filled;  // up to its trailing padding
  bool padded = false, in_order = true;

  ChunkSource(const Stack& stack, size_t number) : axes(stack.axes) {
    const std::vector<i64>& extents = stack.encoding->chunk_shape;
    data = stack.values;
    for (size_t axis = axes.size(); axis--; number /= size_t(stack.count_along(axis))) {
      const i64 skipped = i64(number) % stack.count_along(axis) * extents[axis];
      data += skipped * axes[axis].source_stride;
      axes[axis].length = std::min(axes[axis].length - skipped, extents[axis]);
    }

    size_t lead = 0;
    while (lead + 1 < axes.size() && extents[lead] == 1) lead++;
    i64 stride = stack.encoding->layout.item_bytes;
    for (size_t axis = axes.size(); axis--; stride *= extents[axis]) {
      axes[axis].target_stride = stride;
      padded |= axis > lead && axes[axis].length < extents[axis];
      in_order &= axes[axis].length == 1 || axes[axis].source_stride == stride;
    }
    filled = u32(axes[lead].length * axes[lead].target_stride);
  }
};

size_t encode(const Stack& stack, OutsideJob job, const OutsideEncoder& outside) {
  const Encoding& encoding = *stack.encoding;
  const ChunkLayout& layout = encoding.layout;
  if (encoding.method == Method::outside) return outside(job);
  Coding coding = {Recipe::raw, layout.type_bytes(), false};
  if (encoding.method == Method::recipes) {
    const Choice choice = choose_coding(layout, job.data, u32(job.size), encoding.thinning);
    job.choice = &choice;
    if (const size_t size = choice.try_general ? outside(job) : 0) return size;
    coding = choice.coding;
  }
  return encode_chunk(layout, coding, {stack.salt, job.index}, job.data, u32(job.size), job.out);
}

// Lays framed chunks end to end.
struct Output {
  u8 *scratch, *out;
  const OutsideEncoder& outside;
  std::vector<size_t> ends = {};

  size_t size() const { return ends.empty() ? 0 : ends.back(); }

  void add(const Stack& stack, size_t which, size_t number, const u8* data, u32 filled) {
    if (const Rounding& rounding = stack.encoding->rounding; rounding.dropped) {
      kernels().round_floats(data, filled, rounding, scratch);
      data = scratch;
    }
    const Framing& framing = stack.encoding->framing;
    const u64 index = stack.first_index + number * stack.index_step;
    u8* const stored = out + size() + framing.header.size();
    const size_t bytes = encode(stack, {which, index, nullptr, data, filled, stored}, outside);
    ends.push_back(size() + framing.wrap(out + size(), bytes));
  }
};

}  // namespace

std::vector<size_t> encode_batch(const std::vector<Stack>& stacks, u8* scratch,
                                 size_t scratch_bytes, u8* out, const OutsideEncoder& outside) {
  Output output = {scratch, out, outside};
  for (size_t which = 0; which < stacks.size(); which++) {
    const Stack& stack = stacks[which];
    for (size_t number = 0; number < stack.count(); number++) {
      ChunkSource chunk(stack, number);
      const bool is_gathered = chunk.padded || !chunk.in_order;
      if ((is_gathered || stack.encoding->rounding.dropped) && chunk.filled > scratch_bytes)
        throw std::invalid_argument("the scratch buffer is too small");
      if (is_gathered) {
        if (chunk.padded) std::memset(scratch, 0, chunk.filled);
        copy_strided(chunk.data, scratch, chunk.axes, stack.encoding->layout.item_bytes);
        chunk.data = scratch;
      }
      output.add(stack, which, number, chunk.data, chunk.filled);
    }
  }
  return output.ends;
}

std::vector<size_t> encode_sparse(const Stack& stack, u8* workspace, size_t workspace_bytes,
                                  u8* out, size_t out_bytes, const OutsideEncoder& outside) {
  const Encoding& encoding = *stack.encoding;
  const size_t chunk_bytes = encoding.layout.chunk_bytes();
  SparseBand band(workspace + chunk_bytes, workspace_bytes - chunk_bytes,
                  encoding.layout.item_bytes);
  std::vector<CopyAxis> across = ChunkSource(stack, 0).axes;
  CopyAxis down = across[stack.axis];
  down.length = stack.axes[stack.axis].length;
  across.erase(across.begin() + stack.axis);
  if (!band.collect(stack.values, down, encoding.chunk_shape[stack.axis], across)) return {};

  u8* const chunk = workspace;
  std::memset(chunk, 0, chunk_bytes);
  Output output = {chunk, out, outside};
  for (size_t number = 0; number < stack.count(); number++) {
    if (output.size() + encoding.capacity + encoding.framing.room() > out_bytes) break;
    band.fill(number, chunk);
    output.add(stack, 0, number, chunk, ChunkSource(stack, number).filled);
    band.clear(number, chunk);
  }
  return output.ends;
}

}  // namespace gpuarr
