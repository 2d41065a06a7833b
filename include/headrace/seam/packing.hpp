#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/bytes.hpp"
#include "headrace/seam/rail.hpp"

// Frames are packed end to end, unaligned. Each has a 32-bit length, its header, and that many bytes of body.
namespace headrace::detail {

inline constexpr std::size_t frame_prefix = 4 + sizeof(FrameHeader);

/// A transport that mixes chunks with frames sets this bit in the length of a chunk's record.
inline constexpr std::uint32_t chunk_flag = 1U << 31;

/// The caller makes sure that `to` has room for the prefix and the body.
inline void pack_frame(std::byte* to, FrameHeader header, ConstBytes body) noexcept {
  store(to, static_cast<std::uint32_t>(body.size()));
  store(to + 4, header.control);
  // Otherwise GCC spills the two words and loads them as one, which stalls until all earlier stores have
  // ended.
  std::atomic_signal_fence(std::memory_order_release);
  store(to + 12, header.word);
  copy_bytes(to + frame_prefix, body.data(), body.size());
}

/// Holds a frame, or word of a chunk, in a packet that the peer no longer changes.
struct PackedRecord {
  bool is_chunk = false;
  const std::byte* header = nullptr;
  ConstBytes body;

  [[nodiscard]] std::size_t size() const noexcept { return frame_prefix + body.size(); }
};

/// It gives nothing unless the bytes start with a whole record.
inline std::optional<PackedRecord> first_record(ConstBytes packed) noexcept {
  if (packed.size() < frame_prefix) return std::nullopt;
  const auto length_and_flag = load<std::uint32_t>(packed.data());
  const std::size_t length = length_and_flag & ~chunk_flag;
  if (length > packed.size() - frame_prefix) return std::nullopt;
  return PackedRecord{(length_and_flag & chunk_flag) != 0, packed.data() + 4,
                      packed.subspan(frame_prefix, length)};
}

struct UnpackResult {
  std::size_t bytes = 0;
  /// The sink has left the next frame for later. If this is false, the remaining bytes hold no whole frame.
  bool refused = false;
};

/// Delivers the frames that `packed` starts with. The peer may be changing them meanwhile.
template <class Sink>
[[gnu::flatten, gnu::noinline]] UnpackResult unpack_frames(ConstBytes packed, std::size_t max_body,
                                                           Sink& sink) {
  ConstBytes rest = packed;
  while (rest.size() >= frame_prefix) {
    const std::size_t length = load_once<std::uint32_t>(rest.data());
    if (length > max_body || length > rest.size() - frame_prefix) break;
    if (!sink.on_frame(load_once<FrameHeader>(rest.data() + 4), rest.subspan(frame_prefix, length)))
      return {packed.size() - rest.size(), true};
    rest = rest.subspan(frame_prefix + length);
  }
  return {packed.size() - rest.size(), false};
}

}  // namespace headrace::detail
