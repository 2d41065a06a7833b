#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "headrace/core/bytes.hpp"
#include "headrace/core/tag.hpp"

// What a loader and a worker say to each other. Every message has the control tag, and is a `Message` and
// perhaps a tail. The loader numbers its requests, and a batch's payload is sent with that number as its tag.
namespace headrace::detail::feed {

inline constexpr Tag control_tag{0};
/// "hrfeed", then the version.
inline constexpr std::uint64_t protocol = 0x0001'6465'6566'7268;

enum class Say : std::uint64_t {
  // From the loader.

  /// Answered by `status`.
  ping = 1,
  /// Make the batch of seed `a`, epoch `b` and index `c`. `d` is twice the trainer's step, and one more if
  /// the batch would be borrowed.
  ask,
  /// Send the payload of a batch that is `ready`.
  fetch,
  /// Forget the request, or take back the memory that was lent for it.
  drop,
  /// There is no room here yet for a batch that is `ready`.
  defer,

  // From the worker.

  /// First, and whenever it changes. The request is `protocol`; `a` tells this worker from others, `b` is its
  /// batches, and `c` its threads. The tail is the dataset's name.
  status,
  /// `a` bytes, made in `b` nanoseconds. Unless `c` is 0, they may be borrowed from the start of that region
  /// until `drop` or `fetch`. The tail is the header.
  ready,
  /// The tail is the error's text.
  failed,
  /// The answer to `fetch` when the batch's memory has gone to another. Ask again.
  evicted,
};

struct Message {
  Say kind{};
  std::uint64_t request = 0;
  std::uint64_t a = 0;
  std::uint64_t b = 0;
  std::uint64_t c = 0;
  std::uint64_t d = 0;
};

/// The most of a worker's error that is passed on.
inline constexpr std::size_t max_error_text = 8192;

inline ConstBytes text_bytes(std::string_view text) noexcept { return std::as_bytes(std::span{text}); }

inline std::string_view as_text(ConstBytes bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace headrace::detail::feed
