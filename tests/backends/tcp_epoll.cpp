// Tcp on epoll.
#include "support/nodes.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<TcpNode>();
  backend.options.tcp.io = hr::TcpIo::epoll;
  backend.rails = {"tcp"};
  backend.detail = "epoll";
  backend.copies = {.at_sender = 1, .at_receiver = 1};
  return backend;
}
