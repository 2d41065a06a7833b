// Reads a value in the format of codec_format.hpp, as its pickle and the list of its parts.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "codec.hpp"
#include "codec_torch.hpp"
#include "codec_views.hpp"

namespace binding::codec {

/// `next_apart(layout)` makes each part that is not in the head.
template <class NextApart>
py::tuple read_head(ConstBytes head, NextApart next_apart) {
  HeadReader reader{head};
  const Preamble preamble = reader.preamble();
  const ConstBytes pickle = reader.bytes(preamble.pickle_size);
  py::list parts;
  for (std::uint64_t number = 0; number < preamble.parts; ++number) {
    const PartRecord record = reader.record();
    const Layout layout = reader.layout(record);
    parts.append(record.place == Place::apart ? next_apart(layout)
                                              : Torch::get().copy(layout, reader.bytes(layout.size())));
  }
  reader.expect_end();
  return py::make_tuple(py::bytes{reinterpret_cast<const char*>(pickle.data()), pickle.size()}, parts);
}

inline py::tuple unpack_bytes(const py::bytes& data) {
  const std::string_view head = data;
  return read_head(std::as_bytes(std::span{head}),
                   [](const Layout& /*layout*/) -> py::object { throw_malformed("a tensor is missing"); });
}

/// Unpacks the batches of one loader.
class Unpacker {
 public:
  Unpacker() = default;
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;
  ~Unpacker() { close(); }

  py::tuple unpack(Incoming& incoming) {
    discards_->count_decode();
    const auto held = std::make_shared<HeldBatch>(std::move(incoming.batch));
    const std::vector<headrace::feed::Tensor> tensors = held->tensors();
    if (tensors.empty()) throw_malformed("the batch is empty");
    std::size_t used = 1;
    const py::tuple unpacked = read_head(tensors.front().slice().bytes(), [&](const Layout& layout) {
      if (used == tensors.size()) throw_malformed("a tensor is missing");
      const headrace::feed::Tensor& tensor = tensors[used];
      ++used;
      const ConstBytes memory = tensor.slice().bytes();
      if (memory.size() != layout.size()) throw_malformed("the bytes of a tensor do not fit its shape");
      return Torch::get().view(layout, const_cast<std::byte*>(memory.data()),
                               std::make_unique<View>(held, tensor.name(), discards_));
    });
    if (used != tensors.size()) throw_malformed("the batch has a tensor too many");
    discards_->add(held, tensors.front().name(), head_decodes);
    return unpacked;
  }

  void close() { discards_->close(); }

 private:
  /// The head is dead from the start, so its wait must outlast a trainer that reads a few batches ahead.
  static constexpr std::uint64_t head_decodes = 8;

  std::shared_ptr<DiscardQueue> discards_ = std::make_shared<DiscardQueue>();
};

}  // namespace binding::codec
