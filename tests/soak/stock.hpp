// The memory of one end's requests: buffers, raw spans and leases, whole or as lists.
#pragma once

#include <vector>

#include "soak/host.hpp"
#include "soak/plan.hpp"

namespace test::soak {

struct Place {
  hr::Buffer owner;  // empty where the stock owns the memory
  std::span<std::byte> bytes;
  std::vector<hr::Slice> pieces;
};

template <class Host>
class Stock {
 public:
  explicit Stock(Host& host)
      : pool{touched(host.allocate(capacity))},
        window{host.allocate(2 * window_part + list_area)},
        host_{host},
        buffer_{host.allocate(capacity)},
        raw_(capacity),
        even_area_{host.allocate(list_area)},
        odd_area_(list_area) {
    wipe();
    copy_to(window.bytes().last(list_area), readable_content());
  }

  hr::Pool pool;
  hr::Buffer window;
  // The host's own window, and where in it the areas lie.
  hr::WindowToken areas_window;
  std::uint64_t areas_offset = 0;

  // The peer's lists land here.
  std::array<hr::Slice, 2> areas() { return {even_area_, std::span{odd_area_}}; }

  // Nothing that `take` gave is in use any more.
  void rewind() { used_ = 0; }

  Place take(std::size_t size, Random& random) {
    Place place;
    const std::size_t start = used_ + random.below(8);
    used_ = start + size;
    // An engine's thread may be leasing from the pool.
    const std::uint64_t kind = size == 0 ? 0 : random.below(is_engine<Host> ? 15 : 16);
    if (kind == 14) place.owner = host_.allocate(size);
    if (kind == 15) place.owner = pool.acquire(size);
    const bool raw = kind < 4;
    place.bytes = kind >= 14 ? place.owner.bytes() : (raw ? raw_ : buffer_.bytes()).subspan(start, size);
    const auto piece = [&](std::size_t offset, std::size_t length) -> hr::Slice {
      if (raw) return place.bytes.subspan(offset, length);
      return kind >= 14 ? place.owner.slice(offset, length) : buffer_.slice(start + offset, length);
    };
    std::size_t offset = 0;
    for (std::uint64_t cuts = random.one_in(3) ? random.below(20) : 0; cuts > 0; --cuts) {
      place.pieces.push_back(piece(offset, pick_size(random, size - offset)));
      offset += place.pieces.back().size();
    }
    place.pieces.push_back(piece(offset, size - offset));
    return place;
  }

  // After a channel's end, so that `check_wiped` can tell whether anything wrote here later.
  void wipe() {
    for (const std::span<std::byte> part : parts()) std::memset(part.data(), 0, part.size());
  }

  void check_wiped() {
    for (const std::span<std::byte> part : parts()) {
      if (!is_zero(part))
        throw Violation{"wrong byte: memory was written after its request and its channel had ended"};
    }
    if (pool.available() != pool.capacity()) throw Violation{"a lease has outlived its request"};
  }

 private:
  // Both ends' messages and doubtful ones, a read, a write and a list, and the slack around each.
  static constexpr std::size_t capacity = 2 * round_bytes + 4 * window_part + 2 * list_area;

  // So that it is resident from the start, and does not look like growth.
  static hr::Buffer touched(hr::Buffer buffer) {
    std::memset(buffer.bytes().data(), 0, buffer.size());
    return buffer;
  }

  std::array<std::span<std::byte>, 5> parts() {
    return {buffer_.bytes(), raw_, window.bytes().first(2 * window_part), even_area_.bytes(), odd_area_};
  }

  Host& host_;
  hr::Buffer buffer_;
  std::vector<std::byte> raw_;
  hr::Buffer even_area_;
  std::vector<std::byte> odd_area_;
  std::size_t used_ = 0;
};

}  // namespace test::soak
