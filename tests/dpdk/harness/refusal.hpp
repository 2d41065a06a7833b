// Errors that must name their cause or their remedy.
#pragma once

#include "support/link.hpp"

namespace test {

inline void expect_mentions(const std::string& text, std::initializer_list<std::string> words) {
  for (const std::string& word : words) {
    if (!contains(text, word)) throw std::runtime_error{"'" + word + "' is missing from '" + text + "'"};
  }
}

// Making the node must throw, with all these words.
inline void node_refused(const Backend& backend, std::initializer_list<std::string> words) {
  expect_mentions(thrown_by([&] { return backend.node(); }).text, words);
}

}  // namespace test
