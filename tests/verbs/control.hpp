// What tests may change in the software NICs, and read from them. README.md describes the NICs.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace soft_verbs {

enum class Link : std::uint8_t {
  up,
  down,    // the port says so, and has raised an asynchronous event
  silent,  // the port is active, and no packet gets through
  held,    // work waits without timing out
  fatal,   // the device has raised IBV_EVENT_DEVICE_FATAL, and no packet gets through
};

// These count what this process has done, from before its last fork too.
struct Counters {
  std::size_t registrations = 0;
  std::size_t deregistrations = 0;
  std::size_t pinned_bytes = 0;  // as things are now
  std::size_t doorbells = 0;
  std::size_t requests = 0;
};

struct QueuePairCounters {
  std::uint32_t number = 0;
  const char* nic = "";
  std::size_t doorbells = 0;
  std::size_t requests = 0;
  std::size_t signalled = 0;
  std::size_t reads = 0;
  std::size_t writes = 0;
  std::size_t binds = 0;
  std::size_t bytes = 0;
  std::uint32_t ece_options = 0;  // as `ibv_set_ece` accepted them
  std::size_t path_mtu = 0;       // in bytes
};

// Call these while no other thread is in a verbs call. Those that name a NIC throw if there is none.
class Control {
 public:
  // From now on this process, and those that it forks, list only new NICs of this description, which is
  // written as HEADRACE_VERBS is. An empty one brings back the first NICs.
  virtual void use_nics(const std::string& description) = 0;
  // Lists only this NIC of those in use, or all of them if the name is empty.
  virtual void list_only(const std::string& nic) = 0;
  virtual void set_link(const std::string& nic, Link link) = 0;

  [[nodiscard]] virtual Counters counters() = 0;
  // Gives those that this process has now, oldest first.
  [[nodiscard]] virtual std::vector<QueuePairCounters> queue_pairs() = 0;

  // Gives the oldest rule that any process has broken, or an empty string. That one no longer fails the run.
  virtual std::string take_broken_rule() = 0;

 protected:
  ~Control() = default;
};

// Gives null unless the program runs under `soft_verbs`.
inline Control* control() {
  void* const symbol = ::dlsym(RTLD_DEFAULT, "soft_verbs_control");
  return symbol != nullptr ? reinterpret_cast<Control* (*)()>(symbol)() : nullptr;
}

}  // namespace soft_verbs
