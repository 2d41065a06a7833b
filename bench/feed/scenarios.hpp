// Each scenario checks every batch, and throws if one is wrong, missing or repeated.
#pragma once

#include "command.hpp"
#include "findings.hpp"

namespace bench::feed {

Findings measure_rate(const Command& command);
Findings measure_dedup(const Command& command);
Findings measure_faults(const Command& command);
Findings measure_tail(const Command& command);
Findings measure_epochs(const Command& command);
Findings measure_fan_in(const Command& command);
Findings measure_fan_out(const Command& command);

}  // namespace bench::feed
