#pragma once

#include <algorithm>
#include <bit>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::detail {

inline std::string_view trim(std::string_view text) noexcept {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

/// Returns the trimmed parts between separators. Empty parts are kept, so that callers can refuse them.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(trim(text.substr(0, end)));
  }
  return parts;
}

inline std::vector<std::string_view> split_list(std::string_view text) { return split(text, ','); }

inline void append_item(std::string& list, std::string_view item, std::string_view separator = ", ") {
  if (!list.empty()) list += separator;
  list += item;
}

/// Makes text from a peer or a user safe for a terminal or a log line.
inline std::string printable(std::string_view text) {
  std::string safe{text};
  for (char& character : safe) {
    if (character < ' ' || character > '~') character = '?';
  }
  return safe;
}

/// Returns the bytes of the text's first UTF-8 character, or zero if that is a control character or
/// malformed.
inline std::size_t utf8_length(std::string_view text) noexcept {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return first >= ' ' && first <= '~' ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  unsigned code = first & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | static_cast<unsigned>(next & 0x3f);
  }
  // These break a line, or turn the direction of what follows.
  if ((code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069)) return 0;
  const unsigned min_code = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  return code >= min_code && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

/// Works like `printable`, but keeps the lines and the UTF-8 characters of a message such as a traceback.
inline std::string printable_lines(std::string_view text) {
  std::string safe;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = text[at] == '\n' ? 1 : utf8_length(text.substr(at));
    safe += length != 0 ? text.substr(at, length) : "?";
    at += std::max<std::size_t>(length, 1);
  }
  return safe;
}

/// Returns nothing unless all of the text is a decimal number that fits.
template <std::integral T>
std::optional<T> parse_number(std::string_view text) noexcept {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional{number} : std::nullopt;
}

inline std::string in_quotes(std::string_view text) { return '"' + printable(text) + '"'; }

}  // namespace headrace::detail
