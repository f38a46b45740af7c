#include "chunk_reader.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "block_decoder.h"
#include "kernels.h"
#include "scratch.h"
#include "strided_copy.h"

namespace gpuarr {
namespace {

// Neighbouring blocks are read together, in pieces that still fit a core's cache. Stock Blosc2
// has a cost for each call, so it gets larger ones.
constexpr u32 kReadBytes = 128 << 10;
constexpr u32 kStockReadBytes = 2 << 20;
constexpr u32 kStockDecodedBytes = 4 << 20;
constexpr i64 kShortRowBytes = 2048;

// The part of a range or a box that lies in one block.
struct Cut {
  u64 chunk;
  u32 block;
  u32 offset;
  u32 size;
  u8* target;
  const std::vector<CopyAxis>* axes = nullptr;  // of a box, whose `size` takes in the gaps

  bool is_whole(u32 block_bytes) const { return !axes && size == block_bytes; }

  // Of a box whose rows end before hardware would learn to prefetch them.
  Upcoming destination(u32 item_bytes) const {
    if (!axes || axes->size() < 3 || axes->back().target_stride != item_bytes) return {};
    const CopyAxis &layers = axes->end()[-3], &rows = axes->end()[-2];
    const i64 row_bytes = axes->back().length * item_bytes;
    if (row_bytes > kShortRowBytes) return {};
    const auto corner = reinterpret_cast<uintptr_t>(target);
    const i64 reach = row_bytes + 63;  // since a row may start anywhere in a cache line
    return {corner, reach, rows.length, rows.target_stride, layers.length, layers.target_stride};
  }

  void take_from(const u8* decoded, u32 item_bytes) const {
    if (!axes) {
      std::memcpy(target, decoded + offset, size);
    } else {
      copy_strided(decoded + offset, target, *axes, item_bytes);
    }
  }
};

struct ReaderScratch {
  BlockDecoder decoder;
  Buffer head, stored, decoded;
};

// Among the chunks listed, or negative.
i64 place_of(const ChunkTable& table, u64 chunk) {
  if (!table.numbers) return i64(chunk);
  const i64* const found =
      std::lower_bound(table.numbers, table.numbers + table.listed, i64(chunk));
  return *found == i64(chunk) ? found - table.numbers : -1;
}

i64 address_of(const ChunkTable& table, u64 chunk) {
  const i64 place = place_of(table, chunk);
  return place < 0 ? -1 : table.addresses[place];
}

void read_exactly(const ChunkTable& table, u64 chunk, u32 offset, u8* out, size_t size) {
  const i64 address = address_of(table, chunk);
  if (address < 0) throw Damage{chunk, "the chunk is missing"};
  if (address >> 62) throw Damage{chunk, "the chunk lies outside the file"};
  const StoredBytes& stored = table.stored;
  i64 at = address + offset;
  if (stored.descriptor < 0) {
    if (u64(at) + size > stored.size) throw Damage{chunk, "the file ends too early"};
    // The copy is what gets checked and decoded, so memory that changes meanwhile does no harm.
    std::memcpy(out, stored.memory + at, size);
    return;
  }
  while (size) {
    const ssize_t got = pread(stored.descriptor, out, size, at);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw std::system_error(errno, std::generic_category());
    if (!got) throw Damage{chunk, "the file ends too early"};
    at += got, out += got, size -= size_t(got);
  }
}

bool checksum_holds(const ChunkTable& table, u64 chunk, u32 block, const u8* data, size_t size,
                    const u8* field) {
  if (!table.verify) return true;
  const u32 salt = table.salts ? table.salts[place_of(table, chunk)] : table.salt;
  return (kernels().crc32c(data, size) ^ position_key(salt, chunk, block)) == load32(field);
}

std::vector<Cut> cut_ranges(const ChunkTable& table, const Range* ranges, size_t count, u8* out,
                            size_t out_bytes) {
  const ChunkLayout& layout = table.layout;
  const u64 chunk_bytes = layout.chunk_bytes();
  const auto within = [](i64 start, i64 size, u64 limit) {
    return start >= 0 && size >= 0 && u64(start) + u64(size) <= limit;
  };
  std::vector<Cut> cuts;
  for (const Range* range = ranges; range != ranges + count; range++) {
    if (!within(range->start, range->size, table.chunks() * chunk_bytes) ||
        !within(range->target, range->size, out_bytes)) {
      throw std::out_of_range("a range lies outside the array or the output");
    }
    for (u64 done = 0; done < u64(range->size);) {
      const u64 at = u64(range->start) + done;
      const u32 position = u32(at % chunk_bytes), block = layout.block_of(position);
      const u32 offset = position - layout.block_start(block);
      const u32 size = u32(std::min<u64>(layout.block_filled(block, u32(chunk_bytes)) - offset,
                                         u64(range->size) - done));
      cuts.push_back({at / chunk_bytes, block, offset, size, out + range->target + done});
      done += size;
    }
  }
  return cuts;
}

struct BoxCuts {
  std::vector<Cut> cuts;
  std::deque<std::vector<CopyAxis>> axes;
};

// Cuts a box along the axes that `moves` lacks. `cut` has what the others fix, with its offset
// counting from the start of the chunk.
void cut_box(const ChunkTable& table, const std::vector<BoxAxis>& axes, Cut cut,
             std::vector<CopyAxis> moves, BoxCuts& out) {
  const size_t axis = moves.size();
  const ChunkLayout& layout = table.layout;
  if (axis == axes.size()) {
    cut.block = layout.block_of(cut.offset);
    cut.offset -= layout.block_start(cut.block);
    if (cut.chunk >= table.chunks() ||
        cut.offset + cut.size > layout.block_filled(cut.block, layout.chunk_bytes())) {
      throw std::out_of_range("a box lies outside the array");
    }
    cut.axes = &out.axes.emplace_back(std::move(moves));
    out.cuts.push_back(cut);
    return;
  }
  const BoxAxis& side = axes[axis];
  i64 stride = layout.item_bytes;
  for (size_t inner = axis + 1; inner < axes.size(); inner++) stride *= axes[inner].chunk_extent;
  for (i64 done = 0, length; done < side.length; done += length) {
    const i64 at = (side.first + done) % side.chunk_extent;
    length = std::min(
        {side.length - done, side.chunk_extent - at, side.block_extent - at % side.block_extent});
    Cut part = cut;
    part.chunk += u64((side.first + done) / side.chunk_extent) * u64(side.index_stride);
    part.offset += u32(at * stride);
    part.size += u32((length - 1) * stride);
    part.target += done * side.target_stride;
    moves.push_back({length, stride, side.target_stride});
    cut_box(table, axes, part, moves, out);
    moves.pop_back();
  }
}

// gpuarr's own `general` chunks have the header of `planes`.
bool needs_stock(const ChunkLayout& layout, const Coding& coding, const u8* header) {
  if (coding.recipe != Recipe::general) return false;
  if (!splits_into(layout, coding.element_bytes)) return true;
  u8 own[kBloscHeaderBytes];
  std::memcpy(own, header, sizeof own);
  write_blosc_header(coding, own);
  return std::memcmp(own, header, sizeof own);
}

// Serves the cuts of one chunk.
class ChunkReading {
 public:
  ChunkReading(const ChunkTable& table, u64 chunk, bool zeroed, const StockDecoder& decode_stock)
      : table_(table),
        layout_(table.layout),
        chunk_(chunk),
        zeroed_(zeroed),
        decode_stock_(decode_stock),
        scratch_(thread_scratch<ReaderScratch>()),
        head_bytes_(scratch_.head.reserve(layout_.head_bytes())),
        head_(read_head(table, chunk, head_bytes_)),
        stock_(needs_stock(layout_, head_.coding, head_bytes_)) {}

  // Serves the cuts in the next stretch of neighbouring blocks, and returns the first one left.
  const Cut* serve_next(const Cut* first, const Cut* end) {
    const Cut* last = first;
    for (; last != end && last->chunk == chunk_; last++) {
      if (last != first && last->block != last[-1].block) {
        if (last->block != last[-1].block + 1) break;
        if (start(last->block + 1) - start(first->block) > (stock_ ? kStockReadBytes : kReadBytes))
          break;
        if (stock_ && (last->block - first->block) * layout_.block_bytes >= kStockDecodedBytes)
          break;
      }
      if (layout_.block_start(last->block) + last->offset + last->size > head_.filled) {
        throw Damage{chunk_, "the chunk holds fewer rows than the array"};
      }
    }
    if (!stock_ && serve_native(first, last)) return last;
    stock_ = head_.coding.recipe == Recipe::general;  // which may hold any zstd
    if (!stock_ || !serve_stock(first, last)) throw Damage{chunk_, "a block cannot be decoded"};
    return last;
  }

 private:
  u32 start(u32 block) const { return stored_block_start(layout_, head_bytes_, block); }

  // Whether each of a block's streams is stored as all zeros.
  bool is_zero(const u8* block, u32 stored_bytes) const {
    return stored_bytes == head_.coding.streams() * kSizeFieldBytes &&
           std::all_of(block, block + stored_bytes, [](u8 byte) { return !byte; });
  }

  // Reads and checks blocks [first, end), after `headroom` spare bytes.
  u8* fetch(u32 first, u32 end, size_t headroom) {
    const u32 base = start(first), size = start(end) - base;
    u8* const buffer = scratch_.stored.reserve(headroom + std::max(size, kReadBytes));
    read_exactly(table_, chunk_, base, buffer + headroom, size);
    for (u32 block = first; block < end; block++) {
      if (!checksum_holds(table_, chunk_, block, buffer + headroom + start(block) - base,
                          start(block + 1) - start(block),
                          head_bytes_ + layout_.crc_field(block))) {
        throw Damage{chunk_, "a block does not match its checksum"};
      }
    }
    return buffer;
  }

  bool serve_native(const Cut* cut, const Cut* end) {
    const u32 size = layout_.block_bytes, base = start(cut->block);
    const u8* const stored = fetch(cut->block, end[-1].block + 1, 0);
    while (cut != end) {
      const u32 block = cut->block;
      if (zeroed_ && is_zero(stored + start(block) - base, start(block + 1) - start(block))) {
        while (cut != end && cut->block == block) cut++;
        continue;
      }
      const bool in_place = cut->is_whole(size);
      const Upcoming destination = cut->destination(layout_.item_bytes);
      u8* const decoded = in_place ? cut++->target : scratch_.decoded.reserve(size);
      if (!scratch_.decoder.decode(head_.coding, stored + start(block) - base,
                                   start(block + 1) - start(block), decoded, size,
                                   in_place && zeroed_, destination)) {
        return false;
      }
      for (; cut != end && cut->block == block; cut++) {
        cut->take_from(decoded, layout_.item_bytes);
      }
    }
    return true;
  }

  // Presents the blocks to stock Blosc2 as a chunk of their own.
  bool serve_stock(const Cut* cuts, const Cut* end) {
    const u32 size = layout_.block_bytes, first = cuts->block, blocks = end[-1].block + 1 - first;
    const u32 headroom = layout_.start_field(blocks), shift = headroom - start(first);
    u8* const chunk = fetch(first, first + blocks, headroom);
    std::memcpy(chunk, head_bytes_, kBloscHeaderBytes);
    write_chunk_sizes(size, blocks, start(first + blocks) + shift, chunk);
    bool in_place = size_t(end - cuts) == blocks;
    for (u32 i = 0; i < blocks; i++) {
      store_le<4>(chunk + layout_.start_field(i), start(first + i) + shift);
      in_place =
          in_place && cuts[i].is_whole(size) && cuts[i].target - cuts->target == i64(i) * size;
    }
    u8* const decoded = in_place ? cuts->target : scratch_.decoded.reserve(size_t(blocks) * size);
    if (!decode_stock_(chunk, start(first + blocks) + shift, decoded, size_t(blocks) * size))
      return false;
    for (const Cut* cut = cuts; !in_place && cut != end; cut++) {
      cut->take_from(decoded + size_t(cut->block - first) * size, layout_.item_bytes);
    }
    return true;
  }

  const ChunkTable& table_;
  const ChunkLayout& layout_;
  const u64 chunk_;
  const bool zeroed_;
  const StockDecoder& decode_stock_;
  ReaderScratch& scratch_;
  u8* const head_bytes_;
  const Head head_;
  bool stock_;
};

void read_cuts(const ChunkTable& table, std::vector<Cut> cuts, bool zeroed,
               const StockDecoder& decode_stock) {
  const auto earlier = [](const Cut& a, const Cut& b) {
    return a.chunk != b.chunk ? a.chunk < b.chunk : a.block < b.block;
  };
  if (!std::is_sorted(cuts.begin(), cuts.end(), earlier))
    std::sort(cuts.begin(), cuts.end(), earlier);
  const Cut* const end = cuts.data() + cuts.size();
  for (const Cut* cut = cuts.data(); cut != end;) {
    const u64 chunk = cut->chunk;
    ChunkReading reading(table, chunk, zeroed, decode_stock);
    while (cut != end && cut->chunk == chunk) cut = reading.serve_next(cut, end);
  }
}

}  // namespace

Head read_head(const ChunkTable& table, u64 chunk, u8* bytes) {
  const ChunkLayout& layout = table.layout;
  if (chunk >= table.chunks()) throw std::out_of_range("no such chunk");
  read_exactly(table, chunk, 0, bytes, layout.head_bytes());
  const u32 covered = layout.head_crc_field();
  if (!checksum_holds(table, chunk, kHeadBlock, bytes, covered, bytes + covered)) {
    throw Damage{chunk, "the chunk's header does not match its checksum"};
  }
  Head head;
  const bool valid = parse_head(layout, bytes, head);
  const u8* const mark = bytes + layout.mark_field();
  if (load_le<2>(mark) == kChunkMark && mark[2] > kSubsetVersion) throw NewerSubset{mark[2]};
  if (!valid) throw Damage{chunk, "the chunk's header is invalid"};
  return head;
}

void read_ranges(const ChunkTable& table, const Range* ranges, size_t count, u8* out,
                 size_t out_bytes, bool zeroed, const StockDecoder& decode_stock) {
  read_cuts(table, cut_ranges(table, ranges, count, out, out_bytes), zeroed, decode_stock);
}

void read_box(const ChunkTable& table, const std::vector<BoxAxis>& axes, u8* out, bool zeroed,
              const StockDecoder& decode_stock) {
  u64 room = table.layout.chunk_bytes() / table.layout.item_bytes;
  for (const BoxAxis& side : axes) {
    if (side.first < 0 || side.first >> 62 || side.block_extent < 1 || side.chunk_extent < 1 ||
        room % u64(side.chunk_extent)) {
      throw std::invalid_argument("a box does not suit the chunks");
    }
    room /= u64(side.chunk_extent);
  }
  BoxCuts box;
  cut_box(table, axes, {0, 0, 0, table.layout.item_bytes, out}, {}, box);
  read_cuts(table, std::move(box.cuts), zeroed, decode_stock);
}

}  // namespace gpuarr
