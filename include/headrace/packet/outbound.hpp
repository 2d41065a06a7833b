#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "headrace/core/fifo.hpp"
#include "headrace/packet/flight.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail::packet {

/// What an end has yet to get to its peer, cut into packets. Frames are copied into a ring, where they share
/// packets; a chunk stays in its source until it is acknowledged.
class Outbound {
 public:
  /// `packet_size` is the most that a packet holds, with its head.
  explicit Outbound(std::size_t packet_size) : packet_size_{packet_size} {}

  [[nodiscard]] std::size_t full_payload() const noexcept {
    return packet_size_ - sizeof(Head) - sizeof(ChunkPart);
  }
  /// The next frame may have to wait until the peer has consumed earlier ones.
  [[nodiscard]] bool stream_blocked() const noexcept {
    return written_ - consumed_ + frame_prefix + eager_limit + frame_slack > stream_window;
  }

  [[nodiscard]] bool peer_full() const noexcept { return placeless_ != none; }
  [[nodiscard]] bool has_place(const Content& content) const noexcept {
    return content.kind == Kind::stream || content.number < placeless_;
  }

  /// Takes `Head::full`. A packet that was overtaken may bring old news, which the next probe corrects.
  void on_full(std::uint8_t mark) noexcept {
    placeless_ = mark != 0 ? released_ + ((mark - released_) & 127) : none;
  }

  [[nodiscard]] std::uint64_t consumed() const noexcept { return consumed_; }

  bool add(FrameHeader head, ConstBytes body) noexcept {
    if (written_ - consumed_ + frame_prefix + body.size() > stream_window) return false;
    write(bytes_of(static_cast<std::uint32_t>(body.size())));
    write(bytes_of(head));
    write(body);
    return true;
  }

  std::size_t add(ChunkHeader place, Piece source) {
    if (chunks_.size() == max_chunks) return 0;
    source.size = std::min(source.size, max_chunk);
    chunks_.push({place, source});
    return source.size;
  }

  /// The next new packet, if there is one. Frames come first.
  [[nodiscard]] std::optional<Content> peek() noexcept {
    if (cut_ < written_) {
      const std::uint64_t length = std::min({written_ - cut_, stream_window - cut_ % stream_window,
                                             packet_size_ - sizeof(Head) - sizeof(StreamPart)});
      return Content{cut_, stream_packets_, static_cast<std::uint32_t>(length), Kind::stream};
    }
    if (cutting_ >= std::min(released_ + chunks_.size(), placeless_)) return std::nullopt;
    const std::size_t length = std::min(chunk(cutting_).source.size - cutting_at_, full_payload());
    return Content{cutting_at_, cutting_, static_cast<std::uint32_t>(length), Kind::chunk};
  }

  /// What `peek` gave has been sent.
  void advance(const Content& content) noexcept {
    if (content.kind == Kind::stream) {
      cut_ += content.length;
      ++stream_packets_;
      return;
    }
    cutting_at_ += content.length;
    if (cutting_at_ != chunk(cutting_).source.size) return;
    ++cutting_;
    cutting_at_ = 0;
  }

  template <Port P>
  bool send(P& port, Head head, const Content& content) {
    std::array<std::byte, sizeof(Head) + sizeof(ChunkPart)> start;
    head.kind = content.kind;
    store(start.data(), head);
    if (content.kind == Kind::stream) {
      store(&start[sizeof head], StreamPart{static_cast<std::uint32_t>(content.position),
                                            static_cast<std::uint32_t>(content.number)});
      return port.send(ConstBytes{start}.first(sizeof head + sizeof(StreamPart)),
                       {&stream_[content.position % stream_window], content.length});
    }
    const auto& [place, source] = chunk(content.number);
    store(&start[sizeof head],
          ChunkPart{place.transfer, place.offset, static_cast<std::uint32_t>(source.size),
                    static_cast<std::uint32_t>(content.number), static_cast<std::uint32_t>(content.position),
                    0});
    return port.lend(start, {source.data + content.position, content.length}, content.number);
  }

  /// This packet and all before it have arrived. True if that ends a chunk.
  bool on_arrived(const Content& content) noexcept {
    if (content.kind == Kind::stream || content.position + content.length != chunks_.front().source.size)
      return false;
    chunks_.pop();
    ++released_;
    return true;
  }

  /// False if the peer cannot have had so much.
  bool on_consumed(std::uint32_t count) noexcept {
    const std::int64_t consumed = widen(count, consumed_);
    if (consumed > static_cast<std::int64_t>(cut_)) return false;
    if (consumed > static_cast<std::int64_t>(consumed_)) consumed_ = static_cast<std::uint64_t>(consumed);
    return true;
  }

 private:
  static constexpr std::uint64_t none = ~std::uint64_t{0};

  struct Chunk {
    ChunkHeader place;
    Piece source;
  };

  Chunk& chunk(std::uint64_t number) noexcept { return chunks_[number - released_]; }

  void write(ConstBytes bytes) noexcept {
    const std::size_t at = written_ % stream_window;
    const std::size_t first = std::min(bytes.size(), stream_window - at);
    copy_bytes(&stream_[at], bytes.data(), first);
    copy_bytes(stream_.get(), bytes.data() + first, bytes.size() - first);
    written_ += bytes.size();
  }

  const std::size_t packet_size_;
  std::unique_ptr<std::byte[]> stream_ = std::make_unique_for_overwrite<std::byte[]>(stream_window);
  /// Positions in the stream.
  std::uint64_t written_ = 0;
  std::uint64_t cut_ = 0;
  /// A packet from before this may be sent again with newer bytes in it, but the peer knows it for a repeat.
  std::uint64_t consumed_ = 0;
  std::uint64_t stream_packets_ = 0;
  /// The first is number `released_`.
  Fifo<Chunk> chunks_;
  std::uint64_t released_ = 0;
  std::uint64_t cutting_ = 0;
  std::size_t cutting_at_ = 0;
  /// The first chunk that the peer would drop.
  std::uint64_t placeless_ = none;
};

}  // namespace headrace::detail::packet
