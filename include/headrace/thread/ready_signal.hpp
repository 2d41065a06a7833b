#pragma once

#include <sys/eventfd.h>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"

namespace headrace::detail {

/// Keeps a descriptor readable while a condition holds, for the caller's event loop. It makes no system call
/// until it is opened. Its owner serialises the calls.
class ReadySignal {
 public:
  /// Does nothing the second time.
  void open() {
    if (fd_) return;
    fd_ = Fd::open([this] { return ::eventfd(ready_ ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK); });
    if (!fd_) throw system_failure("cannot create a descriptor to wait on");
  }

  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

  void set(bool ready) noexcept {
    if (ready == ready_) return;
    ready_ = ready;
    if (!fd_) return;
    eventfd_t count = 0;
    if (ready) {
      ::eventfd_write(fd_.get(), 1);
    } else {
      ::eventfd_read(fd_.get(), &count);
    }
  }

 private:
  Fd fd_;
  bool ready_ = false;
};

}  // namespace headrace::detail
