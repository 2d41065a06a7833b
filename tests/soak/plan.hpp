// What one end sends in one round. Both ends work it out from the seed, so the receiver knows every byte.
#pragma once

#include <vector>

#include "soak/pages.hpp"

namespace test::soak {

inline constexpr hr::Tag control_tag{100};

// A round's notice may come while the last round still has a receive for its own.
inline hr::Tag notice_tag(std::uint64_t round) { return {101 + round % 2}; }

// The payload of one end's messages in a round.
inline constexpr std::size_t round_bytes = largest;
// A channel's window has two parts of this size, for the writes of even rounds and of odd ones.
inline constexpr std::size_t window_part = std::size_t{512} << 10;

struct Message {
  hr::Tag tag;
  std::span<const std::byte> content;
};

struct Plan {
  Plan(Random random, std::uint64_t round) : any_tag{random.one_in(3)}, pages{random} {
    const bool burst = random.one_in(5);
    std::size_t left = round_bytes;
    for (std::uint64_t count = 1 + random.below(burst ? 200 : 12); count > 0; --count) {
      const hr::Tag tag{random.pick<std::uint64_t>({0, 1, 2, std::uint64_t{1} << 40, ~std::uint64_t{0}})};
      messages.push_back({tag, pick_content(random, std::min<std::size_t>(left, burst ? 9000 : left))});
      left -= messages.back().content.size();
    }
    doubtful = {hr::Tag{1000 + round}, pick_content(random, window_part)};
    written = pick_content(random, window_part);
    write_offset = round % 2 * window_part + random.below(window_part - written.size() + 1);
  }

  bool any_tag;  // the receiver takes all in send order
  Pages pages;
  std::vector<Message> messages;
  Message doubtful;  // its send may be cancelled; left out with `any_tag`
  std::span<const std::byte> written;
  std::size_t write_offset = 0;
};

// What the rest of that window holds, for reads.
inline std::span<const std::byte> readable_content() { return tape().subspan(12345, list_area); }

// Ends a round. It follows a flush, so whatever else its sender sent has arrived.
struct Marker {
  std::uint64_t round = 0;
  std::uint16_t sent_doubtful = 0;
  std::uint16_t wrote = 0;
  std::uint16_t sent_notice = 0;
  std::uint16_t last = 0;
};

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span{&value, 1});
}

}  // namespace test::soak
