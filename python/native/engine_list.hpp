#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "engine_memory.hpp"
#include "gil.hpp"
#include "headrace/channel/piece_list.hpp"

namespace binding::engine {

/// Views an array that Python has made contiguous, aligned and of uint64.
class Column {
 public:
  explicit Column(const py::buffer& array) : view_{array.request()} {}

  [[nodiscard]] std::span<const std::uint64_t> values() const noexcept {
    return {static_cast<const std::uint64_t*>(view_.ptr), static_cast<std::size_t>(view_.size)};
  }

 private:
  py::buffer_info view_;
};

/// A list, with the memory that its pieces lie in.
struct PieceList {
  /// The three arrays are equally long.
  static PieceList from_offsets(MemoryRef memory, const py::buffer& local_offsets,
                                const py::buffer& remote_offsets, const py::buffer& sizes) {
    const Column local{local_offsets};
    const Column remote{remote_offsets};
    const Column size{sizes};
    hr::PieceList list;
    {
      const WithoutGil released;
      list = prepare(*memory, local.values(), remote.values(), size.values());
    }
    return {std::move(memory), std::move(list)};
  }

  static PieceList from_blocks(MemoryRef memory, const py::buffer& local_blocks,
                               const py::buffer& remote_blocks, std::size_t block_size) {
    const Column local{local_blocks};
    const Column remote{remote_blocks};
    hr::PieceList list;
    {
      const WithoutGil released;
      list = hr::PieceList::blocks(memory->slices(), local.values(), remote.values(), block_size);
    }
    return {std::move(memory), std::move(list)};
  }

  /// Finds the first piece that is at fault whatever the window is.
  [[nodiscard]] std::optional<std::size_t> first_invalid() const noexcept {
    const auto fault =
        hr::detail::Internals::of(list)->check(std::numeric_limits<std::uint64_t>::max(), false);
    return fault ? std::optional{fault->piece} : std::nullopt;
  }

  MemoryRef memory;
  hr::PieceList list;

 private:
  /// Unlike a `ListPiece`, a piece here may run from one object of the memory into the next.
  static hr::PieceList prepare(const Memory& memory, std::span<const std::uint64_t> local,
                               std::span<const std::uint64_t> remote, std::span<const std::uint64_t> sizes) {
    namespace detail = hr::detail;
    detail::Segments segments;
    detail::Source{memory.slices()}.copy_to(segments);
    auto prepared = std::make_shared<detail::PreparedList>();
    prepared->reserve(local.size());
    for (std::size_t piece = 0; piece < local.size(); ++piece)
      prepared->append(segments, {local[piece], sizes[piece]}, remote[piece]);
    return detail::Internals::make<hr::PieceList>(
        std::shared_ptr<const detail::PreparedList>{std::move(prepared)});
  }
};

}  // namespace binding::engine
