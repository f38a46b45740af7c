// Gathers rows of different lengths into a padded batch.
#pragma once

#include <cstddef>
#include <cstring>
#include <stdexcept>

#include "../format/base.h"

namespace gpuarr {

struct Span {
  i64 start;
  i64 size;
};

// Each span of `source` opens one equal share of `out`, and `pad` fills the rest. Whole-row copies
// and fills need not read the memory that they overwrite, as NumPy's item-sized ones do.
inline void pad_rows(const u8* source, size_t source_bytes, const Span* spans, size_t count, u8 pad,
                     u8* out, size_t out_bytes) {
  const size_t share = count ? out_bytes / count : 0;
  for (const Span* span = spans; span != spans + count; span++, out += share) {
    const size_t start = size_t(span->start), size = size_t(span->size);
    if (size > share || start > source_bytes || size > source_bytes - start) {
      throw std::out_of_range("a row lies outside the source or the batch");
    }
    if (size) std::memcpy(out, source + start, size);
    if (size < share) std::memset(out + size, pad, share - size);
  }
}

}  // namespace gpuarr
