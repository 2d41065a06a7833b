#include "conformance/harness/allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "support/process.hpp"

// NOLINTBEGIN: replacing the allocator takes a global, malloc, and names that are the runtime's
namespace {
std::atomic<std::size_t> count{0};
}

std::size_t test::allocations() { return count.load(); }

#ifdef HEADRACE_SANITIZED

// Replacing operator new would switch off some of the sanitizer's checks.
extern "C" void __sanitizer_malloc_hook(const volatile void*, std::size_t) { ++count; }

#else

// The array and nothrow forms call these.
void* operator new(std::size_t size, std::align_val_t alignment) {
  ++count;
  void* memory = nullptr;
  const std::size_t boundary = std::max(static_cast<std::size_t>(alignment), sizeof(void*));
  if (::posix_memalign(&memory, boundary, std::max(size, std::size_t{1})) != 0) throw std::bad_alloc{};
  return memory;
}

void* operator new(std::size_t size) {
  return operator new(size, std::align_val_t{alignof(std::max_align_t)});
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

#endif
// NOLINTEND
