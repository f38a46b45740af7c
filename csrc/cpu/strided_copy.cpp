#include "strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "walk.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace gpuarr {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kVectorBytes = 16;
constexpr size_t kLongestSide = 128;
constexpr i64 kStretchItems = 512;
constexpr size_t kRunStep = 2 * kVectorBytes, kShortRunBytes = 2048;
constexpr size_t kAheadBytes = 4096;

// A tile goes across the target's fastest axes and down the source's. It fits in the first cache.
constexpr size_t tile_side(size_t item_bytes) {
  return item_bytes == 1 ? kLongestSide : item_bytes <= 4 ? 64 : 32;
}

using Axes = std::vector<CopyAxis>;

// The offsets along one side of a tile.
struct Side {
  size_t count;
  bool last, source_unbroken, target_unbroken;
  i64 source[kLongestSide], target[kLongestSide];
};

// Cuts a walk into sides, round and round. Each stays valid while one more is cut.
class Sides {
 public:
  Sides(const Axes& axes, size_t item_bytes) : walk_(axes), item_bytes_(item_bytes) {}

  const Side* next() {
    if (cut_ == 1 && sides_[0].last) return sides_;
    Side& side = sides_[cut_++ % 2];
    size_t count = 0;
    bool more = true;
    while (more && count < tile_side(item_bytes_)) {
      count += walk_.take(tile_side(item_bytes_) - count, side.source + count, side.target + count);
      more = walk_.step();
    }
    side.count = count, side.last = !more;
    side.source_unbroken = unbroken(side.source, count);
    side.target_unbroken = unbroken(side.target, count);
    return &side;
  }

 private:
  bool unbroken(const i64* offsets, size_t count) const {
    i64 gaps = 0;
    for (size_t i = 1; i < count; i++) gaps |= offsets[i] - offsets[i - 1] - i64(item_bytes_);
    return !gaps;
  }

  Walk walk_;
  const size_t item_bytes_;
  size_t cut_ = 0;
  Side sides_[2];
};

struct Tile {
  const Side *down, *across;
};

// `Item` is 0 where only `item_bytes` says it.
template <size_t Item>
void copy_items(const u8* source, u8* target, const Side& down, const Side& across,
                size_t item_bytes) {
  const bool tall = down.count > across.count;
  const Side &outer = tall ? across : down, &inner = tall ? down : across;
  for (size_t i = 0, count = inner.count; i < outer.count; i++) {
    const u8* const from = source + outer.source[i];
    u8* const to = target + outer.target[i];
    for (size_t j = 0; j < count; j++) {
      std::memcpy(to + inner.target[j], from + inner.source[j], Item ? Item : item_bytes);
    }
  }
}

#if defined(__SSE2__)
using Vector = __m128i;

template <size_t Item>
void interleave(Vector a, Vector b, Vector& low, Vector& high) {
  if (Item == 1) low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
  if (Item == 2) low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
  if (Item == 4) low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
  if (Item == 8) low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
}
#else
struct Vector {
  u8 bytes[kVectorBytes];
};

template <size_t Item>
void interleave(Vector a, Vector b, Vector& low, Vector& high) {
  u8 both[2 * kVectorBytes];
  for (size_t at = 0; at < kVectorBytes; at += Item) {
    std::memcpy(both + 2 * at, a.bytes + at, Item);
    std::memcpy(both + 2 * at + Item, b.bytes + at, Item);
  }
  std::memcpy(&low, both, kVectorBytes);
  std::memcpy(&high, both + kVectorBytes, kVectorBytes);
}
#endif

// Transposes a square of one vector a side, as a perfect shuffle for each bit of an index.
template <size_t Item>
void transpose_square(const u8* source, const i64* columns, u8* out, size_t pitch) {
  constexpr size_t kSide = kVectorBytes / Item;
  Vector vectors[kSide], shuffled[kSide];
#pragma GCC unroll 16
  for (size_t i = 0; i < kSide; i++) std::memcpy(&vectors[i], source + columns[i], kVectorBytes);
#pragma GCC unroll 4
  for (size_t round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kSide / 2; i++) {
      interleave<Item>(vectors[i], vectors[i + kSide / 2], shuffled[2 * i], shuffled[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kSide; i++) vectors[i] = shuffled[i];
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kSide; i++) std::memcpy(out + i * pitch, &vectors[i], kVectorBytes);
}

void prefetch(const u8* start, size_t size) {
  for (size_t at = 0; at < size; at += kLineBytes) __builtin_prefetch(start + at, 0, 2);
  __builtin_prefetch(start + size - 1, 0, 2);
}

// Strides that are powers of two put a tile's lines in one cache set. Going through a buffer lets
// each line be finished before the next is touched. Hardware does not prefetch such strides, so
// this asks for the lines of the `next` tile as it goes.
template <size_t Item>
void transpose_tile(const u8* source, u8* target, const Tile tile, const Tile next) {
  constexpr size_t kSquare = kVectorBytes / Item, kPitch = tile_side(Item) * Item;
  alignas(kLineBytes) u8 buffer[tile_side(Item) * kPitch];
  const size_t rows = tile.down->count, columns = tile.across->count;
  const u8* const from = source + tile.down->source[0];
  // A last square that would stick out overlaps the one before it instead.
  for (size_t c = 0; c < columns; c += kSquare) {
    for (size_t i = c; i < std::min(c + kSquare, next.across->count); i++) {
      prefetch(source + next.down->source[0] + next.across->source[i], next.down->count * Item);
    }
    const size_t column = std::min(c, columns - kSquare);
    for (size_t r = 0; r < rows; r += kSquare) {
      const size_t row = std::min(r, rows - kSquare);
      transpose_square<Item>(from + row * Item, tile.across->source + column,
                             buffer + row * kPitch + column * Item, kPitch);
    }
  }
  for (size_t row = 0; row < rows; row++) {
    if (row < next.down->count) {
      prefetch(target + next.across->target[0] + next.down->target[row], next.across->count * Item);
    }
    u8* const to = target + tile.across->target[0] + tile.down->target[row];
    for (size_t at = 0; at < columns * Item; at += kVectorBytes) {
      const size_t start = std::min(at, columns * Item - kVectorBytes);
      std::memcpy(to + start, buffer + row * kPitch + start, kVectorBytes);
    }
  }
}

template <size_t Item>
void copy_tile(const u8* source, u8* target, Tile tile, Tile next, size_t item_bytes) {
  if constexpr (Item == 1 || Item == 2 || Item == 4 || Item == 8) {
    if (tile.down->source_unbroken && tile.across->target_unbroken &&
        std::min(tile.down->count, tile.across->count) * Item >= kVectorBytes) {
      return transpose_tile<Item>(source, target, tile, next);
    }
  }
  copy_items<Item>(source, target, *tile.down, *tile.across, item_bytes);
}

template <size_t Item>
void copy_tiles(const u8* source, u8* target, const Axes& down_axes, const Axes& across_axes,
                size_t item_bytes) {
  Sides downs(down_axes, item_bytes), acrosses(across_axes, item_bytes);
  Tile tile = {downs.next(), acrosses.next()};
  while (!(tile.down->last && tile.across->last)) {
    const Tile next = {tile.across->last ? downs.next() : tile.down, acrosses.next()};
    copy_tile<Item>(source, target, tile, next, item_bytes);
    tile = next;
  }
  copy_tile<Item>(source, target, tile, tile, item_bytes);
}

// For layouts too narrow to have tiles, as with colour channels: stretches of one long axis, each
// for every position on a short one.
template <size_t Item>
void copy_stretches(const u8* source, u8* target, const CopyAxis along, const CopyAxis beside,
                    const Axes& outer, size_t item_bytes) {
  const i64 stretch = beside.length > 1 ? kStretchItems : along.length;
  Walk walk(outer);
  do {
    for (i64 first = 0; first < along.length; first += stretch) {
      for (i64 i = 0; i < beside.length; i++) {
        const u8* from = source + walk.source + i * beside.source_stride;
        u8* to = target + walk.target + i * beside.target_stride;
#pragma GCC unroll 4
        for (i64 at = first, end = std::min(along.length, first + stretch); at < end; at++) {
          std::memcpy(to + at * along.target_stride, from + at * along.source_stride,
                      Item ? Item : item_bytes);
        }
      }
    }
  } while (walk.step());
}

// Copies `count` runs, and asks for as many from `later` on. A run takes `Steps` steps of
// kRunStep, the last of which overlaps the one before. 0 stands for any number.
template <size_t Steps>
void copy_runs(const u8* from, u8* to, const CopyAxis rows, i64 count, size_t size, const u8* later,
               i64 later_stride) {
  const size_t steps = Steps ? Steps : divide_up(size, kRunStep);
  for (; count--; from += rows.source_stride, to += rows.target_stride, later += later_stride) {
#pragma GCC unroll 8
    for (size_t at = 0; at < (steps - 1) * kRunStep; at += kRunStep) {
      if (at % kLineBytes == 0) __builtin_prefetch(later + at, 0, 2);
      std::memcpy(to + at, from + at, kRunStep);
    }
    __builtin_prefetch(later + size - 1, 0, 2);
    std::memcpy(to + size - kRunStep, from + size - kRunStep, kRunStep);
  }
}

// Runs of at least kRunStep bytes, as the rows of a box are. They end before hardware would learn
// to prefetch them, so this asks for later ones as it goes, on the side that has the wider gaps.
void copy_short_runs(const u8* source, u8* target, const Axes& axes, size_t size) {
  constexpr decltype(&copy_runs<0>) kBySteps[] = {copy_runs<0>, copy_runs<1>, copy_runs<2>,
                                                  copy_runs<3>, copy_runs<4>, copy_runs<5>,
                                                  copy_runs<6>, copy_runs<7>, copy_runs<8>};
  const size_t steps = divide_up(size, kRunStep);
  const auto copy = kBySteps[steps < std::size(kBySteps) ? steps : 0];
  const CopyAxis rows = axes[0];
  const bool gathers = std::abs(rows.source_stride) > std::abs(rows.target_stride);
  const i64 stride = gathers ? rows.source_stride : rows.target_stride;
  const i64 ahead = std::min(rows.length, i64(kAheadBytes / size)), before = rows.length - ahead;
  const Axes outer(axes.begin() + 1, axes.end());
  Walk walk(outer);
  for (bool more = true; more;) {
    const u8* const from = source + walk.source;
    u8* const to = target + walk.target;
    copy(from, to, rows, before, size, (gathers ? from : to) + ahead * stride, stride);
    more = walk.step();
    copy(from + before * rows.source_stride, to + before * rows.target_stride, rows, ahead, size,
         gathers ? source + walk.source : target + walk.target, stride);
  }
}

// Puts the target's fastest axis first, and joins axes that are one on both sides.
Axes simplified(Axes axes) {
  std::sort(axes.begin(), axes.end(), [](const CopyAxis& a, const CopyAxis& b) {
    return std::abs(a.target_stride) < std::abs(b.target_stride);
  });
  Axes joined;
  for (const CopyAxis& axis : axes) {
    if (axis.length == 1) continue;
    CopyAxis* const inner = joined.empty() ? nullptr : &joined.back();
    if (inner && axis.source_stride == inner->length * inner->source_stride &&
        axis.target_stride == inner->length * inner->target_stride) {
      inner->length *= axis.length;
    } else {
      joined.push_back(axis);
    }
  }
  return joined;
}

// Takes out the source's fastest axes, as far as they are faster than all that the target needs.
Axes take_source_axes(Axes& axes, size_t side) {
  const auto slower = [](const CopyAxis& a, const CopyAxis& b) {
    return u64(std::abs(a.source_stride)) - 1 < u64(std::abs(b.source_stride)) - 1;  // 0 is last
  };
  Axes taken;
  for (i64 covered = 1; covered < i64(side) && axes.size() > 1;) {
    const auto fastest = std::min_element(axes.begin(), axes.end(), slower);
    if (fastest == axes.begin()) break;
    covered *= fastest->length;
    taken.push_back(*fastest);
    axes.erase(fastest);
  }
  return taken;
}

i64 count(const Axes& axes) {
  i64 product = 1;
  for (const CopyAxis& axis : axes) product *= axis.length;
  return product;
}

template <size_t Item>
void copy_axes(const u8* source, u8* target, Axes across, size_t item_bytes) {
  constexpr i64 kNarrow = 8;
  const Axes down = take_source_axes(across, tile_side(item_bytes));
  const bool breaks =
      across.size() < 2 || across[1].target_stride != across[0].length * across[0].target_stride;
  if (count(down) >= kNarrow && (across[0].length >= kNarrow || !breaks)) {
    return copy_tiles<Item>(source, target, down, across, item_bytes);
  }
  Axes axes = across;
  axes.insert(axes.begin() + 1, down.begin(), down.end());
  const bool alone = axes.size() < 2 || (down.empty() && axes[0].length >= kNarrow);
  if (alone) axes.insert(axes.begin() + 1, {1, 0, 0});
  if (axes[0].length < axes[1].length) std::swap(axes[0], axes[1]);
  copy_stretches<Item>(source, target, axes[0], axes[1], {axes.begin() + 2, axes.end()},
                       item_bytes);
}

}  // namespace

void copy_strided(const u8* source, u8* target, Axes axes, size_t item_bytes) {
  for (const CopyAxis& axis : axes) {
    if (!axis.length) return;
  }
  axes = simplified(axes);
  if (!axes.empty() && axes[0].source_stride == i64(item_bytes) &&
      axes[0].target_stride == i64(item_bytes)) {
    item_bytes *= size_t(axes[0].length);
    axes.erase(axes.begin());
  }
  const auto faster = [](const CopyAxis& a, const CopyAxis& b) {
    return std::abs(a.source_stride) < std::abs(b.source_stride);
  };
  const size_t shortest = std::is_sorted(axes.begin(), axes.end(), faster) ? kRunStep : kLineBytes;
  if (item_bytes >= shortest && item_bytes <= kShortRunBytes && !axes.empty()) {
    return copy_short_runs(source, target, axes, item_bytes);
  }
  if (item_bytes >= kLineBytes || axes.empty()) {
    Walk walk(axes);
    do std::memcpy(target + walk.target, source + walk.source, item_bytes);
    while (walk.step());
    return;
  }
  switch (item_bytes) {
    case 1: return copy_axes<1>(source, target, axes, item_bytes);
    case 2: return copy_axes<2>(source, target, axes, item_bytes);
    case 3: return copy_axes<3>(source, target, axes, item_bytes);
    case 4: return copy_axes<4>(source, target, axes, item_bytes);
    case 8: return copy_axes<8>(source, target, axes, item_bytes);
    case 16: return copy_axes<16>(source, target, axes, item_bytes);
    default: return copy_axes<0>(source, target, axes, item_bytes);
  }
}

}  // namespace gpuarr
