#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/engine/any_driver.hpp"
#include "headrace/channel/engine/op.hpp"
#include "headrace/channel/gpu/inflow.hpp"
#include "headrace/channel/gpu/outflow.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/schedule/backoff.hpp"
#include "headrace/schedule/rail.hpp"
#include "headrace/schedule/silence.hpp"

namespace headrace::detail {

/// One transport to one address of the peer: the channel's side of the rail that serves them now, and of
/// each that replaces it. It is the sink that the rail delivers into; the sink's calls are defined in
/// channel/intake.hpp.
class Lane {
 public:
  enum class State : std::uint8_t {
    connecting,
    /// This end is connected.
    up,
    /// Both ends are, and have agreed to use it.
    in_service,
    /// Closed here. The peer has yet to say which of the posted chunks it got.
    fenced,
    down,
  };

  /// What is known of the present rail.
  struct Run {
    /// Both ends know the rail by this.
    std::uint32_t serial = 0;
    /// What the rail shows, to be taken for this one.
    Secret secret{};
    /// This end called. Whoever answered is known to be the peer only once the rail is in service.
    bool dialled = false;
    /// In the set-up: the peer's end is up, and the peer has been told that this end is.
    bool peer_up = false;
    bool told = false;
    Instant began;
    Failure failure;
    Silence silence;
    bool probe_due = false;
    /// The chunks that the peer had placed when it closed its end.
    std::optional<std::uint64_t> placed_by_peer;

    /// Sending: chunks that the rail has let go of, that the peer has, and that are both.
    std::uint64_t released = 0;
    std::uint64_t acknowledged = 0;
    std::uint64_t settled = 0;
    std::uint64_t chunk_bytes_posted = 0;

    /// Receiving: what acknowledgements report.
    std::uint64_t chunks_in = 0;
    std::uint64_t bytes_in = 0;
    std::uint64_t bytes_in_reported = 0;
    bool ack_due = false;
  };

  Lane(ChannelImpl& owner, const Capabilities& of_transport, std::size_t on_path, std::size_t place)
      : link{owner}, capabilities{of_transport}, path{on_path}, position{place} {
    schedule.offload = capabilities.offload;
  }

  void on_up();
  void on_down(Failure why);
  bool on_frame(FrameHeader head, ConstBytes body);
  ChunkTarget claim(ChunkHeader place, std::size_t length);
  void on_placed();
  void on_released();
  void on_writable();
  [[nodiscard]] bool expects_chunks() const noexcept;
  [[nodiscard]] bool expects_more() noexcept;
  bool peer_has_polled();
  /// Passes on the posted chunks that are over and done with.
  void settle();

  /// Takes a prefix of the range as a chunk, and gives its length. Zero is back-pressure.
  std::size_t post(Op& op, std::uint64_t offset, std::uint64_t limit) {
    const Piece source = op.memory.at(offset, limit);
    std::size_t length = source.device() != nullptr ? post_from_device({&op, offset, source.size}, source)
                                                    : hand_over(op, offset, source);
    for (std::size_t added = length; added != 0 && length < limit && !op.memory.on_device();
         length += added) {
      added = rail->extend_chunk(op.memory.at(offset + length, limit - length));
      posted.back().length += added;
    }
    run.chunk_bytes_posted += length;
    return length;
  }

  /// The same, for a source that the rail can read.
  std::size_t hand_over(Op& op, std::uint64_t offset, const Piece& source) {
    const std::size_t length = rail->post(ChunkHeader{op.id, offset}, source);
    if (length != 0) posted.push({&op, offset, length});
    return length;
  }

  [[nodiscard]] bool healthy() const noexcept { return state == State::in_service && !run.failure; }

  /// Makes it ready for a new rail.
  void begin(std::uint32_t serial, Instant now) {
    run = {};
    run.serial = serial;
    run.began = now;
    schedule.estimate = RailEstimate{};
    state = State::connecting;
  }

  /// After this, the rail touches no op's memory, and what it had begun to place is no longer claimed.
  void close() noexcept {
    if (rail) past_ = report();
    rail.reset();
    while (!claimed.empty()) {
      const Chunk chunk = claimed.pop();
      chunk.op->unclaim(chunk.offset, chunk.length);
    }
    if (inflow) inflow->drop_unfilled();
    schedule.usable = false;
    state = State::down;
  }

  /// The present rail's account, with the counts of those before it.
  [[nodiscard]] RailReport report() const {
    if (!rail) return past_;
    RailReport present = rail->report();
    present.bytes_copied += past_.bytes_copied;
    present.bytes_staged += past_.bytes_staged;
    return present;
  }

  ChannelImpl& link;
  const Capabilities capabilities;
  const std::size_t path;
  /// Orders the lanes: by address, then as this node names its transports.
  const std::size_t position;
  std::string address;
  State state = State::down;
  Run run;
  ScheduledRail schedule;
  Backoff redial;
  /// It has been in service at some time.
  bool served = false;
  /// Why it is not in service.
  std::string why_down;
  Fifo<Chunk> posted;
  Fifo<Chunk> claimed;
  std::uint64_t failovers = 0;
  std::uint64_t frame_bytes_sent = 0;
  std::uint64_t frame_bytes_received = 0;
  std::uint64_t chunk_bytes_sent = 0;
  std::uint64_t chunk_bytes_received = 0;
  /// Made when device memory first needs them. The rail goes first, since it may point into them.
  std::unique_ptr<Outflow> outflow;
  std::unique_ptr<Inflow> inflow;
  std::unique_ptr<AnyRail> rail;

 private:
  std::size_t post_from_device(const Chunk& chunk, const Piece& source);
  ChunkTarget claim_on_device(Chunk chunk);
  bool on_other_frame(FrameHeader head, ConstBytes body);
  bool refuses_stranger();

  RailReport past_;
};

using Lanes = std::vector<std::unique_ptr<Lane>>;

}  // namespace headrace::detail
