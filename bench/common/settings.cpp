#include "settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <headrace/auth.hpp>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "parsing.hpp"

namespace bench {
namespace {

constexpr double longest_run_s = 24 * 60 * 60;
constexpr const char* usual_progress_s = "0.5";
// Keeps the arithmetic on slots far from overflow.
constexpr std::size_t largest_size = std::size_t{1} << 40;
// The tool and the library each take some tens of bytes for a piece.
constexpr std::size_t most_pieces = std::size_t{1} << 24;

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

std::vector<std::string> items_of(const std::string& list) {
  // The extra comma makes an empty item at the end an error like any other.
  std::istringstream stream{list + ','};
  std::vector<std::string> items;
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

/// Each item is a core or a range of them, as taskset takes.
std::vector<unsigned> cores_of(const std::vector<std::string>& items) {
  constexpr const char* rule = "--cpu takes one core or two, as N, N,M or N-M";
  std::vector<unsigned> cores;
  for (const std::string_view item : items) {
    const std::size_t dash = item.find('-');
    unsigned first = 0;
    unsigned last = 0;
    try {
      first = whole_number_of<unsigned>(item.substr(0, dash));
      last = whole_number_of<unsigned>(item.substr(dash + 1));
    } catch (const std::invalid_argument&) {
      throw std::invalid_argument(rule);
    }
    require(first <= last && last - first <= 1, rule);
    cores.push_back(first);
    if (last != first) cores.push_back(last);
  }
  require(cores.size() <= 2, rule);
  return cores;
}

/// The flags for `Options::schedule`, as typed.
struct ScheduleFlags {
  std::optional<std::string> mode;
  std::optional<std::string> cpu_budget;
  std::optional<std::string> shares;
  std::optional<std::string> rail_timeout;

  void add_to(CLI::App& app) {
    const auto add = [&app](const char* flag, std::optional<std::string>& text, const char* type,
                            const char* help) {
      app.add_option_function<std::string>(
             flag, [&text](const std::string& typed) { text = any_case(typed); }, help)
          ->type_name(type);
    };
    add("--mode", mode, "M",
        "How this end splits among rails: fastest (the default), offload_first or weighted");
    add("--cpu-budget", cpu_budget, "SHARE",
        "For offload_first: the share of a core for CPU rails (0.25, or 25%)");
    add("--shares", shares, "N,M", "For weighted: each rail's share, as in 3,1");
    add("--rail-timeout", rail_timeout, "TIME", "How long a rail may be silent while another answers (80ms)");
  }

  hr::ScheduleMode chosen_mode() const {
    if (!mode)
      return shares       ? hr::ScheduleMode::weighted
             : cpu_budget ? hr::ScheduleMode::offload_first
                          : hr::ScheduleMode::fastest;
    if (*mode == "offload_first" || *mode == "offload-first") return hr::ScheduleMode::offload_first;
    if (*mode == "weighted") return hr::ScheduleMode::weighted;
    require(*mode == "fastest", "--mode takes fastest, offload_first or weighted");
    return hr::ScheduleMode::fastest;
  }

  hr::ScheduleOptions options() const {
    hr::ScheduleOptions schedule{.mode = chosen_mode()};
    if (cpu_budget) {
      require(schedule.mode == hr::ScheduleMode::offload_first,
              "--cpu-budget goes with --mode offload_first");
      schedule.cpu_budget = quantity_of(*cpu_budget, {{"", 1}, {"%", 0.01}});
      require(schedule.cpu_budget >= 0 && schedule.cpu_budget <= 1,
              "--cpu-budget takes a share of one core, from 0 to 1 or from 0% to 100%");
    }
    if (shares) {
      require(schedule.mode == hr::ScheduleMode::weighted, "--shares goes with --mode weighted");
      for (const std::string& item : items_of(*shares)) {
        const double share = schedule.shares.emplace_back(quantity_of(item, {{"", 1}}));
        require(share >= 0 && share <= 1e9, "--shares takes a number from 0 to 1e9 for each rail, as in 3,1");
      }
    }
    if (rail_timeout) {
      // A bare 80 could be meant either way.
      const std::chrono::duration<double> time{quantity_of(*rail_timeout, time_units())};
      require(time.count() >= 1e-3 && time.count() <= longest_run_s,
              "--rail-timeout takes a time with its unit, from 1ms to 86400s");
      schedule.rail_timeout = std::chrono::round<std::chrono::nanoseconds>(time);
    }
    return schedule;
  }
};

/// The flags for `Settings::shape`, as typed.
struct ShapeFlags {
  std::string operation = "send";
  std::optional<std::string> piece;
  bool direct = false;

  void add_to(CLI::App& app) {
    app.add_option("--op", operation,
                   "Tagged messages (send), or the connecting end writes or reads\nthe listener's window")
        ->type_name("send|write|read")
        ->transform(any_case);
    app.add_option_function<std::string>(
           "--piece", [this](const std::string& typed) { piece = typed; },
           "Cut each message into pieces of this size, shuffled in the memory of both ends")
        ->type_name("SIZE");
    app.add_flag("--direct", direct, "The listener's window is a direct exposure, which an RDMA NIC serves");
  }

  Shape shape(const Settings& settings) const {
    const auto* const named = std::ranges::find(operation_names, operation);
    require(named != operation_names.end(), "--op takes send, write or read");
    Shape chosen{.operation = static_cast<Operation>(named - operation_names.begin()),
                 .direct = direct ? 1U : 0U};
    require(!direct || chosen.operation != Operation::send, "--direct needs --op write or --op read");
    if (!piece) return chosen;
    chosen.piece = size_of("--piece", *piece);
    require(chosen.piece != 0, "--piece takes a size of 1 byte or more");
    const std::size_t memory = std::max(std::ranges::max(settings.sizes), settings.working_set);
    require((memory + chosen.piece - 1) / chosen.piece <= most_pieces,
            "--piece " + *piece + " cuts " + std::to_string(memory) + " bytes into more than " +
                std::to_string(most_pieces) +
                " pieces; use larger pieces, or a smaller --size or --working-set");
    return chosen;
  }
};

void add_fabric_flags(CLI::App& app, hr::FabricOptions& options) {
  app.add_option("--fabric-provider", options.provider,
                 "As in efa, efa-direct or tcp; by default EFA, or else tcp")
      ->type_name("NAME")
      ->group("libfabric");
  app.add_option("--fabric-devices", options.devices, "The only domains to use, as fi_info names them")
      ->type_name("NAME[,NAME]")
      ->group("libfabric");
}

void check_fabric_flags(const CLI::App& app, const Settings& settings) {
  for (const CLI::Option* flag : app.get_options()) {
    require(
        flag->get_group() != "libfabric" || flag->count() == 0 || settings.transport.starts_with("fabric"),
        flag->get_name() + " goes with --transport fabric or fabric+tcp");
  }
}

/// The flags for `Options::dpdk`. The library checks the values.
struct DpdkFlags {
  std::string congestion = "swift";
  std::string eal;

  void add_to(CLI::App& app, hr::DpdkOptions& options) {
    const auto add = [&app](const char* flag, auto& value, const char* type, const char* help) {
      return app.add_option(flag, value, help)->type_name(type)->group("DPDK");
    };
    add("--dpdk-device", options.device, "DEVICE",
        "A PCI address, or a vdev such as net_af_packet0,iface=eth1; without it, memif on this host");
    add("--dpdk-address", options.address, "IP/BITS", "The device's own address, as in 192.0.2.1/24");
    add("--dpdk-gateway", options.gateway, "IP", "The router to peers in other subnets");
    add("--dpdk-mtu", options.mtu, "BYTES", "The largest IP packet (1500, or 9000 on memif)");
    add("--dpdk-congestion", congestion, "swift|cubic", "How this end paces what it sends (swift)")
        ->transform(any_case);
    add("--dpdk-eal", eal, "'ARG...'", "Arguments for the EAL, in place of the defaults");
  }

  void apply(const CLI::App& app, Settings& settings) const {
    for (const CLI::Option* flag : app.get_options()) {
      require(flag->get_group() != "DPDK" || flag->count() == 0 || settings.transport.starts_with("dpdk"),
              flag->get_name() + " goes with --transport dpdk or dpdk+tcp");
    }
    hr::DpdkOptions& options = settings.options.dpdk;
    if (options.device.empty()) {
      require(options.address.empty(), "--dpdk-address goes with --dpdk-device");
      require(options.gateway.empty(), "--dpdk-gateway goes with --dpdk-device");
    } else {
      require(!options.address.empty(), "--dpdk-device needs --dpdk-address, as in 192.0.2.1/24");
      require(!settings.listen.empty() || !settings.connect.empty(),
              "--dpdk-device needs --listen or --connect, since two processes cannot share a device");
    }
    require(congestion == "swift" || congestion == "cubic", "--dpdk-congestion takes swift or cubic");
    settings.congestion = congestion == "cubic" ? Congestion::cubic : Congestion::swift;
    std::istringstream words{eal};
    for (std::string word; words >> word;) options.eal.push_back(word);
  }
};

}  // namespace

std::optional<Settings> parse_settings(const Identity& tool, int argc, char** argv) {
  const std::map<std::string, hr::TcpIo> tcp_ios{
      {"auto", hr::TcpIo::automatic}, {"io_uring", hr::TcpIo::io_uring}, {"epoll", hr::TcpIo::epoll}};
  const std::map<std::string, MemoryKind> memories{
      {"host", MemoryKind::host}, {"pinned", MemoryKind::pinned}, {"cuda", MemoryKind::cuda}};
  Settings settings;
  std::string sizes = tool.default_sizes;
  std::string memory = "host";
  std::string working_set = "0";
  std::string tcp_io = "auto";
  std::string key_file;
  std::string case_name;
  std::vector<std::string> cpus;
  ScheduleFlags schedule;
  ShapeFlags shape;
  DpdkFlags dpdk;

  CLI::App app{tool.summary, tool.name};
  app.footer(
      "With neither --listen nor --connect, both ends run here as two processes.\n"
      "The connecting end sets the run, drives it and prints it; the listener serves one run and exits.");
  app.get_formatter()->column_width(36);
  if (!tool.cases.empty())
    app.add_option("CASE", case_name, "What to measure")->type_name("")->transform(any_case);
  app.add_option("--transport", settings.transport,
                 "tcp, shm, rdma, rdma+tcp, fabric, fabric+tcp, dpdk, dpdk+tcp,\n"
                 "or auto (the default): shm if it works, else rdma+tcp")
      ->type_name("T")
      ->transform(any_case);
  auto* listen = app.add_option("--listen", settings.listen, "Be the listening end; port 0 picks a port")
                     ->type_name("ADDR[,ADDR]");
  auto* connect = app.add_option("--connect", settings.connect, "Be the connecting end")
                      ->type_name("ADDR[,ADDR]")
                      ->excludes(listen);
  app.add_option("--rails", settings.rails, "With both ends here: how many loopback addresses to use (1)")
      ->type_name("N")
      ->excludes(listen)
      ->excludes(connect);
  if (tool.cases.empty()) {
    app.add_option("--idle-channels", settings.idle_channels,
                   "Further channels to hold open, each with a receive posted (0)")
        ->type_name("N")
        ->excludes(listen);
  }
  app.add_option("--size", sizes, "Sizes to sweep (" + tool.default_sizes + "); K, M, G are powers of two")
      ->type_name("SIZE[,SIZE]");
  if (tool.has_stream_flags) {
    shape.add_to(app);
    app.add_option("--threads", settings.threads,
                   "This end is an engine with N progress threads, in place of a node;\n"
                   "a message spreads over as many as both ends have")
        ->type_name("N");
  }
  app.add_option("--seconds", settings.seconds,
                 "Measured time per size, after a warm-up, as in 2 or 100ms (1)")
      ->type_name("S")
      ->transform(in_seconds);
  app.add_option("--cpu", cpus, "Cores to pin to, the listener's first; one core serves for either end")
      ->type_name("N[,M]|N-M")
      ->delimiter(',');
  app.add_option("--memory", memory, "Where messages land (host); with cuda they also start on the GPU")
      ->type_name("host|pinned|cuda")
      ->transform(any_case)
      ->check(CLI::IsMember(memories).description(""));
  app.add_option("--device", settings.device, "The GPU that this end uses for CUDA memory (0)")
      ->type_name("N");
  app.add_option("--working-set", working_set,
                 "Rotate through this much memory; the default reuses one buffer")
      ->type_name("BYTES");
  app.add_flag("--verify", settings.verify, "Distinct content in every message, checked at the receiver");
  app.add_option("--bind", settings.options.local_address,
                 "The local address that rails leave from, or one for each that is dialled")
      ->type_name("ADDR[,ADDR]");
  schedule.add_to(app);
  app.add_flag("--reconnect", settings.options.reconnect, "Replace a lone rail that fails, and go on");
  app.add_option("--tcp-io", tcp_io, "How this end drives TCP (auto)")
      ->type_name("auto|io_uring|epoll")
      ->transform(any_case)
      ->check(CLI::IsMember(tcp_ios).description(""));
  const auto* connections =
      app.add_option("--connections", settings.options.tcp.connections,
                     "TCP connections to each address; by default, as many as add speed")
          ->type_name("N");
  app.add_flag("--trust-network", settings.options.trust_network,
               "Allow listening beyond loopback with no key");
  auto* key =
      app.add_option("--key-file", key_file, "Admit only an end with the key in this file")->type_name("F");
  app.add_flag("--json", settings.json, "One JSON object a line per size, in place of the table");
  add_fabric_flags(app, settings.options.fabric);
  dpdk.add_to(app, settings.options.dpdk);
  if (tool.has_stream_flags) {
    app.add_option("--progress", settings.progress_seconds,
                   "The connecting end shows each rail's rate this often, on standard error; 0 for never.\n"
                   "On a terminal it does so unasked when there are several rails")
        ->type_name("[SECONDS]")
        ->transform(in_seconds)
        ->expected(0, 1)
        ->default_str(usual_progress_s);
  }

  if (!parse_flags(app, argc, argv)) return std::nullopt;

  if (key->count() != 0) settings.options.key = hr::read_key(key_file);
  require(settings.device >= 0, "--device takes the number of a GPU, from 0");
  // A listener may yet be asked for CUDA memory by the other end.
  require(app.count("--device") == 0 || memory == "cuda" || listen->count() != 0,
          "--device goes with --memory cuda");
  if (listen->count() + connect->count() != 0 && settings.listen.empty() && settings.connect.empty()) {
    throw std::invalid_argument("--listen and --connect take an address, as host:port");
  }
  const bool seconds_in_range = settings.seconds > 0 && settings.seconds <= longest_run_s;  // false for NaN
  if (!seconds_in_range) throw std::invalid_argument("--seconds must be more than 0 and at most 86400");
  settings.cpus = cores_of(cpus);
  require(settings.rails >= 1 && settings.rails <= 4, "--rails takes 1 to 4");
  const std::uint32_t count = settings.options.tcp.connections;
  require(connections->count() == 0 || (count >= 1 && count <= 64), "--connections takes 1 to 64");
  // On one host `auto` would take shared memory, and the flag would do nothing.
  const bool both_ends = listen->count() + connect->count() == 0;
  if (count > 1 && both_ends && settings.transport == "auto") settings.transport = "tcp";
  require(count <= 1 || (settings.transport != "shm" && settings.transport != "rdma" &&
                         settings.transport != "fabric" && settings.transport != "dpdk"),
          "--connections goes with a --transport that has tcp");
  require(settings.idle_channels <= 4096, "--idle-channels takes 0 to 4096");
  const double every = settings.progress_seconds;
  require(every == 0 || (every >= 0.001 && every <= longest_run_s),
          "--progress takes 0, or 0.001 to 86400 seconds");

  if (!tool.cases.empty() && settings.listen.empty()) {
    const auto named = std::ranges::find(tool.cases, case_name);
    require(named != tool.cases.end(), "name one of the cases that --help lists");
    settings.chosen_case = static_cast<std::size_t>(named - tool.cases.begin());
  }
  if (tool.has_stream_flags) {
    require(app.count("--threads") == 0 || (settings.threads >= 1 && settings.threads <= 64),
            "--threads takes 1 to 64");
    settings.progress_asked = app.count("--progress") != 0;
    if (!settings.progress_asked && isatty(STDERR_FILENO) != 0)
      settings.progress_seconds = std::stod(usual_progress_s);
  }
  settings.options.schedule = schedule.options();
  check_fabric_flags(app, settings);
  dpdk.apply(app, settings);
  for (const std::string& item : items_of(sizes)) settings.sizes.push_back(size_of("--size", item));
  settings.working_set = size_of("--working-set", working_set);
  settings.shape = shape.shape(settings);
  settings.memory = memories.at(memory);
  settings.options.tcp.io = tcp_ios.at(tcp_io);
  return settings;
}

}  // namespace bench
