#pragma once

#include <memory>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/internals.hpp"
#include "headrace/core/random.hpp"

namespace headrace {
namespace detail {

/// A key's one use, behind which `auth.hpp` keeps OpenSSL. Any thread.
class Signer {
 public:
  virtual ~Signer() = default;
  /// Throws.
  [[nodiscard]] virtual Secret sign(ConstBytes message) const = 0;
};

}  // namespace detail

/// A shared key, or none. `<headrace/auth.hpp>` makes one. Copies are cheap, and any thread may use them.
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
