#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/packet/sent_packets.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail::packet {

/// Cuts into packets what an end has yet to get to its peer. Frames are copied into a ring, where they share
/// packets. A chunk stays in its source until it is acknowledged.
class Packetizer {
 public:
  /// `packet_size` is the most that a packet holds, with its header.
  explicit Packetizer(std::size_t packet_size) : packet_size_{packet_size} {}

  [[nodiscard]] std::size_t max_chunk_payload() const noexcept {
    return packet_size_ - sizeof(Header) - sizeof(ChunkFragment);
  }
  /// Returns whether the next frame may have to wait until the peer has consumed earlier ones.
  [[nodiscard]] bool stream_blocked() const noexcept {
    return written_ - consumed_ + frame_prefix + eager_limit + max_frame_overhead > stream_window;
  }

  [[nodiscard]] bool chunks_blocked() const noexcept { return blocked_chunk_ != none; }
  [[nodiscard]] bool peer_accepts(const Payload& payload) const noexcept {
    return payload.kind == Kind::stream || payload.number < blocked_chunk_;
  }

  /// Takes `Header::blocked_chunk`. A packet that was overtaken may bring an old value, which the next probe
  /// corrects.
  void on_blocked_chunk(std::uint8_t field) noexcept {
    blocked_chunk_ = field != 0 ? released_ + ((field - released_) & 127) : none;
  }

  [[nodiscard]] std::uint64_t consumed() const noexcept { return consumed_; }

  bool add(FrameHeader header, ConstBytes body) noexcept {
    if (written_ - consumed_ + frame_prefix + body.size() > stream_window) return false;
    write(bytes_of(static_cast<std::uint32_t>(body.size())));
    write(bytes_of(header));
    write(body);
    return true;
  }

  std::size_t add(ChunkHeader header, Piece source) {
    if (chunks_.size() == max_chunks) return 0;
    source.size = std::min(source.size, max_chunk);
    chunks_.push({header, source});
    return source.size;
  }

  /// Returns the payload of the next new packet, if there is one. Frames come first.
  [[nodiscard]] std::optional<Payload> peek() noexcept {
    if (stream_sent_ < written_) {
      const std::uint64_t length =
          std::min({written_ - stream_sent_, stream_window - stream_sent_ % stream_window,
                    packet_size_ - sizeof(Header) - sizeof(StreamFragment)});
      return Payload{stream_sent_, stream_packets_, static_cast<std::uint32_t>(length), Kind::stream};
    }
    if (next_chunk_ >= std::min(released_ + chunks_.size(), blocked_chunk_)) return std::nullopt;
    const std::size_t length =
        std::min(chunk(next_chunk_).source.size - next_chunk_offset_, max_chunk_payload());
    return Payload{next_chunk_offset_, next_chunk_, static_cast<std::uint32_t>(length), Kind::chunk};
  }

  /// Returns how many packets can go as one run, if the first is what `peek` returned.
  [[nodiscard]] std::size_t longest_run(const Payload& first) noexcept {
    if (first.kind == Kind::stream) return 1;
    return (chunk(first.number).source.size - first.position) / first.length;
  }

  /// Records that a run of `count` packets has been sent, of which `peek` returned the first.
  void advance(const Payload& payload, std::size_t count) noexcept {
    if (payload.kind == Kind::stream) {
      HEADRACE_ASSERT(
          count == 1 && payload.position == stream_sent_ && stream_sent_ + payload.length <= written_,
          "the stream is sent in order");
      stream_sent_ += payload.length;
      ++stream_packets_;
      return;
    }
    HEADRACE_ASSERT(payload.number == next_chunk_ && payload.position == next_chunk_offset_,
                    "chunks are sent in order");
    next_chunk_offset_ += count * payload.length;
    if (next_chunk_offset_ != chunk(next_chunk_).source.size) return;
    ++next_chunk_;
    next_chunk_offset_ = 0;
  }

  /// Sends a run of `count` packets, of which these two describe the first. Returns how many were taken.
  template <PacketOutput Output>
  std::size_t send(Output& output, Header header, const Payload& payload, std::size_t count) {
    header.kind = payload.kind;
    if (payload.kind == Kind::stream) {
      std::array<std::byte, sizeof(Header) + sizeof(StreamFragment)> headers;
      store(headers.data(), header);
      store(&headers[sizeof header], StreamFragment{static_cast<std::uint32_t>(payload.position),
                                                    static_cast<std::uint32_t>(payload.number)});
      return output.send(headers, {&stream_[payload.position % stream_window], payload.length}) ? 1 : 0;
    }
    const Chunk& whole = chunk(payload.number);
    return output.send(
        PacketRun{.header = header,
                  .fragment = {.transfer = whole.header.transfer,
                               .offset = whole.header.offset,
                               .length = static_cast<std::uint32_t>(whole.source.size),
                               .number = static_cast<std::uint32_t>(payload.number),
                               .fragment_offset = static_cast<std::uint32_t>(payload.position)},
                  .first_payload = {whole.source.data + payload.position, payload.length},
                  .count = count,
                  .chunk = payload.number});
  }

  /// Records that this packet and all before it have arrived. Returns true if that ends a chunk.
  bool on_acked(const Payload& payload) noexcept {
    if (payload.kind == Kind::stream || payload.position + payload.length != chunks_.front().source.size)
      return false;
    chunks_.pop();
    ++released_;
    return true;
  }

  /// Returns false if the peer claims more than it was sent.
  bool on_consumed(std::uint32_t count) noexcept {
    const std::int64_t consumed = widen(count, consumed_);
    if (consumed > static_cast<std::int64_t>(stream_sent_)) return false;
    if (consumed > static_cast<std::int64_t>(consumed_)) consumed_ = static_cast<std::uint64_t>(consumed);
    return true;
  }

 private:
  static constexpr std::uint64_t none = ~std::uint64_t{0};

  struct Chunk {
    ChunkHeader header;
    Piece source;
  };

  Chunk& chunk(std::uint64_t number) noexcept {
    HEADRACE_ASSERT(number - released_ < chunks_.size(), "a released chunk's source is never read");
    return chunks_[number - released_];
  }

  void write(ConstBytes bytes) noexcept {
    const std::size_t at = written_ % stream_window;
    const std::size_t first = std::min(bytes.size(), stream_window - at);
    copy_bytes(&stream_[at], bytes.data(), first);
    copy_bytes(stream_.get(), bytes.data() + first, bytes.size() - first);
    written_ += bytes.size();
  }

  const std::size_t packet_size_;
  std::unique_ptr<std::byte[]> stream_ = std::make_unique_for_overwrite<std::byte[]>(stream_window);
  /// The stream has been written up to `written_`, and sent at least once up to `stream_sent_`.
  std::uint64_t written_ = 0;
  std::uint64_t stream_sent_ = 0;
  /// The peer has consumed the stream up to here. An earlier packet may be sent again with newer bytes in it,
  /// but the peer knows it for a repeat.
  std::uint64_t consumed_ = 0;
  std::uint64_t stream_packets_ = 0;
  /// The first of these has the number `released_`.
  Fifo<Chunk> chunks_;
  std::uint64_t released_ = 0;
  /// The next new packet of a chunk starts at this offset of this chunk.
  std::uint64_t next_chunk_ = 0;
  std::size_t next_chunk_offset_ = 0;
  /// This is the first chunk that the peer would drop.
  std::uint64_t blocked_chunk_ = none;
};

}  // namespace headrace::detail::packet
