#pragma once

#include <memory>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/internals.hpp"
#include "headrace/core/random.hpp"

namespace headrace {
namespace detail {

/// Signs messages with a key. The interface keeps OpenSSL inside `auth.hpp`. Any thread may use it.
class Signer {
 public:
  virtual ~Signer() = default;
  /// Throws `Error` if the signature cannot be computed.
  [[nodiscard]] virtual Secret sign(ConstBytes message) const = 0;
};

}  // namespace detail

/// Holds a shared key, or none. `<headrace/auth.hpp>` makes one. Copies are cheap, and any thread may use
/// them.
class Key {
 public:
  Key() = default;

  explicit operator bool() const noexcept { return impl_ != nullptr; }

 private:
  friend detail::Internals;

  explicit Key(std::shared_ptr<const detail::Signer> signer) noexcept : impl_{std::move(signer)} {}

  std::shared_ptr<const detail::Signer> impl_;
};

}  // namespace headrace
