// What every command line here does with CLI11.
#pragma once

#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

#include "quantity.hpp"

namespace bench {

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw std::invalid_argument(rule);
}

/// A transform for a value that is one of a few words.
inline std::string any_case(const std::string& word) { return lower_case(without_blanks(word)); }

/// A transform for a time, which may have a unit.
inline std::string in_seconds(const std::string& time) {
  std::ostringstream text;
  text.precision(17);
  try {
    text << seconds_of(time);
  } catch (const std::invalid_argument& error) {
    throw CLI::ValidationError(error.what());
  }
  return text.str();
}

/// Takes the flags' names in any case. False once it has printed the help. Throws one line for a flag that
/// cannot be read.
inline bool parse_flags(CLI::App& app, int argc, char** argv) {
  for (CLI::Option* const flag : app.get_options()) flag->ignore_case();
  try {
    app.parse(argc, argv);
    return true;
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return false;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::string{error.what()} + " (see --help)");
  }
}

}  // namespace bench
