#pragma once

#include <sys/random.h>

#include <array>
#include <cerrno>
#include <cstdint>

#include "headrace/core/error.hpp"

namespace headrace::detail {

/// A peer cannot guess this value.
using Secret = std::array<std::uint64_t, 2>;

inline Secret make_secret() {
  Secret secret{};
  while (::getrandom(secret.data(), sizeof secret, 0) != static_cast<ssize_t>(sizeof secret)) {
    if (errno != EINTR) throw system_failure("cannot get random bytes");
  }
  return secret;
}

/// Takes the same time wherever the two differ.
inline bool same_secret(const Secret& left, const Secret& right) noexcept {
  return ((left[0] ^ right[0]) | (left[1] ^ right[1])) == 0;
}

}  // namespace headrace::detail
