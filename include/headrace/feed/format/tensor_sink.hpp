#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "headrace/feed/types/dtype.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail::feed {

/// A `BatchWriter` puts its tensors here. It is an interface so that users' files need not read the worker.
class TensorSink {
 public:
  virtual Bytes add(std::string_view name, DType type, std::span<const std::int64_t> shape) = 0;
  virtual void attach(std::string_view name, DType type, std::span<const std::int64_t> shape,
                      const Piece& source, const std::shared_ptr<const void>& owner) = 0;
  virtual void reserve(std::size_t size) = 0;

 protected:
  ~TensorSink() = default;
};

}  // namespace headrace::detail::feed
