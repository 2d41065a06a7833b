// The feed between processes on this host: its rate and cost, and how it bears faults and crowds.
#include <cstdlib>
#include <map>
#include <optional>
#include <string>

#include "../common/ends.hpp"
#include "scenarios.hpp"

int main(int argc, char** argv) {
  using namespace bench::feed;
  return bench::run_reporting_failure("feed", [&] {
    const std::optional<Command> command = parse_command(argc, argv);
    if (!command) return EXIT_SUCCESS;
    const std::map<std::string, Findings (*)(const Command&)> scenarios{
        {"rate", measure_rate},      {"dedup", measure_dedup},   {"faults", measure_faults},
        {"tail", measure_tail},      {"epochs", measure_epochs}, {"fan-in", measure_fan_in},
        {"fan-out", measure_fan_out}};
    Findings findings = scenarios.at(command->scenario)(*command);
    findings.labels.insert(
        findings.labels.begin(),
        {{"scenario", command->scenario}, {"transport", command->transport}, {"memory", command->memory}});
    print_findings(findings, command->json);
    return EXIT_SUCCESS;
  });
}
