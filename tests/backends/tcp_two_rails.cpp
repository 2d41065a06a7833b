// Tcp with a rail to each of two addresses.
#include "support/key.hpp"
#include "support/nodes.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<TcpNode>();
  backend.listen = "127.0.0.1:0,127.0.0.2:0";
  backend.rails = {"tcp", "tcp"};
  backend.copies = {.at_sender = 1, .at_receiver = 1};
  backend.options.key = some_key();
  return backend;
}
