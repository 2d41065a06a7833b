#pragma once

#include <string>

#include "headrace/core/error.hpp"

namespace headrace::detail {

/// This says why a piece that has no region is never registered.
inline constexpr const char* raw_span_reason = "it is a raw span; use a node's Buffer, or adopt it";

/// Holds a device's registration of a region for a `RegionCache`, or the reason why it has none.
template <class Handle>
class Registration {
 public:
  Handle handle;
  std::string reason;

  /// Without a handle, asks `make` for one, which throws `Error` to say why not. A limit that was reached may
  /// have room later, but a refusal is slow, so it asks at the first use and at every 64th after that.
  template <class Make>
  void ensure(Make make) {
    if (handle) return;
    const bool retry_due = misses_ % 64 == 0;
    ++misses_;
    if (!retry_due) return;
    try {
      handle = make();
    } catch (const Error& error) {
      reason = error.what();
    }
  }

 private:
  unsigned misses_ = 0;
};

}  // namespace headrace::detail
