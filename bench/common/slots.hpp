// The memory that one end's messages come from or land in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "host.hpp"
#include "layout.hpp"
#include "settings.hpp"

namespace bench {

/// What the connecting end asks for at one size. It crosses the wire, so every field is a plain number.
struct Plan {
  std::uint64_t size = 0;
  std::uint64_t working_set = 0;
  MemoryKind memory = MemoryKind::host;
  std::uint64_t verify = 0;
};

/// A buffer cut into places for messages: one, or enough for the working set, and under --verify one for
/// each message in flight.
class Slots {
 public:
  Slots() = default;
  Slots(Host& host, const Plan& plan, Layout layout, std::size_t in_flight, hr::Memory memory);

  std::size_t count() const { return count_; }
  const Layout& layout() const { return layout_; }
  bool scattered() const { return scattered_; }
  hr::Buffer& buffer() { return buffer_; }
  std::size_t offset_of(std::size_t slot) const { return slot * stride_; }

  /// Gives `cursor`, which starts from 0, and moves it on to the next slot.
  std::size_t advance(std::size_t& cursor) const {
    const std::size_t slot = cursor;
    cursor = slot + 1 == count_ ? 0 : slot + 1;
    return slot;
  }

  /// The message in a slot that is not scattered.
  hr::Slice whole(std::size_t slot) { return buffer_.slice(offset_of(slot), layout_.size()); }
  hr::Slice next(std::size_t& cursor) { return whole(advance(cursor)); }

  /// The message in a scattered slot, in order.
  std::span<const hr::Slice> pieces(std::size_t slot) const {
    return std::span{pieces_}.subspan(slot * layout_.pieces(), layout_.pieces());
  }

  /// Writes the pattern of message `number`, each byte in its place.
  void fill(std::size_t slot, std::uint64_t number);
  /// Throws unless the slot holds what `fill` writes.
  void check(std::size_t slot, std::uint64_t number);

 private:
  void in_steps(std::size_t slot, const auto& work);

  Host* host_ = nullptr;
  Layout layout_;
  bool scattered_ = false;
  std::size_t stride_ = 0;
  std::size_t count_ = 0;
  hr::Buffer buffer_;
  /// Of every slot, if they are scattered.
  std::vector<hr::Slice> pieces_;
};

/// How many messages a stream keeps in flight.
std::size_t stream_window(const Layout& layout);

/// Lowers `in_flight` so that distinct pinned slots take at most half of the memlock limit. The transports
/// may need the rest.
std::size_t fit_memlock(const Plan& plan, const Layout& layout, std::size_t in_flight);

}  // namespace bench
