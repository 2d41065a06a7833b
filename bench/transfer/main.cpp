// Runs one trial, and prints its figures as JSON.
#include <cstdlib>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>

#include "../common/ends.hpp"
#include "../common/quantity.hpp"
#include "../common/text.hpp"
#include "trials.hpp"

int main(int argc, char** argv) {
  using namespace bench;
  return run_reporting_failure("transfer", [&] {
    const std::map<std::string, transfer::Figures (*)(const transfer::Trial&)> trials{
        {"pieces", transfer::measure_pieces},
        {"completions", transfer::measure_completions},
        {"posters", transfer::measure_posters},
        {"shares", transfer::measure_shares}};
    if (argc != 6 || !trials.contains(argv[1]) || whole_number_of(argv[4]) == 0) {
      throw std::invalid_argument(
          "the arguments are pieces, completions, posters or shares, and then TRANSPORT VARIANT COUNT "
          "SECONDS");
    }
    const transfer::Trial trial{argv[2], argv[3], whole_number_of(argv[4]), Seconds{seconds_of(argv[5])}};
    const char* separator = "{";
    for (const auto& [key, value] : trials.at(argv[1])(trial))
      std::cout << std::exchange(separator, ", ") << json_string(key) << ": " << value;
    std::cout << "}\n";
    return EXIT_SUCCESS;
  });
}
