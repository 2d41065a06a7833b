#include "findings.hpp"

#include <cmath>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>

namespace bench::feed {
namespace {

std::string as_json(const Findings& findings) {
  std::ostringstream out;
  out << std::setprecision(9);
  const char* separator = "{";
  for (const auto& [key, word] : findings.labels)
    out << std::exchange(separator, ", ") << std::quoted(key) << ": " << std::quoted(word);
  for (const Figure& figure : findings.figures) {
    out << std::exchange(separator, ", ") << std::quoted(figure.key) << ": ";
    std::isfinite(figure.value) ? out << figure.value : out << "null";
  }
  out << "}\n";
  return out.str();
}

std::string as_table(const Findings& findings) {
  std::ostringstream out;
  const auto row = [&](const std::string& heading) -> std::ostream& {
    return out << std::left << std::setw(40) << heading << std::right << std::setw(10);
  };
  for (const auto& [key, word] : findings.labels) row(key) << word << '\n';
  for (const Figure& figure : findings.figures) {
    if (std::isfinite(figure.value))
      row(figure.heading) << std::fixed << std::setprecision(figure.decimals) << figure.value << '\n';
  }
  return out.str();
}

}  // namespace

void print_findings(const Findings& findings, bool json) {
  if (!(std::cout << (json ? as_json(findings) : as_table(findings)) << std::flush))
    throw std::runtime_error("cannot write to standard output");
}

}  // namespace bench::feed
