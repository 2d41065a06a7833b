// The doctor's checks, which the tool and the Python package's `headrace doctor` share.
#pragma once

#include <string>
#include <vector>

#include <headrace/headrace.hpp>

namespace bench::doctor {

/// Makes a node that has only the named transport, or throws to say why it cannot.
using MakeNode = headrace::AnyNode (*)(const std::string& transport, const headrace::Options& options);

/// Tries each transport, pinned memory and the first GPU, and prints a line for each and for the host's
/// limits. Tells whether any transport works.
bool examine_host(const std::vector<std::string>& transports, MakeNode make);

}  // namespace bench::doctor
