#pragma once

#include <cstdio>
#include <cstdlib>

// HEADRACE_ASSERT states an invariant of the library's own. It never judges a peer's or a user's input, which
// gets an error instead. The checks run only where HEADRACE_ASSERTIONS is defined. No class changes its
// layout with that macro, so files that differ in it can be linked together.
#ifdef HEADRACE_ASSERTIONS
#define HEADRACE_ASSERT(condition, message) \
  ((condition) ? void() : ::headrace::detail::assertion_failed(message, #condition, __FILE__, __LINE__))
#else
#define HEADRACE_ASSERT(condition, message) static_cast<void>(false && (condition))
#endif

namespace headrace::detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void assertion_failed(const char* message,
                                                                    const char* condition, const char* file,
                                                                    int line) noexcept {
  std::fprintf(stderr, "headrace: assertion failed: %s\n  %s\n  at %s:%d\n", message, condition, file, line);
  std::abort();
}

}  // namespace headrace::detail
