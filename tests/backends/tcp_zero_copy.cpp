// Tcp with SEND_ZC forced, so that sources are released by the kernel's notifications.
#include "support/nodes.hpp"
#include "support/process.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<TcpNode>();
  backend.options.tcp.io = hr::TcpIo::io_uring;
  backend.options.tcp.zero_copy = hr::TcpZeroCopy::always;
  backend.rails = {"tcp"};
  backend.detail = "io_uring";
  backend.copies = {.at_sender = 1, .at_receiver = 1};  // on loopback the kernel copies all the same
  backend.missing = why_no_io_uring();
  return backend;
}
