#include "command.hpp"

#include "../common/parsing.hpp"

namespace bench::feed {

std::optional<Command> parse_command(int argc, char** argv) {
  Command command;
  std::uint64_t batches = 0;

  CLI::App app{"Moves batches from worker processes to trainer processes on this host, and checks each one.",
               "feed"};
  app.footer(
      "Scenarios:\n"
      "  rate     one worker attaches ready batches, and one trainer reads a word of every cache line\n"
      "  dedup    rec batches whose sparse rows repeat 4 times, sent whole and then deduplicated\n"
      "  faults   of three workers, one is killed and later one is frozen, each while it makes a batch\n"
      "  tail     eight workers, and one batch in 50 takes 20 times as long on any of them\n"
      "  epochs   the wait for an epoch's first batch, with workers that keep up\n"
      "  fan-in   many workers and one trainer, which asks for more than its memory holds\n"
      "  fan-out  one worker and many trainers, which ask for more than its memory holds\n"
      "A GB is 1e9 bytes of tensors.");
  app.get_formatter()->column_width(30);
  app.add_option("--scenario", command.scenario, "One of those below (rate)")
      ->type_name("NAME")
      ->transform(any_case)
      ->check(
          CLI::IsMember({"rate", "dedup", "faults", "tail", "epochs", "fan-in", "fan-out"}).description(""));
  app.add_option("--transport", command.transport,
                 "tcp, shm, rdma, rdma+tcp, fabric, fabric+tcp, or auto (the default)")
      ->type_name("T")
      ->transform(any_case);
  app.add_option("--memory", command.memory, "Where batches land (host)")
      ->type_name("host|pinned")
      ->transform(any_case)
      ->check(CLI::IsMember({"host", "pinned"}).description(""));
  app.add_option("--prefetch", command.prefetch, "Batches asked for ahead; the default suits the scenario")
      ->type_name("N");
  app.add_flag("--no-borrow", command.no_borrow, "Copy batches that shared memory would lend in place");
  app.add_flag("--json", command.json, "One JSON object, in place of the table");
  app.add_option("--workload", command.workload,
                 "rate: vision (the default), 38.5 MB in 2 tensors, or rec, 4 MB in 54")
      ->type_name("vision|rec")
      ->transform(any_case)
      ->check(CLI::IsMember({"vision", "rec"}).description(""));
  app.add_option("--seconds", command.seconds, "rate: the length of a window (2), after a warm-up")
      ->type_name("S")
      ->transform(in_seconds);
  app.add_option("--windows", command.windows, "rate: how many windows to take the median of (3)")
      ->type_name("N");
  app.add_flag("--no-pin", command.no_pin, "rate: do not pin the worker and the trainer to a core each");
  app.add_option(
         "--batches", batches,
         "dedup (32), faults (10000), tail (800), epochs (20 in each), fan-in and fan-out (32 a process)")
      ->type_name("N");
  app.add_option("--processes", command.processes, "fan-in, fan-out: how many there are of the many (64)")
      ->type_name("N");

  if (!parse_flags(app, argc, argv)) return std::nullopt;

  const auto only_if = [&](bool applies, const std::string& flag) {
    require(applies || app.count(flag) == 0, flag + " does not go with --scenario " + command.scenario);
  };
  for (const char* flag : {"--workload", "--seconds", "--windows", "--no-pin"})
    only_if(command.scenario == "rate", flag);
  only_if(command.scenario != "rate", "--batches");
  only_if(command.scenario.starts_with("fan-"), "--processes");

  require(command.seconds > 0 && command.seconds <= 86400, "--seconds must be more than 0 and at most 86400");
  require(command.windows >= 1 && command.windows <= 1000, "--windows takes 1 to 1000");
  require(command.processes >= 1 && command.processes <= 256, "--processes takes 1 to 256");
  if (app.count("--batches") != 0) {
    require(batches >= 1 && batches <= 100'000'000, "--batches takes 1 to 100000000");
    command.batches = batches;
  }
  return command;
}

}  // namespace bench::feed
