#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/shm/copier.hpp"

// A ring has one writer, and its reader may be unable to write to it. A record starts on a cache line, with
// an 8-byte word (stamp, length, kind), a header of 16 bytes, and the body. The stamp comes from the record's
// position, so the word is also the ready flag, and a body of up to 40 bytes shares its line.
//
// The frames of a burst share one record, a batch, in which they are packed from the second line on. The
// reader then takes fewer lines, and none that the writer is still filling. A long payload also starts on the
// second line, since whole lines are quicker to copy.
namespace headrace::detail::shm {

inline constexpr std::size_t ring_size = 512 * kib;
inline constexpr std::size_t record_prefix = 24;
inline constexpr std::size_t first_line_body = cache_line - record_prefix;
inline constexpr std::size_t max_payload = 32 * kib;
inline constexpr std::size_t max_body = first_line_body + max_payload;
/// These limit the body of a batch, and the body of a frame that opens one.
inline constexpr std::size_t max_batch = 4 * kib - record_prefix;
inline constexpr std::size_t max_batched_body = kib;

enum class RecordKind : std::uint8_t {
  none,
  padding,
  frame,
  staged_chunk,
  mapped_chunk,
  unmap,
  batch,
  long_frame,
  malformed
};

/// A `mapped_chunk` record has this as its body.
struct MappedChunk {
  std::uint64_t region_id;
  std::uint64_t offset;
  std::uint64_t length;
};

inline std::uint64_t load_shared(const std::byte* word) noexcept {
  return __atomic_load_n(reinterpret_cast<const std::uint64_t*>(word), __ATOMIC_ACQUIRE);
}

inline void store_shared(std::byte* word, std::uint64_t value) noexcept {
  __atomic_store_n(reinterpret_cast<std::uint64_t*>(word), value, __ATOMIC_RELEASE);
}

constexpr std::uint32_t stamp_at(std::uint64_t position) noexcept {
  return static_cast<std::uint32_t>(position / cache_line + 1);
}

constexpr std::uint64_t word_at(std::uint64_t position, RecordKind kind, std::size_t body) noexcept {
  return stamp_at(position) | std::uint64_t{body} << 32 |
         std::uint64_t{static_cast<std::uint8_t>(kind)} << 56;
}

constexpr std::size_t record_size(std::size_t body) noexcept {
  return round_up(record_prefix + body, cache_line);
}

class RingWriter {
 public:
  RingWriter() = default;
  /// `consumed` is where the reader publishes its position.
  RingWriter(std::byte* ring, const std::byte* consumed) noexcept : ring_{ring}, consumed_{consumed} {}

  [[nodiscard]] std::uint64_t position() const noexcept { return position_; }

  /// Reads the reader's position again. A reader that lies about it only garbles what it reads itself.
  std::uint64_t refresh_consumed() noexcept {
    seen_consumed_ = std::min(load_shared(consumed_), position_);
    return seen_consumed_;
  }

  /// Returns whether a body of this size can be written now.
  bool fits(std::size_t body_size) noexcept {
    HEADRACE_ASSERT(batch_next_ == nullptr,
                    "an open batch is closed before room is sought for another record");
    const std::size_t size = record_size(body_size);
    const std::size_t to_end = ring_size - position_ % ring_size;
    // It needs one line more, which `publish` may have to clear.
    const std::uint64_t end = position_ + size + (size > to_end ? to_end : 0) + cache_line;
    return end - seen_consumed_ <= ring_size || end - refresh_consumed() <= ring_size;
  }

  /// The caller has checked that the body fits.
  template <WireValue Header>
  void write(RecordKind kind, const Header& header, ConstBytes body) noexcept {
    static_assert(sizeof header == record_prefix - 8);
    const std::size_t size = record_size(body.size());
    std::byte* const record = begin_record(size);
    // The reader spins on the first line, so that is written last and taken from it only once.
    if (body.size() > first_line_body) {
      copy_bytes(record + cache_line, body.data() + first_line_body, body.size() - first_line_body);
      std::memcpy(record + record_prefix, body.data(), first_line_body);
    } else {
      copy_bytes(record + record_prefix, body.data(), body.size());
    }
    store(record + 8, header);
    publish(kind, body.size(), size);
    if (size <= 4 * cache_line) clear_ahead();
  }

  /// Writes a body of `first_line_body` unused bytes and then the payload. The caller has checked that this
  /// fits. A `lone` record is not part of a burst.
  template <WireValue Header>
  void write_long(RecordKind kind, const Header& header, ConstBytes payload, bool lone) noexcept {
    std::byte* const record = begin_record(record_size(first_line_body + payload.size()));
    copy_payload(record, payload, lone);
    store(record + 8, header);
    publish_long(kind, payload.size());
  }

  /// Writes a frame of at most one line, in the least time. Returns false if `write` is needed.
  bool write_line(FrameHeader header, ConstBytes body) noexcept {
    // A line that has been cleared is known to be free.
    if (body.size() > first_line_body || position_ + cache_line >= cleared_ || batch_next_ != nullptr)
      return false;
    std::byte* const record = ring_ + position_ % ring_size;
    copy_bytes(record + record_prefix, body.data(), body.size());
    store(record + 8, header.control);
    store(record + 16, header.word);
    store_shared(record, word_at(position_, RecordKind::frame, body.size()));
    position_ += cache_line;
    clear_ahead();
    return true;
  }

  /// Starts to fetch the next record's first line from the reader, which spins on it.
  void prefetch() const noexcept { prefetch_to_write(ring_ + position_ % ring_size); }

  /// The caller has checked that a body of `max_batch` fits.
  void open_batch() noexcept {
    std::byte* const record = begin_record(record_size(max_batch));
    const bool via_copier = last_batch_size_ >= min_uncached_size && copier_.wants_next();
    batch_next_ = via_copier ? batch_buffer_.data() : record + cache_line;
    batch_end_ = batch_next_ + batch_buffer_.size();
  }

  /// Returns false if no batch is open, or if it has no room.
  bool add_to_batch(FrameHeader header, ConstBytes body) noexcept {
    std::byte* const at = batch_next_;
    if (frame_prefix + body.size() > static_cast<std::size_t>(batch_end_ - at)) return false;
    batch_next_ += frame_prefix + body.size();
    prefetch_to_write(at + 8 * cache_line);
    prefetch_to_write(at + 9 * cache_line);
    pack_frame(at, header, body);
    return true;
  }

  /// Publishes the batch, if one is open.
  void close_batch() noexcept {
    if (batch_next_ == nullptr) return;
    const ConstBytes frames{batch_end_ - batch_buffer_.size(), batch_next_};
    if (frames.data() == batch_buffer_.data()) copy_payload(ring_ + position_ % ring_size, frames, false);
    batch_next_ = nullptr;
    batch_end_ = nullptr;
    last_batch_size_ = frames.size();
    publish_long(RecordKind::batch, frames.size());
  }

 private:
  /// Returns where a record of this size goes. If it would wrap, the rest of the ring is padded first.
  std::byte* begin_record(std::size_t size) noexcept {
    HEADRACE_ASSERT(batch_next_ == nullptr, "no record is begun inside an open batch");
    if (const std::size_t to_end = ring_size - position_ % ring_size; size > to_end) [[unlikely]] {
      publish(RecordKind::padding, 0, to_end);
    }
    HEADRACE_ASSERT(position_ + size - seen_consumed_ < ring_size,
                    "a record is begun only after `fits` allowed it");
    return ring_ + position_ % ring_size;
  }

  void copy_payload(std::byte* record, ConstBytes payload, bool lone) noexcept {
    // `publish` looks at the line after the record.
    prefetch_to_write(ring_ + (position_ + record_size(first_line_body + payload.size())) % ring_size);
    copier_.copy(record + cache_line, payload, lone);
  }

  void publish_long(RecordKind kind, std::size_t payload) noexcept {
    publish(kind, first_line_body + payload, record_size(first_line_body + payload));
  }

  void publish(RecordKind kind, std::size_t body, std::size_t size) noexcept {
    HEADRACE_ASSERT(position_ % ring_size + size <= ring_size, "a record does not wrap");

    if (position_ + size >= cleared_) clear(position_ + size);
    store_shared(ring_ + position_ % ring_size, word_at(position_, kind, body));
    position_ += size;
  }

  /// Old payload in a line could pass for the word of a record that starts there.
  void clear(std::uint64_t position) noexcept {
    std::byte* const line = ring_ + position % ring_size;
    if (load<std::uint32_t>(line) == stamp_at(position)) [[unlikely]] {
      store_shared(line, ~stamp_at(position));
    }
  }

  /// The reader had these lines last. Taking them early keeps the miss out of a later message's time.
  [[gnu::noinline]] void clear_ahead() noexcept {
    const std::uint64_t end = std::min(position_ + 16 * cache_line, seen_consumed_ + ring_size);
    for (cleared_ = std::max(cleared_, position_ + cache_line); cleared_ < end; cleared_ += cache_line) {
      prefetch_to_write(ring_ + cleared_ % ring_size);
      clear(cleared_);
    }
  }

  std::byte* ring_ = nullptr;
  const std::byte* consumed_ = nullptr;
  /// These bound the free part of the open batch. Both are null when none is open.
  std::byte* batch_next_ = nullptr;
  std::byte* batch_end_ = nullptr;
  std::uint64_t position_ = 0;
  std::uint64_t seen_consumed_ = 0;
  /// No line from `position_` up to here looks like a record.
  std::uint64_t cleared_ = 0;
  /// The next batch is likely to have the same size as the last.
  std::size_t last_batch_size_ = 0;
  Copier<> copier_;
  /// A batch is put together here if the copier is to move it into the ring.
  std::array<std::byte, max_batch - first_line_body> batch_buffer_{};
};

class RingReader {
 public:
  /// The writer can change these bytes at any time, so copy a field before checking it.
  struct Record {
    RecordKind kind = RecordKind::none;
    const std::byte* header = nullptr;
    ConstBytes body;
  };

  RingReader() = default;
  RingReader(const std::byte* ring, std::byte* consumed) noexcept : ring_{ring}, consumed_{consumed} {}

  [[nodiscard]] bool ready() const noexcept {
    return static_cast<std::uint32_t>(load_shared(ring_ + position_ % ring_size)) == stamp_at(position_);
  }

  /// Prefetches the further lines of a record of this size, so that they come together with its first.
  void prefetch(std::size_t size) const noexcept {
    for (std::size_t at = cache_line; at < size; at += cache_line)
      __builtin_prefetch(ring_ + (position_ + at) % ring_size);
  }

  /// Returns the next record, which stays in the ring until it is popped.
  [[nodiscard]] Record peek() const noexcept {
    const std::size_t offset = position_ % ring_size;
    const std::uint64_t word = load_shared(ring_ + offset);
    if (static_cast<std::uint32_t>(word) != stamp_at(position_)) return {};
    const auto kind = static_cast<RecordKind>(word >> 56);
    const std::size_t room = ring_size - offset - record_prefix;
    const std::size_t body = kind == RecordKind::padding ? room : (word >> 32) & 0xffffff;
    if (body > room || kind == RecordKind::none) return {RecordKind::malformed, nullptr, {}};
    return {kind, ring_ + offset + 8, {ring_ + offset + record_prefix, body}};
  }

  /// Does the same in less time for a frame of one line. For any other record the kind is `none`.
  [[nodiscard]] Record peek_line() const noexcept {
    const std::byte* const line = ring_ + position_ % ring_size;
    const std::uint64_t body = std::rotr(load_shared(line) ^ word_at(position_, RecordKind::frame, 0), 32);
    return body <= first_line_body ? Record{RecordKind::frame, line + 8, {line + record_prefix, body}}
                                   : Record{};
  }

  void pop(const Record& record) noexcept { position_ += record_size(record.body.size()); }

  /// The writer is told of the position only in steps, so that the line that it reads seldom changes.
  [[nodiscard]] bool should_publish() const noexcept { return position_ - published_ >= ring_size / 8; }
  void publish() noexcept {
    published_ = position_;
    store_shared(consumed_, position_);
  }

 private:
  const std::byte* ring_ = nullptr;
  std::byte* consumed_ = nullptr;
  std::uint64_t position_ = 0;
  std::uint64_t published_ = 0;
};

}  // namespace headrace::detail::shm
