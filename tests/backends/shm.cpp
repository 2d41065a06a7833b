// Shm alone.
#include "support/nodes.hpp"

test::Backend test::backend() {
  Backend backend = Backend::of<ShmNode>();
  backend.rails = {"shm"};
  backend.copies = {.at_sender = 0, .at_receiver = 1};
  backend.stages_raw_spans = true;
  return backend;
}
