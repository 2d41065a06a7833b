// The command line that the tools share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "host.hpp"

namespace bench {

/// What tells one tool from another on the command line.
struct Identity {
  std::string name;
  std::string summary;
  std::string default_sizes;
  /// Whether it takes --progress, --op, --piece, --direct and --threads.
  bool has_stream_flags = false;
  /// If there are any, the connecting end must name one.
  std::vector<std::string> cases{};
};

/// It crosses the wire.
enum class MemoryKind : std::uint64_t { host, pinned, cuda };

/// It crosses the wire.
enum class Operation : std::uint32_t { send, write, read };

/// How each message of a run is moved. It crosses the wire.
struct Shape {
  Operation operation = Operation::send;
  /// Whether the listener's window is a direct exposure. In version 2 these bytes are zero.
  std::uint32_t direct = 0;
  /// The size of its shuffled pieces. Zero leaves it whole.
  std::uint64_t piece = 0;

  friend bool operator==(const Shape&, const Shape&) = default;
};

/// In the order of `Operation`.
inline constexpr std::array operation_names{"send", "write", "read"};

enum class Congestion { swift, cubic };

struct Settings {
  /// An index into `Identity::cases`.
  std::size_t chosen_case = 0;
  std::string transport = "auto";
  /// Of the DPDK rails that this end sends on.
  Congestion congestion = Congestion::swift;
  std::string listen;
  std::string connect;
  /// How many loopback addresses to use when both ends run here.
  unsigned rails = 1;
  /// Further channels between the two nodes, which carry nothing.
  unsigned idle_channels = 0;
  std::vector<std::size_t> sizes;
  Shape shape;
  /// The progress threads of this end's engine. Zero for a plain node.
  unsigned threads = 0;
  double seconds = 1;
  std::vector<unsigned> cpus;
  MemoryKind memory = MemoryKind::host;
  /// This end's GPU, whichever end asks for CUDA memory.
  int device = 0;
  std::size_t working_set = 0;
  bool verify = false;
  bool json = false;
  /// Between two lines of progress. Zero for none.
  double progress_seconds = 0;
  /// Unasked, progress is shown only when there are several rails.
  bool progress_asked = false;
  hr::Options options;
};

/// Gives nothing once it has printed the help. Throws for a flag that cannot be used.
std::optional<Settings> parse_settings(const Identity& tool, int argc, char** argv);

/// Throws for a transport that is unknown, not built in, or unusable on this machine.
hr::AnyNode make_node(const Settings& settings);

/// The same, but under --threads it makes an engine.
Host make_host(const Settings& settings);

}  // namespace bench
