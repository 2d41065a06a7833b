// Text for a terminal or for JSON. Some of it comes from the other end.
#pragma once

#include <string>
#include <string_view>

namespace bench {

inline std::string plain_text(std::string_view text) {
  std::string plain{text};
  for (char& c : plain) {
    if (c < ' ' || c > '~') c = '?';
  }
  return plain;
}

inline std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : plain_text(text)) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

}  // namespace bench
