#pragma once

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/key.hpp"
#include "headrace/core/linkage.hpp"
#include "headrace/core/text.hpp"

// These are the definitions of the calls in auth.hpp. With HEADRACE_SEPARATE_COMPILATION only the library's
// own file reads them, and OpenSSL's headers.
namespace headrace {
namespace detail {

/// Holds a key's bytes, and wipes them when it is destroyed.
struct KeyText {
  static constexpr std::size_t min_size = 16;
  static constexpr std::size_t max_size = 4096;

  KeyText() = default;
  KeyText(const KeyText&) = delete;
  KeyText& operator=(const KeyText&) = delete;
  ~KeyText() { ::OPENSSL_cleanse(bytes.data(), bytes.size()); }

  /// There is room for a line end, and for one more byte, which shows that the key is too long.
  std::array<char, max_size + 3> bytes{};
  std::size_t size = 0;
};

/// Signs with HMAC-SHA-256, truncated to 128 bits.
class HmacSigner final : public Signer {
 public:
  /// `source` names the key in errors, which never quote it.
  HmacSigner(std::string_view text, const std::string& source) {
    const bool truncated = text.size() >= key_.bytes.size();
    text = text.substr(0, text.find_last_not_of("\r\n") + 1);
    if (truncated || text.size() < KeyText::min_size || text.size() > KeyText::max_size) {
      const std::string size =
          truncated || text.size() > KeyText::max_size ? "over 4096" : std::to_string(text.size());
      throw Error{Errc::bad_option,
                  source + " has " + size +
                      " bytes, and a key needs 16 to 4096; make one with `openssl rand -hex 32`"};
    }
    key_.size = text.copy(key_.bytes.data(), text.size());
  }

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
  return detail::key_from({text.bytes.data(), text.size}, source);
}

}  // namespace headrace
