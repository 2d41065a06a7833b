#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>

#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/packet/wire.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail::packet {

/// Puts each packet's payload where it belongs, in whatever order packets come. A chunk's goes to its final
/// address. The stream's goes into a ring, from which whole frames are delivered. No packet is kept.
template <class Sink>
class Depacketizer {
 public:
  enum class Result : std::uint8_t {
    in_order,
    /// The sender should hear at once, because a packet is missing or came twice, or a chunk is complete.
    ack_now,
    /// The packet has no destination yet, and must be sent again.
    dropped,
    invalid,
  };

  explicit Depacketizer(Sink& sink) noexcept : sink_{sink} {}

  [[nodiscard]] std::uint64_t acked() const noexcept { return acked_; }
  [[nodiscard]] std::uint64_t consumed() const noexcept { return consumed_; }
  [[nodiscard]] bool has_gaps() const noexcept { return end_ > acked_; }
  [[nodiscard]] bool claim_refused() const noexcept { return refused_chunk_.has_value(); }
  /// Returns the value for `Header::blocked_chunk`.
  [[nodiscard]] std::uint8_t blocked_chunk() const noexcept {
    if (refused_chunk_) return static_cast<std::uint8_t>(refused_chunk_->number | 128);
    return static_cast<std::uint8_t>(skipped_ ? (placed_ + claimed_.size() + 1) | 128 : 0);
  }
  /// Returns whether the sink has left something for the next poll.
  [[nodiscard]] bool paused() const noexcept { return paused_ || claim_refused(); }
  [[nodiscard]] std::uint64_t bytes_placed() const noexcept { return bytes_placed_; }

  /// Writes the body of an `ack`, and returns it.
  ConstBytes write_bitmap(std::array<std::uint64_t, window_packets / 64>& words) const noexcept {
    const std::size_t count = has_gaps() ? (end_ - 1) / 64 - acked_ / 64 + 1 : 0;
    for (std::size_t index = 0; index < count; ++index)
      words[index] = arrived_[(acked_ / 64 + index) % arrived_.size()];
    return std::as_bytes(std::span{words}.first(count));
  }

  /// Places the body of a chunk's packet if it is the next in order and leaves a claimed chunk unfinished, as
  /// most do. Such a packet needs no record. Otherwise this returns false, and `on_data` must have the
  /// packet.
  [[gnu::always_inline]] bool try_append(std::uint32_t sequence, ConstBytes body) noexcept {
    if (sequence != static_cast<std::uint32_t>(acked_) || has_gaps() || claimed_.empty() ||
        body.size() <= sizeof(ChunkFragment))
      return false;
    const auto field = [&](std::size_t offset) { return load<std::uint32_t>(&body[offset]); };
    const ConstBytes bytes = body.subspan(sizeof(ChunkFragment));
    const ClaimedChunk& chunk = claimed_.front();
    if (field(offsetof(ChunkFragment, number)) != static_cast<std::uint32_t>(placed_) ||
        field(offsetof(ChunkFragment, length)) != chunk.length ||
        field(offsetof(ChunkFragment, fragment_offset)) != filled_ || bytes.size() >= chunk.length - filled_)
      return false;
    fill(chunk, filled_, bytes);
    filled_ += bytes.size();
    ++acked_;
    end_ = acked_;
    return true;
  }

  Result on_data(const Header& header, ConstBytes body) {
    const std::int64_t wide = widen(header.sequence, acked_);
    const auto sequence = static_cast<std::uint64_t>(wide);
    if (wide < static_cast<std::int64_t>(acked_)) return Result::ack_now;
    // Any further, and the last word of the bitmap would be the first again.
    if (sequence - acked_ >= window_packets - 64) return Result::invalid;
    if (has_arrived(sequence)) return Result::ack_now;

    Placement& placement = placements_[sequence % window_packets];
    const Result result =
        header.kind == Kind::stream ? place_stream(body, placement) : place_chunk(body, placement);
    if (result != Result::in_order) return result;
    arrived_[sequence / 64 % arrived_.size()] |= std::uint64_t{1} << sequence % 64;
    const bool in_order = sequence == acked_ && !has_gaps();
    end_ = std::max(end_, sequence + 1);
    const std::uint64_t placed_before = placed_;
    if (!advance_acked()) return Result::invalid;
    return in_order && placed_ == placed_before ? Result::in_order : Result::ack_now;
  }

  /// Offers the sink the frames that are whole, and a chunk that it refused. Returns false for a malformed
  /// frame.
  bool deliver() {
    if (refused_chunk_ && claim(*refused_chunk_)) refused_chunk_.reset();
    paused_ = false;
    while (stream_ready_ - consumed_ >= frame_prefix) {
      const auto length = load<std::uint32_t>(peek(4));
      if (length > eager_limit + max_frame_overhead) return false;
      if (stream_ready_ - consumed_ < frame_prefix + length) break;
      const std::byte* const frame = peek(frame_prefix + length);
      paused_ = !sink_.on_frame(load<FrameHeader>(frame + 4), {frame + frame_prefix, length});
      if (paused_) break;
      consumed_ += frame_prefix + length;
    }
    return true;
  }

 private:
  struct Range {
    std::uint32_t start = 0;
    std::uint32_t length = 0;
  };

  /// Records which range of which chunk a packet has filled. The range is empty for a packet of the stream.
  struct Placement {
    Range range;
    std::uint32_t chunk = 0;
  };

  struct ClaimedChunk {
    ChunkTarget target;
    std::size_t length = 0;
  };

  [[nodiscard]] bool has_arrived(std::uint64_t sequence) const noexcept {
    return (arrived_[sequence / 64 % arrived_.size()] >> sequence % 64 & 1) != 0;
  }

  Result place_stream(ConstBytes body, Placement& placement) noexcept {
    if (body.size() <= sizeof(StreamFragment)) return Result::invalid;
    const auto [start, number] = load<StreamFragment>(body.data());
    const ConstBytes bytes = body.subspan(sizeof(StreamFragment));
    const std::uint64_t offset = stream_ready_ + (start - static_cast<std::uint32_t>(stream_ready_));
    if (number - stream_packets_ >= window_packets || offset + bytes.size() > consumed_ + stream_window ||
        offset % stream_window + bytes.size() > stream_window)
      return Result::invalid;
    copy_bytes(&stream_[offset % stream_window], bytes.data(), bytes.size());
    placement = {};
    stream_ranges_[number % window_packets] = {start, static_cast<std::uint32_t>(bytes.size())};
    for (; stream_ranges_[stream_packets_ % window_packets].length != 0; ++stream_packets_) {
      const Range range = stream_ranges_[stream_packets_ % window_packets];
      stream_ranges_[stream_packets_ % window_packets] = {};
      if (range.start != static_cast<std::uint32_t>(stream_ready_)) return Result::invalid;
      stream_ready_ += range.length;
    }
    return Result::in_order;
  }

  Result place_chunk(ConstBytes body, Placement& placement) {
    if (body.size() <= sizeof(ChunkFragment)) return Result::invalid;
    const auto fragment = load<ChunkFragment>(body.data());
    const ConstBytes bytes = body.subspan(sizeof fragment);
    const std::size_t index = fragment.number - static_cast<std::uint32_t>(placed_);
    if (index >= max_chunks || fragment.length > max_chunk) return Result::invalid;
    // Chunks are claimed in order, so this one waits if not a single packet of an earlier one has come.
    skipped_ |= index > claimed_.size();
    if (index > claimed_.size() || (index == claimed_.size() && claim_refused())) return Result::dropped;
    if (index == claimed_.size() && !claim(fragment)) {
      refused_chunk_ = fragment;
      return Result::dropped;
    }
    const ClaimedChunk& chunk = claimed_[index];
    if (fragment.fragment_offset > chunk.length || bytes.size() > chunk.length - fragment.fragment_offset)
      return Result::invalid;
    fill(chunk, fragment.fragment_offset, bytes);
    placement = {{fragment.fragment_offset, static_cast<std::uint32_t>(bytes.size())}, fragment.number};
    return Result::in_order;
  }

  [[gnu::flatten]] void fill(const ClaimedChunk& chunk, std::size_t offset, ConstBytes bytes) noexcept {
    bytes_placed_ += bytes.size();
    for (std::size_t done = 0; done < bytes.size();) {
      const Piece piece = chunk.target.at(offset + done, bytes.size() - done);
      std::memcpy(piece.data, &bytes[done], piece.size);
      done += piece.size;
    }
  }

  bool claim(const ChunkFragment& fragment) {
    const ChunkTarget target = sink_.claim({fragment.transfer, fragment.offset}, fragment.length);
    if (target) claimed_.push({target, fragment.length});
    skipped_ = false;
    return static_cast<bool>(target);
  }

  /// Moves `acked_` over the packets that have arrived. Returns false unless they cover each chunk in order,
  /// with no gap and no overlap.
  bool advance_acked() {
    for (; has_arrived(acked_); ++acked_) {
      arrived_[acked_ / 64 % arrived_.size()] &= ~(std::uint64_t{1} << acked_ % 64);
      const Placement& placement = placements_[acked_ % window_packets];
      if (placement.range.length == 0) continue;
      if (placement.chunk != static_cast<std::uint32_t>(placed_) || placement.range.start != filled_)
        return false;
      filled_ += placement.range.length;
      if (filled_ != claimed_.front().length) continue;
      claimed_.pop();
      ++placed_;
      filled_ = 0;
      sink_.on_placed();
    }
    return true;
  }

  /// Returns the next bytes of the stream in one piece. Where the ring wraps, its start is repeated behind
  /// its end.
  const std::byte* peek(std::size_t size) noexcept {
    HEADRACE_ASSERT(
        size <= stream_ready_ - consumed_ && size <= frame_prefix + eager_limit + max_frame_overhead,
        "only bytes that have arrived are read, and no more than one frame");
    const std::size_t at = consumed_ % stream_window;
    if (at + size > stream_window)
      copy_bytes(&stream_[stream_window], stream_.get(), at + size - stream_window);
    return &stream_[at];
  }

  Sink& sink_;
  /// All packets before `acked_` have arrived, and none from `end_` on.
  std::uint64_t acked_ = 0;
  std::uint64_t end_ = 0;
  std::array<std::uint64_t, window_packets / 64> arrived_{};
  std::vector<Placement> placements_ = std::vector<Placement>(window_packets);

  std::unique_ptr<std::byte[]> stream_ = std::make_unique_for_overwrite<std::byte[]>(
      stream_window + frame_prefix + eager_limit + max_frame_overhead);
  /// This holds, by number, the stream's packets that have come before their turn.
  std::vector<Range> stream_ranges_ = std::vector<Range>(window_packets);
  std::uint32_t stream_packets_ = 0;
  std::uint64_t stream_ready_ = 0;
  std::uint64_t consumed_ = 0;
  bool paused_ = false;

  /// The first of these has the number `placed_`, and has `filled_` bytes with no gap.
  Fifo<ClaimedChunk> claimed_;
  std::uint64_t placed_ = 0;
  std::size_t filled_ = 0;
  std::optional<ChunkFragment> refused_chunk_;
  /// A later chunk has come before the next one to be claimed. The sender must not take its drop for
  /// congestion.
  bool skipped_ = false;
  std::uint64_t bytes_placed_ = 0;
};

}  // namespace headrace::detail::packet
