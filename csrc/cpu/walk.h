// Steps through all positions of some axes, the first one fastest.
#pragma once

#include <algorithm>
#include <vector>

#include "strided_copy.h"

namespace gpuarr {

class Walk {
 public:
  explicit Walk(const std::vector<CopyAxis>& axes) : axes_(axes), at_(axes.size()) {}

  i64 source = 0, target = 0;

  // False when that was the last position. The walk is then at its start again.
  bool step() {
    for (size_t i = 0; i < axes_.size(); i++) {
      const CopyAxis& axis = axes_[i];
      source += axis.source_stride, target += axis.target_stride;
      if (++at_[i] < axis.length) return true;
      source -= axis.length * axis.source_stride, target -= axis.length * axis.target_stride;
      at_[i] = 0;
    }
    return false;
  }

  // Lists up to `most` positions along the first axis, from this one on, and stays on the last.
  size_t take(size_t most, i64* sources, i64* targets) {
    const CopyAxis axis = axes_[0];
    const i64 count = std::min(i64(most), axis.length - at_[0]), from = source, to = target;
    for (i64 i = 0; i < count; i++) {
      sources[i] = from + i * axis.source_stride, targets[i] = to + i * axis.target_stride;
    }
    source = sources[count - 1], target = targets[count - 1], at_[0] += count - 1;
    return size_t(count);
  }

 private:
  const std::vector<CopyAxis>& axes_;
  std::vector<i64> at_;
};

}  // namespace gpuarr
