#pragma once

#include <cstddef>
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

/// The trimmed parts between commas. Empty parts are kept, so that callers can refuse them.
inline std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> parts;
  for (std::size_t comma = 0; comma != std::string_view::npos; text.remove_prefix(comma + 1)) {
    comma = text.find(',');
    parts.push_back(trim(text.substr(0, comma)));
  }
  return parts;
}

inline void append_item(std::string& list, std::string_view item, std::string_view separator = ", ") {
  if (!list.empty()) list += separator;
  list += item;
}

/// Text that came from a peer or a user, made safe for a terminal or a log line.
inline std::string printable(std::string_view text) {
  std::string safe{text};
  for (char& letter : safe) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return safe;
}

inline std::string in_quotes(std::string_view text) { return '"' + printable(text) + '"'; }

}  // namespace headrace::detail
