#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/core/bytes.hpp"
#include "headrace/seam/rail.hpp"

// Frames laid end to end, unaligned: each is a 32-bit length, the head, and that many bytes of body.
namespace headrace::detail {

inline constexpr std::size_t frame_prefix = 4 + sizeof(FrameHeader);

/// Set in the length of a record that is about a chunk, where a transport mixes those with frames.
inline constexpr std::uint32_t chunk_mark = 1U << 31;

/// `to` has room for the prefix and the body.
inline void pack_frame(std::byte* to, FrameHeader head, ConstBytes body) noexcept {
  store(to, static_cast<std::uint32_t>(body.size()));
  store(to + 4, head.control);
  store(to + 12, head.word);
  copy_bytes(to + frame_prefix, body.data(), body.size());
}

struct Unpacked {
  std::size_t bytes = 0;
  /// The sink left the next frame. Otherwise what is left does not start with a whole one.
  bool refused = false;
};

/// Offers the sink the frames that `packed` starts with. The peer may be changing them meanwhile.
template <class Sink>
[[gnu::flatten, gnu::noinline]] Unpacked unpack_frames(ConstBytes packed, std::size_t max_body, Sink& sink) {
  ConstBytes left = packed;
  while (left.size() >= frame_prefix) {
    const std::size_t length = load_once<std::uint32_t>(left.data());
    if (length > max_body || length > left.size() - frame_prefix) break;
    if (!sink.on_frame(load_once<FrameHeader>(left.data() + 4), left.subspan(frame_prefix, length)))
      return {packed.size() - left.size(), true};
    left = left.subspan(frame_prefix + length);
  }
  return {packed.size() - left.size(), false};
}

}  // namespace headrace::detail
