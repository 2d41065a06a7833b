// Errors that must name their cause or their remedy.
#pragma once

#include <algorithm>

#include "support/link.hpp"

namespace test {

inline void expect_mentions(const std::string& text, std::initializer_list<std::string> words) {
  const auto* const missing =
      std::ranges::find_if(words, [&](const std::string& word) { return !contains(text, word); });
  if (missing != words.end()) throw std::runtime_error{"'" + *missing + "' is missing from '" + text + "'"};
}

// Making the node must throw, with all these words.
inline void node_refused(const Backend& backend, std::initializer_list<std::string> words) {
  expect_mentions(thrown_by([&] { return backend.node(); }).text, words);
}

}  // namespace test
