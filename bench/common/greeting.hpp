// The first message of a run. It settles which version of the tools' own protocol the two ends speak.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "link.hpp"
#include "settings.hpp"

namespace bench {

/// It crosses the wire. That of version 1 ends before `version`, and is still sent for plain sends, so that a
/// listener of any release serves them.
struct Greeting {
  std::array<char, 16> tool{};
  std::uint64_t sizes = 0;
  std::uint64_t idle_channels = 0;
  std::uint64_t version = 1;
  Shape shape{};
};

/// The connecting end's half. Throws if the listener is too old for the run.
void greet(Link& link, const std::string& tool, const Settings& settings);

/// The listening end's half. Throws if the run is for another tool or version, or against this end's flags.
Greeting take_greeting(Link& link, const std::string& tool, const Settings& settings);

}  // namespace bench
