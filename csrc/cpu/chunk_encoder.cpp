#include "chunk_encoder.h"

#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "scratch.h"
#include "stream_encoder.h"

namespace gpuarr {
namespace {

// Blocks are appended in order; this fills in the head as they come.
class ChunkBuilder {
 public:
  ChunkBuilder(const ChunkLayout& layout, ChunkPlace place, u8* chunk)
      : layout_(layout), place_(place), chunk_(chunk), end_(chunk + layout.head_bytes()) {}

  u8* end() const { return end_; }

  void add_block(u8* new_end) {
    store_le<4>(chunk_ + layout_.start_field(blocks_), u64(end_ - chunk_));
    store_le<4>(chunk_ + layout_.crc_field(blocks_), checksum(end_, new_end, blocks_));
    end_ = new_end;
    blocks_++;
  }

  // Blocks never added are all zero. The Blosc2 header must be in place.
  u32 finish(Recipe recipe, u32 filled) {
    const size_t zero_block_bytes = kSizeFieldBytes * (chunk_[2] & kUnsplitFlag ? 1 : chunk_[3]);
    while (blocks_ < layout_.blocks()) {
      std::memset(end_, 0, zero_block_bytes);
      add_block(end_ + zero_block_bytes);
    }
    const u32 stored_bytes = u32(end_ - chunk_);
    write_chunk_sizes(layout_.block_bytes, blocks_, stored_bytes, chunk_);
    write_mark(layout_, recipe, filled, chunk_);
    u8* const field = chunk_ + layout_.head_crc_field();
    store_le<4>(field, checksum(chunk_, field, kHeadBlock));
    return stored_bytes;
  }

 private:
  u32 checksum(const u8* start, const u8* end, u32 block) const {
    return kernels().crc32c(start, size_t(end - start)) ^
           position_key(place_.salt, place_.index, block);
  }

  const ChunkLayout& layout_;
  const ChunkPlace place_;
  u8* const chunk_;
  u8* end_;
  u32 blocks_ = 0;
};

// Sparse blocks have few literals, and building tables for each would take longer than scanning
// it. So blocks wait here until together they have enough, and then repeat one set of tables.
class RunsBatch {
 public:
  void clear() {
    streams_.clear();
    literal_count_ = run_count_ = varied_streams_ = 0;
  }

  bool full() const { return literal_count_ >= kEnoughLiterals || run_count_ >= kEnoughRuns; }

  void add(const u8* data, u32 size) {
    u8* const literals = literals_ + literal_count_;
    const RunScan scan = scan_runs(data, size, literals, runs_ + run_count_, nullptr);
    const bool constant = scan.literal_count == 1;
    streams_.push_back({data, size, constant ? nullptr : literals, scan.literal_count,
                        runs_ + run_count_, scan.run_count});
    if (constant) return;
    literal_count_ += scan.literal_count;
    run_count_ += scan.run_count;
    varied_streams_++;
  }

  void flush(StreamEncoder& encoder, ChunkBuilder& chunk) {
    if (varied_streams_) {
      encoder.prepare(count_bytes(literals_, literal_count_), runs_, run_count_, varied_streams_);
    }
    for (const ScannedStream& stream : streams_) {
      chunk.add_block(stream.literals ? encoder.write(stream, chunk.end())
                                      : write_constant_stream(*stream.data, chunk.end()));
    }
    clear();
  }

 private:
  static constexpr u32 kEnoughLiterals = 32 << 10;
  static constexpr u32 kEnoughRuns = 4 << 10;
  std::vector<ScannedStream> streams_;
  u32 literal_count_, run_count_, varied_streams_;
  u8 literals_[kEnoughLiterals + kMaxStreamBytes + kLiteralSlack];
  CodedRun runs_[kEnoughRuns + kMaxRuns];
};

struct EncoderScratch {
  StreamEncoder streams;
  RunsBatch batch;
  CopyEncoder copies;
  Buffer padded, trial;
  alignas(64) u8 planes[kMaxStreamBytes];
};

u8* write_planes(const Coding& coding, const u8* block, u32 size, EncoderScratch& scratch,
                 u8* out) {
  const u32 count = size / coding.element_bytes;
  const u8* planes = block;
  if (coding.element_bytes > 1 || coding.delta) {
    kernels().shuffle(block, count, coding.element_bytes, coding.delta, scratch.planes);
    planes = scratch.planes;
  }
  const bool has_copies = coding.recipe == Recipe::general &&
                          worth_coding(scratch.copies.find(block, count, coding), kWholeShare);
  if (has_copies) scratch.copies.prepare();
  const u32 step = smaller(64u, 8 * coding.element_bytes);
  scratch.streams.fetch_meanwhile({reinterpret_cast<uintptr_t>(block) + size, step});
  for (u32 plane = 0; plane < coding.element_bytes; plane++) {
    const u8* const data = planes + plane * count;
    out = has_copies ? scratch.streams.write_plane(plane, data, count, scratch.copies, out)
                     : scratch.streams.write_plane(plane, data, count, out);
  }
  return out;
}

void check_coding(const ChunkLayout& layout, const Coding& coding) {
  const u32 size = coding.element_bytes;
  const bool fits = coding.recipe == Recipe::raw || layout.block_bytes <= kMaxStreamBytes;
  const bool known_size = size == layout.type_bytes() || size == layout.pixel_bytes;
  const bool filters = coding.has_planes() ? size <= kMaxPlanes : !coding.delta;
  if (!fits || !known_size || !filters) {
    throw std::invalid_argument("this coding does not suit the chunk layout");
  }
}

}  // namespace

size_t encode_capacity(const ChunkLayout& layout) {
  return layout.max_stored_bytes() + kEncoderSlack;
}

const u8* padded_block(const ChunkLayout& layout, const u8* data, u32 filled, u32 block,
                       u8* spare) {
  const u8* const start = data + layout.block_start(block);
  const u32 size = layout.block_filled(block, filled);
  if (size == layout.block_bytes) return start;
  std::memcpy(spare, start, size);
  std::memset(spare + size, 0, layout.block_bytes - size);
  return spare;
}

u32 encode_chunk(const ChunkLayout& layout, const Coding& coding, ChunkPlace place, const u8* data,
                 u32 filled, u8* out) {
  check_coding(layout, coding);
  auto& scratch = thread_scratch<EncoderScratch>();
  const u32 size = layout.block_bytes;
  u8* const spare = scratch.padded.reserve(size);
  ChunkBuilder chunk(layout, place, out);
  scratch.batch.clear();
  scratch.streams.start_chunk();
  for (u32 index = 0; index < layout.blocks() && layout.block_start(index) < filled; index++) {
    const u8* const block = padded_block(layout, data, filled, index, spare);
    if (coding.recipe == Recipe::runs) {
      scratch.batch.add(block, size);
      if (scratch.batch.full() || block == spare) scratch.batch.flush(scratch.streams, chunk);
    } else if (coding.has_planes()) {
      chunk.add_block(write_planes(coding, block, size, scratch, chunk.end()));
    } else {
      chunk.add_block(write_raw_stream(block, size, chunk.end()));
    }
  }
  scratch.batch.flush(scratch.streams, chunk);
  write_blosc_header(coding, out);
  return chunk.finish(coding.recipe, filled);
}

bool copies_pay(const Coding& coding, const u8* block, u32 size) {
  // No GPU decodes them, so they must save about as much as stock zstd has to.
  const auto saves_enough = [](u32 left, u32 whole) { return left <= whole - whole / 14; };
  auto& scratch = thread_scratch<EncoderScratch>();
  if (!saves_enough(scratch.copies.find(block, size / coding.element_bytes, coding), kWholeShare))
    return false;
  u8* const out = scratch.trial.reserve(size + kEncoderSlack);
  const auto stored_bytes = [&](Recipe recipe) {
    scratch.streams.start_chunk();
    const Coding tried = {recipe, coding.element_bytes, coding.delta};
    return u32(write_planes(tried, block, size, scratch, out) - out);
  };
  return saves_enough(stored_bytes(Recipe::general), stored_bytes(Recipe::planes));
}

u32 adopt_chunk(const ChunkLayout& layout, ChunkPlace place, const u8* stock, size_t stock_bytes,
                u32 filled, u8* out) {
  constexpr u8 kCopiedFlag = 0x02, kSpecialMask = 0x70, kAllZero = 0x10;
  const auto require = [](bool holds) {
    if (!holds) throw std::invalid_argument("Blosc2 did not keep to the requested block layout");
  };
  const u32 size = layout.block_bytes, blocks = layout.block_of(filled - 1) + 1;
  require(stock_bytes >= kBloscHeaderBytes && load32(stock + 4) == blocks * size);
  ChunkBuilder chunk(layout, place, out);

  // Blosc2's two shortcuts have no table of blocks, and so no room for checksums.
  if (stock[2] & kCopiedFlag || stock[31] & kSpecialMask) {
    const bool zeros = (stock[31] & kSpecialMask) == kAllZero;
    require(zeros || stock_bytes == kBloscHeaderBytes + size_t(blocks) * size);
    for (u32 block = 0; !zeros && block < blocks; block++) {
      const u8* const start = stock + kBloscHeaderBytes + size_t(block) * size;
      chunk.add_block(write_raw_stream(start, size, chunk.end()));
    }
    write_blosc_header({Recipe::raw, layout.type_bytes(), false}, out);
    return chunk.finish(Recipe::raw, filled);
  }

  require(load32(stock + 8) == size && stock_bytes >= layout.start_field(blocks));
  require(stock[3] == layout.type_bytes() && !stock[31]);
  for (u32 block = 0; block < blocks; block++) {
    const size_t start = load32(stock + layout.start_field(block));
    const size_t end =
        block + 1 < blocks ? load32(stock + layout.start_field(block + 1)) : stock_bytes;
    require(start < end && end <= stock_bytes && end - start <= layout.max_stored_block_bytes());
    std::memcpy(chunk.end(), stock + start, end - start);
    chunk.add_block(chunk.end() + (end - start));
  }
  std::memcpy(out, stock, kBloscHeaderBytes);
  return chunk.finish(Recipe::general, filled);
}

}  // namespace gpuarr
