// Shm with Tcp to fall back on. On one host, Shm carries everything.
#include "support/key.hpp"
#include "support/nodes.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<ShmTcpNode>();
  backend.rails = {"shm"};
  backend.copies = {.at_sender = 0, .at_receiver = 1};
  backend.stages_raw_spans = true;
  backend.options.key = some_key();
  return backend;
}
