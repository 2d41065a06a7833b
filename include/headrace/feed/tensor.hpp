#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "headrace/feed/format/header.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace::feed {

/// A tensor of a batch is dense and row-major, and starts on a 64-byte boundary. It is a view, valid while
/// its batch is, as is all that it gives. Any thread may use it.
class Tensor {
 public:
  [[nodiscard]] std::string_view name() const noexcept { return entry_->name; }
  [[nodiscard]] DType dtype() const noexcept { return entry_->type; }
  [[nodiscard]] std::span<const std::int64_t> shape() const noexcept { return entry_->shape(); }
  /// Counts the elements.
  [[nodiscard]] std::size_t count() const { return entry_->size / size_of(dtype()); }

  /// Gives its memory, which is on the host or on a GPU.
  [[nodiscard]] ConstSlice slice() const noexcept { return detail::Internals::make<ConstSlice>(piece()); }

  /// Gives the same memory, to write to or to pass to `to_dlpack`. Throws `Errc::access_denied` if the batch
  /// is lent read-only.
  [[nodiscard]] Slice writable() const {
    if (!read_only_) return detail::Internals::make<Slice>(piece());
    throw Error{Errc::access_denied,
                "the batch is a worker's memory, lent read-only; set LoaderOptions::keep, or turn "
                "LoaderOptions::borrow off"};
  }

  /// Gives its elements. Throws `Errc::bad_tensor` for another type, and `Errc::wrong_memory` on a GPU.
  template <detail::feed::Element T>
  [[nodiscard]] std::span<const T> as() const {
    if (dtype_of<T> != dtype()) {
      throw Error{Errc::bad_tensor, "the tensor " + detail::in_quotes(name()) + " holds " +
                                        std::string{name_of(dtype())} + ", not " +
                                        std::string{name_of(dtype_of<T>)}};
    }
    return {reinterpret_cast<const T*>(slice().bytes().data()), count()};
  }

 private:
  friend detail::Internals;

  Tensor(const detail::feed::TensorEntry& entry, detail::Block& batch, bool read_only) noexcept
      : entry_{&entry}, batch_{&batch}, read_only_{read_only} {}

  [[nodiscard]] detail::Piece piece() const noexcept {
    return {batch_->bytes.data() + entry_->offset, entry_->size, batch_};
  }

  const detail::feed::TensorEntry* entry_;
  detail::Block* batch_;
  bool read_only_;
};

}  // namespace headrace::feed
