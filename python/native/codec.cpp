// The native half of `headrace._codec`.
#include "codec.hpp"

#include <pybind11/pybind11.h>

#include <utility>

#include "codec_collate.hpp"
#include "codec_decoder.hpp"
#include "codec_digest.hpp"
#include "codec_encoder.hpp"
#include "codec_opcodes.hpp"

namespace binding {

void bind_codec(py::module_& module) {
  using codec::Encoder;
  using codec::Unpacker;

  const py::class_<Outgoing> outgoing{module, "Outgoing"};
  const py::class_<Incoming> incoming{module, "Incoming"};
  const py::class_<codec::Stack> stack{module, "Stack"};

  py::class_<Encoder>(module, "Encoder")
      .def(py::init())
      .def("persistent_id", &Encoder::persistent_id)
      .def("write", &Encoder::write)
      .def("to_bytes", &Encoder::to_bytes);

  py::class_<Unpacker>(module, "Unpacker")
      .def(py::init())
      .def("unpack", &Unpacker::unpack)
      .def("close", &Unpacker::close);

  module.def("unpack_bytes", &codec::unpack_bytes);
  module.def("pickle_sets_state", [](const py::bytes& pickle) { return codec::pickle_sets_state(pickle); });
  module.def("convert", &codec::convert);
  module.def("collate", [](py::handle samples, py::object fallback, py::object custom_types) {
    return codec::Collation{std::move(fallback), std::move(custom_types)}(samples);
  });
  module.def("digest",
             [](py::handle value, py::object contents) { return codec::Digest{std::move(contents)}(value); });
}

}  // namespace binding
