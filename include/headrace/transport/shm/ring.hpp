#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/core/bytes.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/size.hpp"

// A ring with one writer, whose reader may be unable to write to it. A record starts on a cache line: an
// 8-byte word (stamp, length, kind), 16 bytes of head, and the body. The stamp comes from the record's
// position, so the word is also the flag, and a body of up to 40 bytes shares its line.
namespace headrace::detail::shm {

inline constexpr std::size_t ring_size = 512 * kib;
inline constexpr std::size_t record_header = 24;
inline constexpr std::size_t max_body = 32 * kib;

enum class Kind : std::uint8_t { none, padding, frame, staged_chunk, mapped_chunk, forget, malformed };

inline std::uint64_t load_shared(const std::byte* word) noexcept {
  return __atomic_load_n(reinterpret_cast<const std::uint64_t*>(word), __ATOMIC_ACQUIRE);
}

inline void store_shared(std::byte* word, std::uint64_t value) noexcept {
  __atomic_store_n(reinterpret_cast<std::uint64_t*>(word), value, __ATOMIC_RELEASE);
}

constexpr std::uint32_t stamp_at(std::uint64_t position) noexcept {
  return static_cast<std::uint32_t>(position / cache_line + 1);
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

  /// Whether a body of this size can be written now.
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
    if (const std::size_t to_end = ring_size - position_ % ring_size; size > to_end) [[unlikely]] {
      publish(Kind::padding, 0, to_end);
    }
    std::byte* const record = ring_ + position_ % ring_size;
    // The reader spins on the first line, so that is written last and taken from it only once.
    constexpr std::size_t in_first = cache_line - record_header;
    if (body.size() > in_first) {
      std::memcpy(record + cache_line, body.data() + in_first, body.size() - in_first);
      std::memcpy(record + record_header, body.data(), in_first);
    } else {
      copy_bytes(record + record_header, body.data(), body.size());
    }
    store(record + 8, head);
    publish(kind, body.size(), size);
  }

 private:
  void publish(Kind kind, std::size_t body, std::size_t size) noexcept {
    // Old payload in the next line could pass for the next record's word.
    std::byte* const next = ring_ + (position_ + size) % ring_size;
    const std::uint32_t next_stamp = stamp_at(position_ + size);
    if (load<std::uint32_t>(next) == next_stamp) [[unlikely]] {
      store_shared(next, ~next_stamp);
    }
    store_shared(ring_ + position_ % ring_size, stamp_at(position_) | std::uint64_t{body} << 32 |
                                                    std::uint64_t{static_cast<std::uint8_t>(kind)} << 56);
    position_ += size;
    // The reader had these lines last. Asking early lets the misses of a burst overlap.
    constexpr std::size_t ahead = 16 * cache_line;
    if (size > 4 * cache_line || position_ + ahead - seen_consumed_ > ring_size) return;
    for (std::size_t back = size; back != 0; back -= cache_line)
      prefetch_to_write(ring_ + (position_ + ahead - back) % ring_size);
  }

  std::byte* ring_ = nullptr;
  const std::byte* consumed_ = nullptr;
  std::uint64_t position_ = 0;
  std::uint64_t seen_consumed_ = 0;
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
