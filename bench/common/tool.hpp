// A tool is the traffic between its two ends and the figures drawn from it. `run_tool` does the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "link.hpp"
#include "report.hpp"
#include "settings.hpp"
#include "traffic.hpp"

namespace bench {

/// What one end did in one phase.
struct Usage {
  double seconds = 0;
  double cpu_seconds = 0;
  std::uint64_t arrivals = 0;
  std::uint64_t bytes_copied = 0;
};

/// The measured phase of one size, as the connecting end sees it.
struct Outcome {
  std::size_t size;
  Operation operation;
  Usage connector;
  Usage listener;
};

class Tool {
 public:
  Tool() = default;
  Tool(const Tool&) = delete;
  Tool& operator=(const Tool&) = delete;
  virtual ~Tool() = default;

  virtual Identity identity() const = 0;
  virtual std::unique_ptr<Traffic> make_traffic(const Setup& setup) { return make_stream(setup); }
  /// Runs one end's half of a phase.
  virtual void run(Traffic& traffic, Seconds duration, Progress& progress) {
    traffic.run(duration, progress);
  }

  /// After the measured phase, the listening end sends whatever else `figures` needs.
  virtual void tell(Link& /*link*/, const Traffic& /*traffic*/) {}
  virtual std::vector<Figure> figures(Link& link, const Traffic& traffic, const Outcome& outcome) = 0;
};

/// A tool's whole `main`.
int run_tool(Tool& tool, int argc, char** argv);

double process_cpu_seconds();

}  // namespace bench
