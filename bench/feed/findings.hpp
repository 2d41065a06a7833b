// What a scenario prints: a table, or one line of JSON.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "../common/report.hpp"

namespace bench::feed {

struct Findings {
  /// What was run, as keys with plain words.
  std::vector<std::pair<std::string, std::string>> labels;
  /// One that is not finite has no value in this run.
  std::vector<Figure> figures;
};

void print_findings(const Findings& findings, bool json);

}  // namespace bench::feed
