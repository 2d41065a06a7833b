#pragma once

#include <openssl/crypto.h>

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail {

/// Holds a key's bytes, and wipes them when it is destroyed.
class KeyText {
 public:
  static constexpr std::size_t min_size = 16;
  static constexpr std::size_t max_size = 4096;

  KeyText() = default;
  KeyText(const KeyText&) = delete;
  KeyText& operator=(const KeyText&) = delete;
  ~KeyText() { ::OPENSSL_cleanse(bytes.data(), bytes.size()); }

  [[nodiscard]] std::string_view view() const noexcept { return {bytes.data(), size}; }

  /// Takes the key out of what an editor, a shell or a paste made of it. Any byte of a binary key may look
  /// like a blank or a byte-order mark, so one that is not text loses only the line ends at its end. Throws
  /// `Errc::bad_option`. `source` names the key in errors, which never quote it.
  void assign(std::string_view saved, const std::string& source) {
    const auto refuse = [&](const std::string& fault) {
      return Error{
          Errc::bad_option,
          source + " " + fault + ", and a key needs 16 to 4096 bytes; make one with `openssl rand -hex 32`"};
    };
    if (saved.size() >= bytes.size()) throw refuse("has over 4096 bytes");
    KeyText narrow;
    const std::string_view text = trim_pasted(narrow.assign_narrowed(saved) ? narrow.view() : saved);
    if (text.empty()) throw refuse(saved.empty() ? "is empty" : "is blank");
    if (is_text(text)) {
      assign_lines(text);
    } else {
      size = saved.copy(bytes.data(), saved.find_last_not_of("\r\n") + 1);
    }
    if (size > max_size) throw refuse("has over 4096 bytes");
    if (size < min_size) throw refuse("has " + std::to_string(size) + " bytes");
  }

  /// There is room for the longest key in UTF-32, with blanks. What fills it is too long.
  std::array<char, 5 * max_size> bytes{};
  std::size_t size = 0;

 private:
  static std::string_view trim_pasted(std::string_view text) noexcept {
    // After those of ASCII come DOS's end of file, and in UTF-8 a byte-order mark and the no-break,
    // zero-width and ideographic spaces.
    constexpr std::array<std::string_view, 11> blanks{
        " ",    "\t",           "\r",       "\n",           "\v",          "\f",
        "\x1A", "\xEF\xBB\xBF", "\xC2\xA0", "\xE2\x80\x8B", "\xE3\x80\x80"};
    for (std::size_t before = 0; before != text.size();) {
      before = text.size();
      for (const std::string_view blank : blanks) {
        if (text.starts_with(blank)) text.remove_prefix(blank.size());
        if (text.ends_with(blank)) text.remove_suffix(blank.size());
      }
    }
    return text;
  }

  static bool is_text(std::string_view text) noexcept {
    while (!text.empty()) {
      const std::size_t length = trim(text.substr(0, 1)).empty() ? 1 : utf8_length(text);
      if (length == 0) return false;
      text.remove_prefix(length);
    }
    return true;
  }

  /// A key may have several lines, as `openssl rand -base64 64` writes. Each loses its blanks at the end.
  void assign_lines(std::string_view text) noexcept {
    size = 0;
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text.substr(at).starts_with("\r\n")) continue;
      const char letter = text[at] == '\r' ? '\n' : text[at];
      if (letter == '\n') size = view().find_last_not_of(" \t") + 1;
      bytes[size++] = letter;
    }
  }

  /// Reads UTF-16, as PowerShell's `>` writes it, or UTF-32. Gives false unless it is mostly ASCII, since
  /// nearly any binary key would pass for other text.
  bool assign_narrowed(std::string_view saved) noexcept {
    for (const std::size_t width : {4U, 2U}) {
      if (assign_units(saved, width, false) || assign_units(saved, width, true)) return true;
    }
    return false;
  }

  bool assign_units(std::string_view saved, std::size_t width, bool big_endian) noexcept {
    size = 0;
    std::size_t ascii = 0;
    for (std::size_t at = 0; at + width <= saved.size(); at += width) {
      std::size_t code = 0;
      for (std::size_t part = 0; part < width; ++part)
        code = code << 8 | static_cast<unsigned char>(saved[at + (big_endian ? part : width - 1 - part)]);
      if (code == 0 || code > 0xffff || size + 3 > bytes.size()) return false;
      if (code < 0x80 || code == 0xfeff) ++ascii;
      append_utf8(code);
    }
    return saved.size() % width == 0 && 4 * ascii >= 3 * (saved.size() / width);
  }

  void append_utf8(std::size_t code) noexcept {
    const auto put = [&](std::size_t byte) { bytes[size++] = static_cast<char>(byte); };
    if (code < 0x80) return put(code);
    if (code >= 0x800) put(0xe0 | code >> 12);
    put(code >= 0x800 ? 0x80 | (code >> 6 & 0x3f) : 0xc0 | code >> 6);
    put(0x80 | (code & 0x3f));
  }
};

}  // namespace headrace::detail
