#pragma once

#include <atomic>
#include <cstddef>

namespace headrace::detail {

/// Orders all earlier loads and stores before all later ones, also as another process sees them.
inline void full_fence() noexcept {
#if defined(__x86_64__)
  // This is cheaper than MFENCE, and ThreadSanitizer accepts it, unlike the standard fence.
  asm volatile("lock; orl $0, -4(%%rsp)" ::: "memory", "cc");
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

/// Starts to take a cache line from whichever core has it.
inline void prefetch_to_write(const std::byte* line) noexcept {
#if defined(__x86_64__)
  // The builtin asks only to read unless the target is named, and every x86-64 accepts this.
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// Lets the core's other hardware thread run during a spin.
inline void relax() noexcept {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace headrace::detail
