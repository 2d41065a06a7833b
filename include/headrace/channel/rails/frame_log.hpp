#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail {

/// Holds frames that wait for room on a rail and, when they may have to be sent again, for acknowledgement.
class FrameLog {
 public:
  [[nodiscard]] bool empty() const noexcept { return bytes_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_.size(); }
  [[nodiscard]] bool all_sent() const noexcept { return sent_ == bytes_.size(); }
  /// These counts wrap, as they do on the wire.
  [[nodiscard]] std::uint32_t appended() const noexcept { return appended_; }
  [[nodiscard]] std::uint32_t dropped() const noexcept { return dropped_; }

  void reserve(std::size_t size) { bytes_.reserve(size); }

  /// `payload` is how much of the body is the user's.
  void append(FrameHeader header, ConstBytes body, std::size_t payload) {
    bytes_.append(bytes_of(
        Entry{header, static_cast<std::uint32_t>(body.size()), static_cast<std::uint32_t>(payload)}));
    bytes_.append(body);
    ++appended_;
  }

  /// Offers the unsent frames in order, until `send` returns false. A frame that is offered again has no
  /// payload, so that it is counted once. It gives how many went.
  template <class Send>
  std::uint32_t send(Send send) {
    std::uint32_t count = 0;
    for (; !all_sent(); ++count) {
      std::byte* const at = bytes_.content().data() + sent_;
      const auto entry = load<Entry>(at);
      if (!send(entry.header, ConstBytes{at + sizeof entry, entry.body}, entry.payload)) break;
      store(at, Entry{entry.header, entry.body, 0});
      sent_ += sizeof entry + entry.body;
    }
    return count;
  }

  /// Makes everything that is kept unsent again.
  void rewind() noexcept { sent_ = 0; }

  /// Forgets the oldest frames.
  void drop(std::uint32_t count) noexcept {
    HEADRACE_ASSERT(count <= appended_ - dropped_, "the log drops only frames that it holds");
    for (; count != 0; --count, ++dropped_) {
      const std::size_t size = sizeof(Entry) + load<Entry>(bytes_.content().data()).body;
      sent_ -= std::min(sent_, size);
      bytes_.consume(size);
    }
  }

 private:
  struct Entry {
    FrameHeader header;
    std::uint32_t body;
    std::uint32_t payload;
  };

  ByteQueue bytes_;
  std::size_t sent_ = 0;
  std::uint32_t appended_ = 0;
  std::uint32_t dropped_ = 0;
};

}  // namespace headrace::detail
