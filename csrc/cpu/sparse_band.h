// Holds a band of a mostly zero array as each chunk's non-zero items.
//
// A band that is gathered in full is only as tall as memory allows, and so takes a cache line or
// two from each column of a Fortran-order matrix. This one can be tall enough to read long runs.
#pragma once

#include <cstddef>
#include <vector>

#include "strided_copy.h"

namespace gpuarr {

class SparseBand {
 public:
  SparseBand(u8* workspace, size_t workspace_bytes, u32 item_bytes)
      : free_(workspace), end_(workspace + workspace_bytes), item_bytes_(item_bytes) {}

  static bool takes(u32 item_bytes) { return item_bytes <= 8 && !(item_bytes & (item_bytes - 1)); }

  // The source is unbroken along `down`, where a chunk is `extent` long. Target strides are those
  // within a chunk. False if the workspace is too small.
  bool collect(const u8* source, CopyAxis down, i64 extent, std::vector<CopyAxis> across);

  // Puts a chunk's non-zero items into zeros, or takes them out again.
  void fill(size_t chunk, u8* target) const { scatter(chunk, target, ~u64(0)); }
  void clear(size_t chunk, u8* target) const { scatter(chunk, target, 0); }

 private:
  // Pages of entries: an item's place in its chunk as a u32, and the item.
  struct List {
    u8 *next = nullptr, *end = nullptr;
    std::vector<const u8*> pages;
  };

  template <class Item>
  bool collect_items(const u8* source, CopyAxis down, u32 extent,
                     const std::vector<CopyAxis>& across);
  template <class Item>
  void scatter_items(const List& list, u8* target, Item mask) const;
  void scatter(size_t chunk, u8* target, u64 mask) const;
  bool add_page(List& list);
  size_t page_bytes() const { return 256 * (sizeof(u32) + item_bytes_); }

  u8* free_;
  u8* const end_;
  const u32 item_bytes_;
  std::vector<List> lists_;
};

}  // namespace gpuarr
