#pragma once

#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "headrace/auth/key_text.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/key.hpp"
#include "headrace/core/linkage.hpp"
#include "headrace/core/text.hpp"

// These are the definitions of the calls in auth.hpp. With HEADRACE_SEPARATE_COMPILATION only the library's
// own file reads them, and OpenSSL's headers.
namespace headrace {
namespace detail {

/// Signs with HMAC-SHA-256, truncated to 128 bits.
class HmacSigner final : public Signer {
 public:
  HmacSigner(std::string_view text, const std::string& source) { key_.assign(text, source); }

  [[nodiscard]] Secret sign(ConstBytes message) const override {
    std::array<std::byte, EVP_MAX_MD_SIZE> code{};
    if (::HMAC(::EVP_sha256(), key_.bytes.data(), static_cast<int>(key_.size),
               reinterpret_cast<const unsigned char*>(message.data()), message.size(),
               reinterpret_cast<unsigned char*>(code.data()), nullptr) == nullptr) {
      throw Error{Errc::wrong_key, "OpenSSL cannot compute HMAC-SHA-256 here; check its configuration"};
    }
    return load<Secret>(code.data());
  }

 private:
  KeyText key_;
};

inline Key key_from(std::string_view text, const std::string& source) {
  return Internals::make<Key>(std::make_shared<const HmacSigner>(text, source));
}

}  // namespace detail

[[nodiscard]] HEADRACE_CALL Key make_key(std::string_view text) { return detail::key_from(text, "the key"); }

[[nodiscard]] HEADRACE_CALL Key read_key(const std::string& path) {
  const std::string source = "the key file " + detail::in_quotes(path);
  // The file is opened outside `Fd::open`, whose lock must not be held while a named pipe waits for its
  // writer.
  const int opened = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (const int number = errno; opened < 0) throw detail::system_failure("cannot open " + source, number);
  const auto file = detail::Fd::open([&] { return opened; });
  detail::KeyText text;
  while (text.size < text.bytes.size()) {
    const ssize_t count = ::read(file.get(), &text.bytes[text.size], text.bytes.size() - text.size);
    if (count == 0) break;
    if (count > 0) text.size += static_cast<std::size_t>(count);
    if (const int number = errno; count < 0 && number != EINTR)
      throw detail::system_failure("cannot read " + source, number);
  }
  return detail::key_from(text.view(), source);
}

}  // namespace headrace
