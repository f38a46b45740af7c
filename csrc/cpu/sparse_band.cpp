#include "sparse_band.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "walk.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace gpuarr {
namespace {

constexpr u32 kSpanItems = 16;  // tested at once
constexpr size_t kAheadBytes = 4096;

template <class Item>
Item item_at(const u8* data, size_t index) {
  Item item;
  std::memcpy(&item, data + index * sizeof item, sizeof item);
  return item;
}

#if defined(__SSE2__)
// A byte for each of a span's items. Saturation keeps what is not zero from becoming so.
template <size_t Size>
__m128i narrowed(const u8* data) {
  if constexpr (Size == 1)
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
  else
    return _mm_packs_epi16(narrowed<Size / 2>(data), narrowed<Size / 2>(data + 8 * Size));
}

template <class Item>
u64 mark_nonzeros(const u8* span) {
  const __m128i zeros = _mm_cmpeq_epi8(narrowed<sizeof(Item)>(span), _mm_setzero_si128());
  return u16(~_mm_movemask_epi8(zeros));
}
#else
template <class Item>
u64 mark_nonzeros(const u8* span) {
  u64 any = 0, marks = 0;
  for (size_t i = 0; i < kSpanItems * sizeof(Item) / sizeof any; i++) any |= item_at<u64>(span, i);
  for (u32 i = 0; any && i < kSpanItems; i++) marks |= u64(item_at<Item>(span, i) != 0) << i;
  return marks;
}
#endif

}  // namespace

bool SparseBand::add_page(List& list) {
  if (size_t(end_ - free_) < page_bytes()) return false;
  list.pages.push_back(list.next = free_);
  list.end = free_ += page_bytes();
  return true;
}

template <class Item>
bool SparseBand::collect_items(const u8* source, const CopyAxis down, const u32 extent,
                               const std::vector<CopyAxis>& across) {
  const size_t rows = size_t(down.length);
  const u32 row_bytes = u32(down.target_stride);
  const auto add = [&](u32 row, u32 column_place, const u8* item) {
    List& list = lists_[row / extent];
    if (list.next == list.end && !add_page(list)) return false;
    u8* const entry = std::exchange(list.next, list.next + sizeof(u32) + sizeof(Item));
    store_le<4>(entry, column_place + row % extent * row_bytes);
    std::memcpy(entry + sizeof(u32), item, sizeof(Item));
    return true;
  };
  // Hardware does not prefetch from one column to the next.
  Walk walk(across), ahead(across);
  for (size_t bytes = 0; bytes < kAheadBytes; bytes += rows * sizeof(Item)) ahead.step();
  do {
    const u8 *const column = source + walk.source, *const later = source + ahead.source;
    const auto marks_from = [&](size_t row) {
      for (size_t at = 0; at < kSpanItems * sizeof(Item); at += 64)
        __builtin_prefetch(later + row * sizeof(Item) + at, 0, 2);
      return mark_nonzeros<Item>(column + row * sizeof(Item));
    };
    for (size_t first = 0; first < rows; first += 64) {
      u64 marks = 0;
      if (first + 64 <= rows) {
        for (size_t i = 0; i < 64; i += kSpanItems) marks |= marks_from(first + i) << i;
      } else {  // a last span that would stick out overlaps the one before it instead
        for (size_t row = first; row < rows; row += kSpanItems) {
          const size_t start = std::min(row, rows - kSpanItems);
          marks |= marks_from(start) >> (row - start) << (row - first);
        }
      }
      for (; marks; marks &= marks - 1) {
        const size_t row = first + size_t(__builtin_ctzll(marks));
        if (!add(u32(row), u32(walk.target), column + row * sizeof(Item))) return false;
      }
    }
    __builtin_prefetch(later + rows * sizeof(Item) - 1, 0, 2);
    ahead.step();
  } while (walk.step());
  return true;
}

bool SparseBand::collect(const u8* source, CopyAxis down, i64 extent,
                         std::vector<CopyAxis> across) {
  if (down.length < kSpanItems || down.length >> 31) return false;
  std::sort(across.begin(), across.end(), [](const CopyAxis& a, const CopyAxis& b) {
    return std::abs(a.source_stride) < std::abs(b.source_stride);
  });
  lists_.resize(size_t(divide_up(down.length, extent)));
  switch (item_bytes_) {
    case 1: return collect_items<u8>(source, down, u32(extent), across);
    case 2: return collect_items<u16>(source, down, u32(extent), across);
    case 4: return collect_items<u32>(source, down, u32(extent), across);
    default: return collect_items<u64>(source, down, u32(extent), across);
  }
}

template <class Item>
void SparseBand::scatter_items(const List& list, u8* target, const Item mask) const {
  for (const u8* entry : list.pages) {
    const u8* const end = entry == list.pages.back() ? list.next : entry + page_bytes();
    for (; entry != end; entry += sizeof(u32) + sizeof(Item)) {
      const Item item = item_at<Item>(entry + sizeof(u32), 0) & mask;
      std::memcpy(target + load32(entry), &item, sizeof item);
    }
  }
}

void SparseBand::scatter(size_t chunk, u8* target, u64 mask) const {
  switch (item_bytes_) {
    case 1: return scatter_items(lists_[chunk], target, u8(mask));
    case 2: return scatter_items(lists_[chunk], target, u16(mask));
    case 4: return scatter_items(lists_[chunk], target, u32(mask));
    default: return scatter_items(lists_[chunk], target, mask);
  }
}

}  // namespace gpuarr
