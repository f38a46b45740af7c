// Gathers rows of different lengths into a padded batch.
#pragma once

#include <cstddef>

#include "../format/base.h"

namespace gpuarr {

// Rows of `source`, in steps of `step_bytes`.
struct Spans {
  const i64 *starts, *lengths;
  size_t count;
  size_t step_bytes;
};

// Each span opens one equal share of `out`, and `pad` fills the rest. Whole-row copies and fills
// need not read the memory that they overwrite, as NumPy's item-sized ones do.
void pad_rows(const u8* source, size_t source_bytes, const Spans& spans, u8 pad, u8* out,
              size_t out_bytes);

}  // namespace gpuarr
