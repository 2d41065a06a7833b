// Tcp on io_uring.
#include "support/nodes.hpp"
#include "support/process.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<TcpNode>();
  backend.options.tcp.io = hr::TcpIo::io_uring;
  backend.rails = {"tcp"};
  backend.detail = "io_uring";
  backend.copies = {.at_sender = 1, .at_receiver = 1};
  backend.missing = why_no_io_uring();
  return backend;
}
