// Starts a tool's ends: one of them, or both as two processes.
#pragma once

#include <functional>
#include <string>

#include "link.hpp"
#include "settings.hpp"

namespace bench {

/// Gives one more link between the same two nodes. Both ends must call it.
using Opener = std::function<Link()>;

struct Roles {
  std::function<void(Link&, const Opener&)> connector;
  std::function<void(Link&, const Opener&)> listener;
};

/// Runs the ends that `settings` asks for, and gives the exit status. A failure that has not been printed
/// is thrown, so that two processes make one line between them.
int run_ends(const std::string& program, const Settings& settings, const Roles& roles);

/// Gives the status of `body`, or prints what it throws as one line and gives 1.
int run_reporting_failure(const std::string& program, const std::function<int()>& body);

}  // namespace bench
