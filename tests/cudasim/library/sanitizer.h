// AddressSanitizer hooks. They are weak, so one build serves processes with and without it.
#pragma once

#include <cstddef>

extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
}

namespace cudasim {

// What fresh device, pinned and shared memory holds.
constexpr unsigned char kPoisonByte = 0xCD;

inline void add_red_zone(const void* start, size_t size) {
  if (__asan_poison_memory_region) __asan_poison_memory_region(start, size);
}

inline void remove_red_zone(const void* start, size_t size) {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(start, size);
}

}  // namespace cudasim
