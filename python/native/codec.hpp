// The two ends of the codec, which carries any Python value in a batch.
#pragma once

#include <pybind11/pybind11.h>

#include "headrace/feed/batch.hpp"
#include "headrace/feed/batch_writer.hpp"

namespace binding {

/// A batch that a worker's callback is making.
struct Outgoing {
  /// It is null once the callback has ended.
  headrace::feed::BatchWriter* writer;
};

/// A batch that has arrived. Decoding takes it.
struct Incoming {
  headrace::feed::Batch batch;
};

void bind_codec(pybind11::module_& module);

}  // namespace binding
