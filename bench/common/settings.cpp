#include "settings.hpp"

#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>

#include <CLI/CLI.hpp>

namespace bench {
namespace {

constexpr double longest_run_s = 24 * 60 * 60;
// Keeps the arithmetic on slots far from overflow.
constexpr std::size_t largest_size = std::size_t{1} << 40;

std::size_t size_of(const std::string& flag, const std::string& text) {
  std::size_t size = 0;
  try {
    size = hr::parse_size(text);
  } catch (const hr::Error& error) {
    throw std::invalid_argument(flag + ": " + error.what());
  }
  if (size > largest_size) throw std::invalid_argument(flag + ": " + text + " is more than 1024G");
  return size;
}

}  // namespace

std::optional<Settings> parse_settings(const Identity& tool, int argc, char** argv) {
  const std::map<std::string, hr::TcpIo> tcp_ios{
      {"auto", hr::TcpIo::automatic}, {"io_uring", hr::TcpIo::io_uring}, {"epoll", hr::TcpIo::epoll}};
  Settings settings;
  std::string sizes = tool.default_sizes;
  std::string memory = "host";
  std::string working_set = "0";
  std::string tcp_io = "auto";
  std::string key_file;

  CLI::App app{tool.summary, tool.name};
  app.footer(
      "With neither --listen nor --connect, both ends run here as two processes.\n"
      "The connecting end sends, sets the run and prints it; the listener serves one run and exits.");
  app.get_formatter()->column_width(36);
  app.add_option("--transport", settings.transport,
                 "tcp, shm, or auto (the default): shm if it works, else tcp")
      ->type_name("T");
  auto* listen = app.add_option("--listen", settings.listen, "Be the listening end; port 0 picks a port")
                     ->type_name("ADDR[,ADDR]");
  auto* connect = app.add_option("--connect", settings.connect, "Be the connecting end")
                      ->type_name("ADDR[,ADDR]")
                      ->excludes(listen);
  app.add_option("--size", sizes, "Sizes to sweep (" + tool.default_sizes + "); K, M, G are powers of two")
      ->type_name("SIZE[,SIZE]");
  app.add_option("--seconds", settings.seconds, "Measured time per size (1), after a warm-up")
      ->type_name("S");
  app.add_option("--cpu", settings.cpus,
                 "Cores to pin to, the listener's first; one core serves for either end")
      ->type_name("N[,M]")
      ->delimiter(',');
  app.add_option("--memory", memory, "Where messages land (host)")
      ->type_name("host|pinned")
      ->check(CLI::IsMember({"host", "pinned", "cuda"}).description(""));
  app.add_option("--working-set", working_set,
                 "Rotate through this much memory; the default reuses one buffer")
      ->type_name("BYTES");
  app.add_flag("--verify", settings.verify, "Distinct content in every message, checked at the receiver");
  app.add_option("--bind", settings.options.local_address, "The local address that rails leave from")
      ->type_name("ADDR");
  app.add_option("--tcp-io", tcp_io, "How this end drives TCP (auto)")
      ->type_name("auto|io_uring|epoll")
      ->check(CLI::IsMember(tcp_ios).description(""));
  app.add_flag("--trust-network", settings.options.trust_network, "Allow listening beyond loopback");
  auto* key = app.add_option("--key-file", key_file, "Not in this version")->type_name("F");
  app.add_flag("--json", settings.json, "One JSON object a line per size, in place of the table");

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::string{error.what()} + " (see --help)");
  }

  if (key->count() != 0) {
    throw std::invalid_argument(
        "--key-file: keys are not in this version; on a safe network use --trust-network");
  }
  if (memory == "cuda")
    throw std::invalid_argument("--memory cuda is not in this version; use host or pinned");
  if (listen->count() + connect->count() != 0 && settings.listen.empty() && settings.connect.empty()) {
    throw std::invalid_argument("--listen and --connect take an address, as host:port");
  }
  const bool seconds_in_range = settings.seconds > 0 && settings.seconds <= longest_run_s;  // false for NaN
  if (!seconds_in_range) throw std::invalid_argument("--seconds must be more than 0 and at most 86400");
  if (settings.cpus.size() > 2) throw std::invalid_argument("--cpu takes one core or two, as N or N,M");

  // The extra comma makes an empty item at the end an error like any other.
  std::istringstream items{sizes + ','};
  for (std::string item; std::getline(items, item, ',');) settings.sizes.push_back(size_of("--size", item));
  settings.working_set = size_of("--working-set", working_set);
  settings.pinned = memory == "pinned";
  settings.options.tcp.io = tcp_ios.at(tcp_io);
  return settings;
}

}  // namespace bench
