#pragma once

#include <atomic>

namespace headrace::detail {

/// Orders all earlier loads and stores before all later ones, also as another process sees them.
inline void full_fence() noexcept {
#if defined(__x86_64__)
  // Cheaper than MFENCE, and accepted by ThreadSanitizer, unlike the standard fence.
  asm volatile("lock; orl $0, -4(%%rsp)" ::: "memory", "cc");
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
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
