// Child processes, and the memory that they share with the tool.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace bench::feed {

/// A forked child, which is killed when this object or this process goes. Start it before any thread.
class Process {
 public:
  /// Sends a line to the parent.
  using Say = std::function<void(const std::string&)>;

  /// What `body` throws is kept for `hear`, so that many processes make one line between them.
  Process(std::string name, const std::function<void(const Say&)>& body);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }

  /// Waits for the child's next line. Throws if it fails or ends instead.
  std::string hear();

  /// The signal that has killed or stopped it, or zero.
  int halted_by() const;

 private:
  std::string name_;
  pid_t pid_ = 0;
  int lines_ = -1;
};

/// Counters, zero at first, that this process shares with the children it starts later.
class SharedCounters {
 public:
  using Counter = std::atomic<std::uint32_t>;

  explicit SharedCounters(std::size_t count);
  SharedCounters(const SharedCounters&) = delete;
  SharedCounters& operator=(const SharedCounters&) = delete;
  ~SharedCounters();

  std::size_t size() const { return counters_.size(); }
  Counter& operator[](std::size_t index) const { return counters_[index]; }

 private:
  std::span<Counter> counters_;
};

}  // namespace bench::feed
