// What the tools print: a table, or JSON lines.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "settings.hpp"

namespace bench {

struct Figure {
  std::string key;
  std::string heading;
  double value;
  int decimals;
};

struct RailShare {
  std::string transport;
  std::string address;
  std::string detail;
  std::uint64_t bytes;
  hr::RailState state;
  /// Since the channel opened.
  std::uint64_t failovers;
  std::uint64_t connections;
};

/// One way that an end's payload took to or from its GPU. It crosses the wire, so its text has a fixed size.
struct RouteShare {
  hr::GpuRoute route{};
  bool at_listener = false;
  std::array<char, 510> reason{};
  /// Sent and received.
  std::uint64_t bytes = 0;
};

/// A stretch of the measured phase, with the times at its end.
struct Interval {
  std::size_t size;
  /// The host's monotonic clock, for scripts that time their own doings against the run.
  double monotonic_s;
  double elapsed_s;
  double length_s;
  std::vector<RailShare> rails;
};

/// The measured phase of one size.
struct Row {
  std::size_t size = 0;
  std::vector<Figure> figures;
  /// Both directions together.
  std::uint64_t messages = 0;
  /// Both ends together.
  std::uint64_t bytes_copied = 0;
  std::vector<RailShare> rails;
  std::vector<RouteShare> gpu_routes;
  /// Each faster path that the connecting end did not use, with the reason.
  std::map<std::string, std::string> fallbacks;
};

class Report {
 public:
  explicit Report(const Settings& settings) : settings_{&settings} {}

  /// Prints at once, so that a long sweep shows progress.
  void add(const Row& row);
  /// Prints what belongs under the table.
  void finish() const;

 private:
  const Settings* settings_;
  bool headed_ = false;
  std::map<std::string, RailShare> rails_;
  std::map<std::string, std::uint64_t> route_bytes_;
  std::map<std::string, std::string> fallbacks_;
};

/// One line, on standard error.
void print_progress(const Settings& settings, const Interval& interval);

void print_listening(const Settings& settings, const std::string& address);

}  // namespace bench
