#include "padding.h"

#include <cstring>
#include <stdexcept>

namespace gpuarr {

void pad_rows(const u8* source, size_t source_bytes, const Spans& spans, u8 pad, u8* out,
              size_t out_bytes) {
  if (!spans.count || !spans.step_bytes) return;
  const size_t share = out_bytes / spans.count, step = spans.step_bytes;
  const size_t steps = source_bytes / step, longest = share / step;
  for (size_t row = 0; row < spans.count; row++, out += share) {
    const size_t start = size_t(spans.starts[row]), length = size_t(spans.lengths[row]);
    if (length > longest || start > steps || length > steps - start) {
      throw std::out_of_range("a row lies outside the source or the batch");
    }
    if (length) std::memcpy(out, source + start * step, length * step);
    if (share) std::memset(out + length * step, pad, share - length * step);
  }
}

}  // namespace gpuarr
