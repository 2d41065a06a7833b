// A tool is the loops of its two ends and the figures drawn from them. `run_tool` does the rest.
#pragma once

#include <cstddef>
#include <cstdint>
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
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_copied = 0;
};

/// The measured phase of one size, as the connecting end sees it.
struct Outcome {
  std::size_t size;
  Usage connector;
  Usage listener;
};

/// One end's part in the traffic at one size. A direction that the tool does not use takes no memory.
struct Traffic {
  Outbox out;
  Inbox in;
};

/// At each size, `lead` and `follow` run twice: to warm up, then to measure. The inbox of either end is open
/// while they run.
class Tool {
 public:
  Tool() = default;
  Tool(const Tool&) = delete;
  Tool& operator=(const Tool&) = delete;
  virtual ~Tool() = default;

  virtual Identity identity() const = 0;
  /// Whether the listener sends too.
  virtual bool replies() const { return false; }
  virtual std::size_t in_flight(std::size_t size) const { return stream_window(size); }

  /// The connecting end's loop.
  virtual void lead(Traffic& traffic, Seconds duration) = 0;
  /// The listening end's loop, which ends when its inbox does.
  virtual void follow(Traffic& traffic) = 0;

  /// After the measured phase, the listening end sends whatever else `figures` needs.
  virtual void tell(Link& /*link*/) {}
  virtual std::vector<Figure> figures(Link& link, const Outcome& outcome) = 0;
};

/// A tool's whole `main`.
int run_tool(Tool& tool, int argc, char** argv);

double process_cpu_seconds();

}  // namespace bench
