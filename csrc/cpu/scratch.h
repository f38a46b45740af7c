// Working memory that is reused between calls and never zeroed.
#pragma once

#include <cstddef>
#include <memory>

#include "../format/base.h"

namespace gpuarr {

class Buffer {
 public:
  // The contents are lost if it has to grow.
  u8* reserve(size_t size) {
    if (size > capacity_) {
      bytes_.reset(new u8[size]);
      capacity_ = size;
    }
    return bytes_.get();
  }

 private:
  std::unique_ptr<u8[]> bytes_;
  size_t capacity_ = 0;
};

// One T for each thread, made on first use and freed when the thread ends.
template <class T>
T& thread_scratch() {
  thread_local const std::unique_ptr<T> scratch(new T);
  return *scratch;
}

}  // namespace gpuarr
