// The link between the guest's two devices. Outside the guest, all of this throws.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace test {

// Runs a shell command, and gives what it printed.
std::string guest_shell(const std::string& command);

// Returns the bytes that have left the dialling end's side of the veth.
std::uint64_t bytes_across_veth();

// While it lives, the veth drops this share of the packets each way, and delays the rest.
class Loss {
 public:
  explicit Loss(int percent, std::chrono::milliseconds delay = {});
  Loss(const Loss&) = delete;
  Loss& operator=(const Loss&) = delete;
  ~Loss();

  // Counts the packets from the dialling end.
  [[nodiscard]] static std::uint64_t dropped();
};

}  // namespace test
