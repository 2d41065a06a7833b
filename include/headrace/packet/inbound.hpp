#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/packet/wire.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail::packet {

/// Puts each packet's payload where it belongs, in whatever order packets come: a chunk's at its final
/// address, and the stream's in a ring, from which whole frames are delivered. No packet is kept.
template <class Sink>
class Inbound {
 public:
  enum class Verdict : std::uint8_t {
    in_order,
    /// The sender should hear at once: a packet is missing or came twice, or a chunk is complete.
    notable,
    /// It has no place yet, and must be sent again.
    dropped,
    invalid,
  };

  explicit Inbound(Sink& sink) noexcept : sink_{sink} {}

  [[nodiscard]] std::uint64_t acked() const noexcept { return acked_; }
  [[nodiscard]] std::uint64_t consumed() const noexcept { return consumed_; }
  [[nodiscard]] bool has_gaps() const noexcept { return end_ > acked_; }
  [[nodiscard]] bool full() const noexcept { return refused_.has_value(); }
  /// As `Head::full` has it.
  [[nodiscard]] std::uint8_t full_mark() const noexcept {
    if (refused_) return static_cast<std::uint8_t>(refused_->number | 128);
    return static_cast<std::uint8_t>(skipped_ ? (placed_ + claimed_.size() + 1) | 128 : 0);
  }
  /// The sink has left something for the next poll.
  [[nodiscard]] bool paused() const noexcept { return paused_ || full(); }
  [[nodiscard]] std::uint64_t bytes_placed() const noexcept { return bytes_placed_; }

  /// Writes the body of an `ack`, and gives it.
  ConstBytes bitmap(std::array<std::uint64_t, window_packets / 64>& words) const noexcept {
    const std::size_t count = has_gaps() ? (end_ - 1) / 64 - acked_ / 64 + 1 : 0;
    for (std::size_t index = 0; index < count; ++index)
      words[index] = arrived_[(acked_ / 64 + index) % arrived_.size()];
    return std::as_bytes(std::span{words}.first(count));
  }

  Verdict on_data(const Head& head, ConstBytes body) {
    const std::int64_t wide = widen(head.sequence, acked_);
    const auto sequence = static_cast<std::uint64_t>(wide);
    if (wide < static_cast<std::int64_t>(acked_)) return Verdict::notable;
    // The last word of the bitmap would be the first again.
    if (sequence - acked_ >= window_packets - 64) return Verdict::invalid;
    if (has_arrived(sequence)) return Verdict::notable;

    Mark& mark = marks_[sequence % window_packets];
    const Verdict verdict = head.kind == Kind::stream ? place_stream(body, mark) : place_chunk(body, mark);
    if (verdict != Verdict::in_order) return verdict;
    arrived_[sequence / 64 % arrived_.size()] |= std::uint64_t{1} << sequence % 64;
    const bool in_order = sequence == acked_ && !has_gaps();
    end_ = std::max(end_, sequence + 1);
    const std::uint64_t placed_before = placed_;
    return !advance()                             ? Verdict::invalid
           : in_order && placed_ == placed_before ? Verdict::in_order
                                                  : Verdict::notable;
  }

  /// Offers the sink the frames that are whole, and a chunk that it refused. False for a malformed frame.
  bool deliver() {
    if (refused_ && claim(*refused_)) refused_.reset();
    for (paused_ = false; ready_ - consumed_ >= frame_prefix;) {
      const auto length = load<std::uint32_t>(peek(4));
      if (length > eager_limit + frame_slack) return false;
      if (ready_ - consumed_ < frame_prefix + length) break;
      const std::byte* const frame = peek(frame_prefix + length);
      paused_ = !sink_.on_frame(load<FrameHeader>(frame + 4), {frame + frame_prefix, length});
      if (paused_) break;
      consumed_ += frame_prefix + length;
    }
    return true;
  }

 private:
  struct Run {
    std::uint32_t start = 0;
    std::uint32_t length = 0;
  };

  /// What a packet has filled of which chunk. It is empty for one of the stream.
  struct Mark {
    Run run;
    std::uint32_t chunk = 0;
  };

  struct Claimed {
    ChunkTarget landing;
    std::size_t length = 0;
  };

  [[nodiscard]] bool has_arrived(std::uint64_t sequence) const noexcept {
    return (arrived_[sequence / 64 % arrived_.size()] >> sequence % 64 & 1) != 0;
  }

  Verdict place_stream(ConstBytes body, Mark& mark) noexcept {
    if (body.size() <= sizeof(StreamPart)) return Verdict::invalid;
    const auto [start, number] = load<StreamPart>(body.data());
    const ConstBytes bytes = body.subspan(sizeof(StreamPart));
    const std::uint64_t offset = ready_ + (start - static_cast<std::uint32_t>(ready_));
    if (number - stream_packets_ >= window_packets || offset + bytes.size() > consumed_ + stream_window ||
        offset % stream_window + bytes.size() > stream_window)
      return Verdict::invalid;
    copy_bytes(&stream_[offset % stream_window], bytes.data(), bytes.size());
    mark = {};
    runs_[number % window_packets] = {start, static_cast<std::uint32_t>(bytes.size())};
    for (; runs_[stream_packets_ % window_packets].length != 0; ++stream_packets_) {
      const Run run = std::exchange(runs_[stream_packets_ % window_packets], {});
      if (run.start != static_cast<std::uint32_t>(ready_)) return Verdict::invalid;
      ready_ += run.length;
    }
    return Verdict::in_order;
  }

  Verdict place_chunk(ConstBytes body, Mark& mark) {
    if (body.size() <= sizeof(ChunkPart)) return Verdict::invalid;
    const auto part = load<ChunkPart>(body.data());
    const ConstBytes bytes = body.subspan(sizeof part);
    const std::size_t index = part.number - static_cast<std::uint32_t>(placed_);
    if (index >= max_chunks || part.length > max_chunk) return Verdict::invalid;
    // Chunks are claimed in order, so this one waits if not a single packet of an earlier one has come.
    skipped_ |= index > claimed_.size();
    if (index > claimed_.size() || (index == claimed_.size() && full())) return Verdict::dropped;
    if (index == claimed_.size() && !claim(part)) {
      refused_ = part;
      return Verdict::dropped;
    }
    const Claimed& chunk = claimed_[index];
    if (part.at > chunk.length || bytes.size() > chunk.length - part.at) return Verdict::invalid;
    for (std::size_t done = 0; done < bytes.size();) {
      const Piece piece = chunk.landing.at(part.at + done, bytes.size() - done);
      copy_bytes(piece.data, &bytes[done], piece.size);
      done += piece.size;
    }
    bytes_placed_ += bytes.size();
    mark = {{part.at, static_cast<std::uint32_t>(bytes.size())}, part.number};
    return Verdict::in_order;
  }

  bool claim(const ChunkPart& part) {
    const ChunkTarget landing = sink_.claim({part.transfer, part.offset}, part.length);
    if (landing) claimed_.push({landing, part.length});
    skipped_ = false;
    return static_cast<bool>(landing);
  }

  /// False unless the packets, in order, cover each chunk with no gap and no overlap.
  bool advance() {
    for (; has_arrived(acked_); ++acked_) {
      arrived_[acked_ / 64 % arrived_.size()] &= ~(std::uint64_t{1} << acked_ % 64);
      const Mark& mark = marks_[acked_ % window_packets];
      if (mark.run.length == 0) continue;
      if (mark.chunk != static_cast<std::uint32_t>(placed_) || mark.run.start != filled_) return false;
      filled_ += mark.run.length;
      if (filled_ != claimed_.front().length) continue;
      claimed_.pop();
      ++placed_;
      filled_ = 0;
      sink_.on_placed();
    }
    return true;
  }

  /// The next bytes of the stream as one run. Where the ring wraps, its start is repeated behind its end.
  const std::byte* peek(std::size_t size) noexcept {
    const std::size_t at = consumed_ % stream_window;
    if (at + size > stream_window)
      copy_bytes(&stream_[stream_window], stream_.get(), at + size - stream_window);
    return &stream_[at];
  }

  Sink& sink_;
  /// Packets: all before `acked_` have arrived, and none from `end_` on.
  std::uint64_t acked_ = 0;
  std::uint64_t end_ = 0;
  std::array<std::uint64_t, window_packets / 64> arrived_{};
  std::vector<Mark> marks_ = std::vector<Mark>(window_packets);

  std::unique_ptr<std::byte[]> stream_ =
      std::make_unique_for_overwrite<std::byte[]>(stream_window + frame_prefix + eager_limit + frame_slack);
  /// By number, the stream's packets that have come before their turn.
  std::vector<Run> runs_ = std::vector<Run>(window_packets);
  std::uint32_t stream_packets_ = 0;
  std::uint64_t ready_ = 0;
  std::uint64_t consumed_ = 0;
  bool paused_ = false;

  /// The first is number `placed_`, and has `filled_` bytes with no gap.
  Fifo<Claimed> claimed_;
  std::uint64_t placed_ = 0;
  std::size_t filled_ = 0;
  std::optional<ChunkPart> refused_;
  /// A later chunk has come before the next one to be claimed. The sender must not take its drop for
  /// congestion.
  bool skipped_ = false;
  std::uint64_t bytes_placed_ = 0;
};

}  // namespace headrace::detail::packet
