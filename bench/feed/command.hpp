// The feed tool's command line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace bench::feed {

struct Command {
  std::string scenario = "rate";
  std::string workload = "vision";
  std::string transport = "auto";
  std::string memory = "host";
  /// Zero leaves it to the scenario, or to the loader.
  std::size_t prefetch = 0;
  bool no_borrow = false;
  bool no_pin = false;
  /// Of one window.
  double seconds = 2;
  std::size_t windows = 3;
  std::optional<std::uint64_t> batches;
  std::uint32_t processes = 64;
  bool json = false;
};

/// Gives nothing once it has printed the help. Throws for a flag that cannot be used.
std::optional<Command> parse_command(int argc, char** argv);

}  // namespace bench::feed
