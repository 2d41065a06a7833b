#pragma once

#include <exception>
#include <new>

#include "headrace/core/limits.hpp"

namespace headrace::detail {

/// Names the limit under which the heap ran out. Its text is a literal, since there is no room for another.
class HeapFailure : public std::bad_alloc {
 public:
  [[nodiscard]] const char* what() const noexcept override { return text_; }

 private:
  static const char* describe() noexcept {
    const bool limits_addresses = resource_limit(RLIMIT_AS) != no_limit;
    const bool limits_data = resource_limit(RLIMIT_DATA) != no_limit;
    if (limits_addresses && limits_data) return "out of memory; raise `ulimit -v` or `ulimit -d`";
    if (limits_addresses) return "out of memory; raise the limit on address space with `ulimit -v`";
    if (limits_data) return "out of memory; raise the limit on private memory with `ulimit -d`";
    return "out of memory";
  }

  const char* text_ = describe();
};

/// Gives the exception that is being handled, or a `HeapFailure` in place of a `std::bad_alloc`.
inline std::exception_ptr current_failure() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return std::make_exception_ptr(HeapFailure{});
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace headrace::detail
