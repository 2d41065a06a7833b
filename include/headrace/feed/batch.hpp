#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/feed/jagged.hpp"
#include "headrace/feed/loader/step_result.hpp"

namespace headrace::feed {

/// A batch holds named tensors in one buffer. Its memory goes back to the loader once it has gone, along with
/// every request and DLPack tensor made from it. It may move to any thread, and outlive its loader and its
/// worker. The tensors and slices that it gives are views, valid while it is.
class Batch {
 public:
  Batch() = default;

  /// It is false when default-constructed, moved from or released. The other calls but `release_after` then
  /// throw `Errc::invalid_handle`.
  explicit operator bool() const noexcept { return block() != nullptr; }

  [[nodiscard]] BatchId id() const { return result().id; }
  /// Says whether it is a worker's memory, used in place.
  [[nodiscard]] bool lent() const { return result().lent_request != 0; }

  /// Throws `Errc::bad_tensor`, with the names that there are, if it has no such tensor.
  [[nodiscard]] Tensor operator[](std::string_view name) const {
    if (const std::optional<Tensor> found = find(name)) return *found;
    std::string names;
    for (const detail::feed::TensorEntry& entry : result().header.entries()) {
      if (names.size() < 500) detail::append_item(names, detail::in_quotes(entry.name));
    }
    throw Error{Errc::bad_tensor, "the batch has no tensor " + detail::in_quotes(name) + "; it has " +
                                      (names.empty() ? "none" : names)};
  }

  /// Gives nothing if it has no such tensor.
  [[nodiscard]] std::optional<Tensor> find(std::string_view name) const {
    const detail::feed::TensorEntry* const entry = result().header.find(name);
    return entry != nullptr ? std::optional{view(*entry)} : std::nullopt;
  }

  /// Gives the tensors in the order that they were added.
  [[nodiscard]] std::vector<Tensor> tensors() const {
    std::vector<Tensor> all;
    all.reserve(result().header.entries().size());
    for (const detail::feed::TensorEntry& entry : result().header.entries()) all.push_back(view(entry));
    return all;
  }

  /// Gives what `add_jagged` wrote: the tensors `name.values`, `name.offsets` and perhaps `name.inverse`.
  /// Throws `Errc::bad_tensor` without the first two.
  [[nodiscard]] Jagged jagged(std::string_view name) const {
    const std::string stem{name};
    return {(*this)[stem + ".values"], (*this)[stem + ".offsets"], find(stem + ".inverse")};
  }

  /// Gives all the tensors together, for one upload. Each keeps its distance from the start.
  [[nodiscard]] ConstSlice slice() const {
    static_cast<void>(result());
    return impl_;
  }

  /// Says that this tensor will not be used again, so that its whole pages can go back to the system while
  /// the rest of the batch lives on. Its contents are then unspecified. Any thread may call it. Throws as
  /// `operator[]` does.
  void discard(std::string_view name) const {
    const ConstSlice memory = (*this)[name].slice();
    const detail::Piece& piece = detail::Internals::of(memory);
    result().discard({piece.data, piece.size});
  }

  /// Gives the batch up, but keeps its memory from reuse until the work now in the CUDA stream has ended.
  /// Throws as `Buffer::release_after` does.
  void release_after(CUstream_st* stream) { impl_.release_after(stream); }

 private:
  friend detail::Internals;

  explicit Batch(detail::BlockRef result) noexcept
      : impl_{detail::Internals::make<Buffer>(std::move(result))} {}

  [[nodiscard]] detail::Block* block() const noexcept { return detail::Internals::of(impl_).get(); }

  [[nodiscard]] detail::feed::StepResult& result() const {
    if (block() == nullptr) throw Error{Errc::invalid_handle, "the batch is empty, moved from or released"};
    return static_cast<detail::feed::StepResult&>(*block());
  }

  [[nodiscard]] Tensor view(const detail::feed::TensorEntry& entry) const {
    return detail::Internals::make<Tensor>(entry, *block(), result().read_only());
  }

  Buffer impl_;
};

}  // namespace headrace::feed
