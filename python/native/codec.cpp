#include "codec.hpp"

namespace binding {

void bind_codec(pybind11::module_& module) {
  const pybind11::class_<Outgoing> outgoing{module, "Outgoing"};
  const pybind11::class_<Incoming> incoming{module, "Incoming"};
}

}  // namespace binding
