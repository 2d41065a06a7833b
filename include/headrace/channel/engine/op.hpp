#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/channel/engine/coverage.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/flow.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/tag.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

class ChannelImpl;

/// The list that an op waits in: for room, for a message, for a rail, or for the channel's state.
struct Queued;
/// The list that an op counts in: the sends that a flush must follow, or a window's users.
struct Tracked;

/// One request in progress, or the serving of one of the peer's. Ops are recycled.
struct alignas(cache_line) Op : Hook<Queued>, Hook<Tracked> {
  enum class Kind : std::uint8_t { send, recv, write, read, serve_write, serve_read, flush, close, ready };
  enum class Stage : std::uint8_t {
    /// The peer knows nothing of it.
    waiting,
    /// The peer knows of it, and no payload has moved.
    announced,
    /// It has begun: ending it early takes the channel down.
    moving,
    ended,
  };

  /// How far a copy from GPU to GPU has got.
  enum class Ipc : std::uint8_t { none, offered, copying, copied };

  // A small receive touches only the first two cache lines, which end inside `memory`.
  Kind kind = Kind::send;
  Stage stage = Stage::ended;
  ShortCode error;
  /// The engine's `BlockRefCache` keeps its memory alive.
  bool tenant = false;
  /// Nothing after `memory` was used.
  bool light = false;
  ChannelImpl* link = nullptr;
  /// What a receive accepts; and, once known, the message's tag.
  TagFilter filter;
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
  /// A receive's place among receives.
  std::uint64_t sequence = 0;
  Segments memory;

  /// It ends only once the peer says `done`.
  bool awaits_done = false;
  Priority priority = Priority::bulk;
  Ipc ipc = Ipc::none;
  /// A NIC has been told to write to its device memory.
  bool needs_flush = false;
  /// The transfer's number, or zero while it has none.
  std::uint64_t id = 0;
  /// Bytes given to rails or claimed by them, and bytes that they are done with.
  std::uint64_t started = 0;
  std::uint64_t finished = 0;
  /// A matched receive: its message's place among messages.
  std::uint64_t message = 0;
  std::uint64_t window = 0;
  std::uint64_t window_offset = 0;
  BlockRef pool;
  BlockRef lease;
  /// The ranges that rails have claimed.
  Coverage claims;

  [[nodiscard]] bool ended() const noexcept { return stage == Stage::ended; }
  [[nodiscard]] bool serves() const noexcept { return kind == Kind::serve_write || kind == Kind::serve_read; }
  [[nodiscard]] bool receives() const noexcept {
    return kind == Kind::recv || kind == Kind::read || kind == Kind::serve_write;
  }

  /// The range will have to come again.
  void unclaim(std::uint64_t offset, std::uint64_t length) noexcept {
    started -= length;
    claims.remove(offset, length);
  }
};

/// A part of an op's payload.
struct Chunk {
  Op* op = nullptr;
  std::uint64_t offset = 0;
  std::size_t length = 0;
  /// It lands in a staging slot, and goes on to a GPU from there.
  bool staged = false;
};

}  // namespace headrace::detail
