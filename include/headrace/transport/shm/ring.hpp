#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/core/bytes.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/shm/copier.hpp"

// A ring with one writer, whose reader may be unable to write to it. A record starts on a cache line: an
// 8-byte word (stamp, length, kind), 16 bytes of head, and the body. The stamp comes from the record's
// position, so the word is also the flag, and a body of up to 40 bytes shares its line. The
// frames of a burst share a record, a batch, in which they are packed from the second line on: the reader
// then takes fewer lines, and none that the writer is still filling. A long payload also starts on the
// second line, since whole lines are quicker to copy.
namespace headrace::detail::shm {

inline constexpr std::size_t ring_size = 512 * kib;
inline constexpr std::size_t record_header = 24;
inline constexpr std::size_t in_first_line = cache_line - record_header;
inline constexpr std::size_t max_payload = 32 * kib;
inline constexpr std::size_t max_body = in_first_line + max_payload;
/// The body of a batch, and the longest that a frame may have to open one.
inline constexpr std::size_t max_batch = 4 * kib - record_header;
inline constexpr std::size_t max_batched_body = kib;

enum class Kind : std::uint8_t {
  none,
  padding,
  frame,
  staged_chunk,
  mapped_chunk,
  forget,
  batch,
  long_frame,
  malformed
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

constexpr std::uint64_t word_at(std::uint64_t position, Kind kind, std::size_t body) noexcept {
  return stamp_at(position) | std::uint64_t{body} << 32 |
         std::uint64_t{static_cast<std::uint8_t>(kind)} << 56;
}

constexpr std::size_t record_size(std::size_t body) noexcept {
  return round_up(record_header + body, cache_line);
}

class RingWriter {
 public:
  RingWriter() = default;
  /// `consumed` is where the reader publishes its position.
  RingWriter(std::byte* ring, const std::byte* consumed) noexcept : ring_{ring}, consumed_{consumed} {}

  [[nodiscard]] std::uint64_t position() const noexcept { return position_; }

  /// The reader's position. A reader that lies about it only garbles what it reads.
  std::uint64_t refresh() noexcept { return seen_consumed_ = std::min(load_shared(consumed_), position_); }

  /// Whether a body of this size can be written now. No batch is open.
  bool fits(std::size_t body) noexcept {
    const std::size_t size = record_size(body);
    const std::size_t to_end = ring_size - position_ % ring_size;
    // One line more, which `publish` may have to clear.
    const std::uint64_t end = position_ + size + (size > to_end ? to_end : 0) + cache_line;
    return end - seen_consumed_ <= ring_size || end - refresh() <= ring_size;
  }

  /// The body fits.
  template <WireValue Head>
  void write(Kind kind, const Head& head, ConstBytes body) noexcept {
    static_assert(sizeof head == record_header - 8);
    const std::size_t size = record_size(body.size());
    std::byte* const record = begin_record(size);
    // The reader spins on the first line, so that is written last and taken from it only once.
    if (body.size() > in_first_line) {
      copy_bytes(record + cache_line, body.data() + in_first_line, body.size() - in_first_line);
      std::memcpy(record + record_header, body.data(), in_first_line);
    } else {
      copy_bytes(record + record_header, body.data(), body.size());
    }
    store(record + 8, head);
    publish(kind, body.size(), size);
    if (size <= 4 * cache_line) clear_ahead();
  }

  /// The body is `in_first_line` unused bytes and then the payload, and fits. A `lone` record is not part of
  /// a burst.
  template <WireValue Head>
  void write_long(Kind kind, const Head& head, ConstBytes payload, bool lone) noexcept {
    std::byte* const record = begin_record(record_size(in_first_line + payload.size()));
    copy_payload(record, payload, lone);
    store(record + 8, head);
    publish_long(kind, payload.size());
  }

  /// Writes a frame that fills no more than one line, in the least time. False if it must go by `write`.
  bool write_line(FrameHeader head, ConstBytes body) noexcept {
    // What is cleared is free.
    if (body.size() > in_first_line || position_ + cache_line >= cleared_ || batch_at_ != nullptr)
      return false;
    std::byte* const record = ring_ + position_ % ring_size;
    copy_bytes(record + record_header, body.data(), body.size());
    store(record + 8, head.control);
    store(record + 16, head.word);
    store_shared(record, word_at(position_, Kind::frame, body.size()));
    position_ += cache_line;
    clear_ahead();
    return true;
  }

  /// Starts to take the next record's first line from the reader, which spins on it.
  void prepare() const noexcept { prefetch_to_write(ring_ + position_ % ring_size); }

  /// A body of `max_batch` fits.
  void open_batch() noexcept {
    std::byte* const record = begin_record(record_size(max_batch));
    batch_at_ = last_batch_ >= least_uncached && copier_.wants_next() ? draft_.data() : record + cache_line;
    batch_end_ = batch_at_ + draft_.size();
  }

  /// False if no batch is open, or it has no room.
  bool add_to_batch(FrameHeader head, ConstBytes body) noexcept {
    std::byte* const at = batch_at_;
    if (frame_prefix + body.size() > static_cast<std::size_t>(batch_end_ - at)) return false;
    batch_at_ += frame_prefix + body.size();
    prefetch_to_write(at + 8 * cache_line);
    prefetch_to_write(at + 9 * cache_line);
    pack_frame(at, head, body);
    return true;
  }

  /// Shows the reader the batch, if one is open.
  void close_batch() noexcept {
    if (batch_at_ == nullptr) return;
    const ConstBytes frames{batch_end_ - draft_.size(), batch_at_};
    if (frames.data() == draft_.data()) copy_payload(ring_ + position_ % ring_size, frames, false);
    batch_at_ = batch_end_ = nullptr;
    last_batch_ = frames.size();
    publish_long(Kind::batch, frames.size());
  }

 private:
  std::byte* begin_record(std::size_t size) noexcept {
    if (const std::size_t to_end = ring_size - position_ % ring_size; size > to_end) [[unlikely]] {
      publish(Kind::padding, 0, to_end);
    }
    return ring_ + position_ % ring_size;
  }

  void copy_payload(std::byte* record, ConstBytes payload, bool lone) noexcept {
    // `publish` looks at the line after the record.
    prefetch_to_write(ring_ + (position_ + record_size(in_first_line + payload.size())) % ring_size);
    copier_.copy(record + cache_line, payload, lone);
  }

  void publish_long(Kind kind, std::size_t payload) noexcept {
    publish(kind, in_first_line + payload, record_size(in_first_line + payload));
  }

  void publish(Kind kind, std::size_t body, std::size_t size) noexcept {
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
  /// What is free of the open batch.
  std::byte* batch_at_ = nullptr;
  std::byte* batch_end_ = nullptr;
  std::uint64_t position_ = 0;
  std::uint64_t seen_consumed_ = 0;
  /// No line from `position_` up to here looks like a record.
  std::uint64_t cleared_ = 0;
  /// The size of the last batch, which the next is likely to have too.
  std::size_t last_batch_ = 0;
  Copier<> copier_;
  /// Where a batch is put together, if it is to be copied in.
  std::array<std::byte, max_batch - in_first_line> draft_{};
};

class RingReader {
 public:
  /// The writer can change these bytes at any time: copy a field before checking it.
  struct Record {
    Kind kind = Kind::none;
    const std::byte* head = nullptr;
    ConstBytes body;
  };

  RingReader() = default;
  RingReader(const std::byte* ring, std::byte* consumed) noexcept : ring_{ring}, consumed_{consumed} {}

  [[nodiscard]] bool ready() const noexcept {
    return static_cast<std::uint32_t>(load_shared(ring_ + position_ % ring_size)) == stamp_at(position_);
  }

  /// Asks for the further lines of a record of this size, so that they come together with its first.
  void expect(std::size_t size) const noexcept {
    for (std::size_t at = cache_line; at < size; at += cache_line)
      __builtin_prefetch(ring_ + (position_ + at) % ring_size);
  }

  /// The next record, which stays until it is popped.
  [[nodiscard]] Record peek() const noexcept {
    const std::size_t offset = position_ % ring_size;
    const std::uint64_t word = load_shared(ring_ + offset);
    if (static_cast<std::uint32_t>(word) != stamp_at(position_)) return {};
    const auto kind = static_cast<Kind>(word >> 56);
    const std::size_t room = ring_size - offset - record_header;
    const std::size_t body = kind == Kind::padding ? room : (word >> 32) & 0xffffff;
    if (body > room || kind == Kind::none) return {Kind::malformed, nullptr, {}};
    return {kind, ring_ + offset + 8, {ring_ + offset + record_header, body}};
  }

  /// The same in less time, if it is a frame of one line. Otherwise its kind is `none`.
  [[nodiscard]] Record peek_line() const noexcept {
    const std::byte* const line = ring_ + position_ % ring_size;
    const std::uint64_t body = std::rotr(load_shared(line) ^ word_at(position_, Kind::frame, 0), 32);
    return body <= in_first_line ? Record{Kind::frame, line + 8, {line + record_header, body}} : Record{};
  }

  void pop(const Record& record) noexcept { position_ += record_size(record.body.size()); }

  /// The writer is told in steps, so that the line it reads stays put.
  [[nodiscard]] bool owes_room() const noexcept { return position_ - published_ >= ring_size / 8; }
  void publish() noexcept { store_shared(consumed_, published_ = position_); }

 private:
  const std::byte* ring_ = nullptr;
  std::byte* consumed_ = nullptr;
  std::uint64_t position_ = 0;
  std::uint64_t published_ = 0;
};

}  // namespace headrace::detail::shm
