#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "headrace/channel/data_argument.hpp"
#include "headrace/core/tag.hpp"
#include "headrace/memory/prepared_list.hpp"

namespace headrace {

class PieceList;

/// Local memory, and the offset in the peer's window at which it is written or from which it is read. Like
/// a slice, it owns nothing.
class ListPiece {
 public:
  /// A read-only slice can only be written from.
  template <std::convertible_to<ConstSlice> Data>
  ListPiece(Data&& local, std::uint64_t remote_offset) noexcept
      : local_{std::forward<Data>(local)},
        remote_offset_{remote_offset},
        writable_{std::convertible_to<Data, Slice>} {}

 private:
  friend PieceList;

  ConstSlice local_;
  std::uint64_t remote_offset_;
  bool writable_;
};

/// The pieces of one read or write, prepared once for any number of requests. It never changes, is cheap to
/// copy, and may be used by any threads and nodes at once. It keeps its buffers alive, but not raw memory.
/// A piece that is out of range fails each request that uses the list, with `Result::piece`. The calls that
/// make one throw `Errc::bad_size` for more than 2^26 pieces.
class PieceList {
 public:
  /// A list of no pieces.
  PieceList() = default;

  template <class Range>
    requires requires(const Range& range) {
      { *std::begin(range) } -> std::convertible_to<ListPiece>;
    }
  PieceList(const Range& pieces) : impl_{prepare(pieces)} {}

  PieceList(std::initializer_list<ListPiece> pieces) : impl_{prepare(pieces)} {}

  /// Pairs block `local_blocks[i]` of `local` with block `remote_blocks[i]` of the window. `local` is a
  /// slice, or a list of slices that is addressed end to end. The blocks are any sized ranges of integers.
  /// Throws `Errc::bad_size` if their lengths differ, or the block size is zero.
  template <std::convertible_to<detail::Source> Data = std::initializer_list<Slice>,
            class Local = std::initializer_list<std::uint64_t>,
            class Remote = std::initializer_list<std::uint64_t>>
  [[nodiscard]] static PieceList blocks(Data&& local, const Local& local_blocks, const Remote& remote_blocks,
                                        std::size_t block_size) {
    check_blocks(std::size(local_blocks), std::size(remote_blocks), block_size);
    auto list = std::make_shared<detail::PreparedList>();
    list->reserve(std::size(local_blocks));
    if (!std::convertible_to<Data, detail::Destination>) list->mark_read_only();
    detail::Segments memory;
    detail::Source{std::forward<Data>(local)}.copy_to(memory);
    auto remote_block = std::begin(remote_blocks);
    for (const auto local_block : local_blocks) {
      const std::optional<std::uint64_t> from = offset_of(local_block, block_size);
      const std::optional<std::uint64_t> to = offset_of(*remote_block, block_size);
      ++remote_block;
      if (from && to) {
        list->append(memory, {*from, block_size}, *to);
      } else {
        list->append_invalid();
      }
    }
    return PieceList{std::shared_ptr<const detail::PreparedList>{std::move(list)}};
  }

  [[nodiscard]] std::size_t pieces() const noexcept { return impl_ ? impl_->remote().size() : 0; }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return impl_ ? impl_->local().size() : 0; }

 private:
  friend detail::Internals;

  explicit PieceList(std::shared_ptr<const detail::PreparedList> list) noexcept : impl_{std::move(list)} {}

  template <class Range>
  static std::shared_ptr<const detail::PreparedList> prepare(const Range& pieces) {
    auto list = std::make_shared<detail::PreparedList>();
    if constexpr (requires { std::size(pieces); }) list->reserve(std::size(pieces));
    for (const ListPiece piece : pieces) {
      if (!piece.writable_) list->mark_read_only();
      list->append(detail::Internals::of(piece.local_), piece.remote_offset_);
    }
    return list;
  }

  static void check_blocks(std::size_t local_count, std::size_t remote_count, std::size_t block_size) {
    if (block_size == 0) throw Error{Errc::bad_size, "the size of a block must be above zero"};
    if (local_count == remote_count) return;
    throw Error{Errc::bad_size, "a list needs one remote block for each local block, and has " +
                                    std::to_string(local_count) + " local and " +
                                    std::to_string(remote_count) + " remote"};
  }

  /// Gives nothing for a negative index, or one whose offset overflows.
  template <std::integral Index>
  static std::optional<std::uint64_t> offset_of(Index block, std::size_t block_size) noexcept {
    std::uint64_t offset = 0;
    if (__builtin_mul_overflow(block, block_size, &offset)) return std::nullopt;
    return offset;
  }

  /// It is null when default-constructed or moved from.
  std::shared_ptr<const detail::PreparedList> impl_;
};

/// A message that follows a write. The window's owner receives it like any other, and only once every byte
/// of that write is in place. The call copies the bytes, which are host memory.
struct Notice {
  Tag tag;
  // The initialiser lets a notice be only a tag, without a warning.
  std::span<const std::byte> bytes{};  // NOLINT(readability-redundant-member-init)
};

}  // namespace headrace
