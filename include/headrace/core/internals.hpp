#pragma once

#include <utility>

namespace headrace::detail {

/// Public classes befriend this, so that the library can reach their private constructors and their `impl_`.
struct Internals {
  template <class T, class... Arguments>
  static T make(Arguments&&... arguments) {
    return T{std::forward<Arguments>(arguments)...};
  }

  template <class T>
  static auto& of(T& object) noexcept {
    return object.impl_;
  }
};

}  // namespace headrace::detail
