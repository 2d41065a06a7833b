// What every command line here does with CLI11.
#pragma once

#include <iostream>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

namespace bench {

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw std::invalid_argument(rule);
}

/// False once it has printed the help. Throws one line for a flag that cannot be read.
inline bool parse_flags(CLI::App& app, int argc, char** argv) {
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
