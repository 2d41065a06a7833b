// A program's way to the network, which is the launcher's process or, for instant NICs, part of this one.
#pragma once

#include <mutex>
#include <string>

#include "verbs/network/interface.hpp"

namespace soft_verbs {

SharedMemory& shared_memory();

// Lets instant NICs try again what had to wait.
void resume_waiting_work();

// Its descriptor stands for one of the kernel's. One connection carries commands, or else events.
class Connection {
 public:
  // On failure `fd` is negative, and `errno` is set.
  Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] Handle handle() const { return handle_; }

  Reply call(const Command& command);
  void ring(Handle queue_pair, Ring<WorkRequest>& sends);
  // Gives `error`.
  int break_rule(int error, const std::string& rule);
  // Blocks unless the descriptor is set not to. Gives false, with `errno` set, if there is no event.
  bool next_event(Event& event) const;

 private:
  bool receive(Reply& reply) const;

  int fd_ = -1;
  int network_fd_ = -1;  // the other end, if the network is in this process
  Handle handle_ = 0;
  std::mutex calling_;
};

}  // namespace soft_verbs
