#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/gpu/stager.hpp"
#include "headrace/channel/progress/any_driver.hpp"
#include "headrace/channel/progress/channel_tasks.hpp"
#include "headrace/channel/rails/lane_records.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/schedule/rail.hpp"

namespace headrace::detail {

/// Holds what all the lanes of a channel refer to.
struct LaneContext {
  NodeImpl& node;
  ChannelTasks& tasks;
  GpuAccess& gpu;
  /// A lane calls this when a chunk's source is free for good.
  Callback<const Chunk&> on_sent;
  /// A lane calls this when a staged chunk has reached its GPU.
  Callback<const Chunk&> on_uploaded;
};

/// Stands for one connection of one transport to one address of the peer, or between two NICs. It owns the
/// rail that serves them now, and keeps its counts when another rail replaces that one. It tracks the chunks
/// that the rail holds in either direction. The lane of an extra connection carries only chunks,
/// acknowledgements and probes, so any channel can gain or lose one.
class Lane {
 public:
  enum class State : std::uint8_t {
    down,
    connecting,
    /// This end of the rail is connected.
    up,
    /// Both ends are connected, and have agreed to use the rail.
    in_service,
    /// The rail is closed here. The peer has yet to say which of the posted chunks it got.
    fenced,
  };

  /// These count payload, over all the rails that the lane has had.
  struct Counters {
    std::uint64_t frame_bytes_sent = 0;
    std::uint64_t frame_bytes_received = 0;
    std::uint64_t chunk_bytes_sent = 0;
    std::uint64_t chunk_bytes_received = 0;
    std::uint64_t failovers = 0;
  };

  Lane(const LaneContext& context, const Capabilities& of_transport, std::size_t of_address,
       std::size_t order)
      : capabilities{of_transport}, address_index{of_address}, position{order}, context_{context} {
    schedule.offload = capabilities.offload;
  }

  /// Makes the lane of an extra connection.
  Lane(const Lane& first_lane, std::uint32_t index)
      : capabilities{first_lane.capabilities},
        address_index{first_lane.address_index},
        position{first_lane.position},
        connection{index},
        first{&first_lane},
        context_{first_lane.context_} {
    schedule.offload = capabilities.offload;
    schedule.first = &first_lane.schedule;
    hold_until_acknowledged();
  }

  static constexpr std::uint64_t all_chunks = std::numeric_limits<std::uint64_t>::max();

  const Capabilities capabilities;
  /// This is the index of the lane's address, and so of its set-up socket. A lane with `chosen_nics` takes
  /// whichever address works, for each new rail.
  std::size_t address_index;
  /// It is empty if the address chooses the NICs.
  std::optional<NicPair> chosen_nics;
  /// Lanes are ordered by address, then as this node names its transports, and then by connection. Those with
  /// `chosen_nics` come last.
  const std::size_t position;
  const std::uint32_t connection = 0;
  /// This is the lane of connection 0, which may be this one.
  const Lane* const first = this;
  /// The first lane holds the user's share for all the connections together.
  double share = 1;

  // Each of these belongs to one other class, and the lane only resets it for a new rail.
  RailSetup setup;
  RailAcks acks;
  ScheduledRail schedule;
  Backoff redial;
  /// This counts the rails in a row that reached another process than the peer.
  int strays = 0;
  std::uint64_t delivered_at_last_sample = 0;

  [[nodiscard]] bool extra() const noexcept { return connection != 0; }
  [[nodiscard]] bool retiring() const noexcept { return setup.retirement != Retirement::none; }
  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool in_setup() const noexcept { return state_ == State::connecting || state_ == State::up; }
  [[nodiscard]] bool healthy() const noexcept { return state_ == State::in_service && !failure_; }
  [[nodiscard]] bool has_rail() const noexcept { return rail_ != nullptr; }
  /// Tells whether the lane has been in service at some time.
  [[nodiscard]] bool has_served() const noexcept { return has_served_; }
  /// Gives the first failure of the present rail.
  [[nodiscard]] const Failure& failure() const noexcept { return failure_; }
  [[nodiscard]] const std::string& why_down() const noexcept { return why_down_; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] const Counters& counters() const noexcept { return counters_; }

  /// Gives the NICs of the present or last rail, if its transport lists any.
  [[nodiscard]] const std::optional<NicPair>& nics() const noexcept { return schedule.nics; }

  /// Gives the transport's name, and the NIC's if that was chosen.
  [[nodiscard]] std::string name() const {
    const std::string transport{capabilities.name};
    return chosen_nics ? transport + " on " + context_.node.nics.all()[chosen_nics->own].name : transport;
  }

  /// Gives the present rail's report, with the counts of those before it added.
  [[nodiscard]] RailReport report() const {
    if (!rail_) return past_report_;
    RailReport present = rail_->report();
    present.bytes_copied += past_report_.bytes_copied;
    present.bytes_staged += past_report_.bytes_staged;
    return present;
  }

  [[nodiscard]] std::optional<PathSample> sample_path() const {
    return healthy() ? rail_->sample_path() : std::nullopt;
  }

  // The rail's life.

  /// Prepares for a new rail.
  void begin(std::uint32_t serial, std::string address, Instant now) {
    HEADRACE_ASSERT(posted_.empty() && claimed_.empty(), "a new rail inherits no chunk");
    address_ = std::move(address);
    failure_ = {};
    sends_ = {};
    setup = {.serial = serial, .began = now};
    acks = {};
    delivered_at_last_sample = 0;
    schedule.estimate = RailEstimate{};
    schedule.nics = chosen_nics;
    trace_.open(context_.node.tracer().get(), "rail",
                {{"transport", capabilities.name}, {"address", address_}, {"serial", serial}});
    enter(State::connecting);
  }

  void attach(std::unique_ptr<AnyRail> rail) noexcept {
    rail_ = std::move(rail);
    context_.node.on_rail_created();
    if (const auto own = context_.node.nics.find(capabilities.name, rail_->nic()); own && !chosen_nics)
      schedule.nics = {*own, setup.peers_nic};
  }

  /// The dialler hears this before it has a rail, and the acceptor afterwards.
  void on_peers_nic(std::uint8_t index) noexcept {
    setup.peers_nic = index;
    if (schedule.nics) schedule.nics->peers = index;
  }

  void adopt_socket(Fd socket) { rail_->adopt_socket(std::move(socket)); }

  std::string answer() { return rail_->answer(); }
  void take_answer(const std::string& answer) { rail_->take_answer(answer); }

  void on_up() noexcept {
    enter(State::up);
    context_.tasks.request_control("a rail is up");
  }

  void put_in_service() noexcept {
    enter(State::in_service);
    has_served_ = true;
    strays = 0;
    why_down_.clear();
  }

  /// Keeps the first failure. The control pass acts on it, since the rail may be in its own callback now.
  void fail(Failure why) {
    if (!failure_) {
      failure_ = std::move(why);
      trace_.instant("rail down", {{"reason", failure_.reason}});
    }
    context_.tasks.request_control("a rail failed");
  }

  /// Tells the rail that what it has yet to send is of no use.
  void abandon() noexcept {
    if (rail_) rail_->abandon();
  }

  /// Gives up a rail that never came into service.
  void drop(std::string why) noexcept {
    why_down_ = std::move(why);
    abandon();
    close_rail();
    enter(State::down);
  }

  /// Closes the rail while the channel goes on. Chunks that never reached it go to `resend` at once.
  template <class Resend>
  void fence(std::string why, Resend resend) {
    why_down_ = std::move(why);
    abandon();
    close_rail();
    ++counters_.failovers;
    trace_.instant("failover", {{"reason", why_down_}, {"chunks in flight", posted_.size()}});
    enter(State::fenced);
    stager_.cancel_downloads(resend);
  }

  /// Completes the chunks that the peer placed before it closed its end, and passes the rest to `resend`.
  template <class Resend>
  void on_peer_fenced(std::uint64_t placed, Resend resend) {
    sends_.released = placed;
    on_acknowledged(placed);
    trace_.instant("resend", {{"chunks", posted_.size()}});
    while (!posted_.empty()) resend(posted_.pop());
    enter(State::down);
  }

  /// Ends the lane with its channel. After this, nothing here touches an op's memory.
  void close() noexcept {
    close_rail();
    stager_.close();
    posted_.clear();
    if (state_ != State::down) enter(State::down);
  }

  // Sending.

  /// It gives false for back-pressure. `payload` is how much of the body is the user's.
  bool post_frame(FrameHeader header, ConstBytes body, std::size_t payload = 0) {
    if (!rail_->post(header, body)) return false;
    counters_.frame_bytes_sent += payload;
    return true;
  }

  void count_probe() noexcept { sends_.bytes_posted += sizeof(FrameHeader); }

  /// Takes a prefix of the range as a chunk, and gives its length. Zero is back-pressure.
  std::size_t post_chunk(Op& op, std::uint64_t offset, std::uint64_t limit) {
    const Piece source = op.memory.at(offset, limit);
    std::size_t length = source.device() != nullptr ? post_from_device({&op, offset, limit}, source)
                                                    : post_to_rail(op, offset, source);
    while (length != 0 && length < limit && !op.memory.on_device()) {
      const std::size_t added = rail_->extend_chunk(op.memory.at(offset + length, limit - length));
      if (added == 0) break;
      posted_.back().length += added;
      length += added;
    }
    sends_.bytes_posted += length;
    return length;
  }

  /// Makes a chunk hold its source until the peer has it, if it is among the rail's first `chunks`.
  void hold_until_acknowledged(std::uint64_t chunks = all_chunks) noexcept { held_chunks_ = chunks; }

  [[nodiscard]] bool holds_all_chunks() const noexcept { return held_chunks_ == all_chunks; }
  [[nodiscard]] bool has_chunks_in_flight() const noexcept { return !posted_.empty(); }
  [[nodiscard]] std::uint64_t chunks_posted() const noexcept { return sends_.completed + posted_.size(); }
  /// Counts the bytes of the present rail's chunks and probes.
  [[nodiscard]] std::uint64_t bytes_posted() const noexcept { return sends_.bytes_posted; }

  /// Tells whether the peer can have placed this many of the present rail's chunks.
  [[nodiscard]] bool is_valid_ack(std::uint64_t chunks) const noexcept {
    return chunks >= sends_.acknowledged && chunks <= chunks_posted();
  }

  void on_acknowledged(std::uint64_t chunks) {
    HEADRACE_ASSERT(is_valid_ack(chunks), "an acknowledgement is checked before it is used");
    sends_.acknowledged = chunks;
    complete_chunks();
  }

  void on_released() {
    HEADRACE_ASSERT(sends_.released < chunks_posted(), "a rail releases only chunks that were posted");
    if (stager_.on_released(sends_.released)) context_.tasks.request_transmit("a bounce buffer is free");
    ++sends_.released;
    complete_chunks();
  }

  // Receiving.

  void count_frame_received(std::size_t payload) noexcept { counters_.frame_bytes_received += payload; }

  /// Says where the rail must place a chunk, whose range its transfer has claimed. An empty target makes the
  /// rail try again later. It gives nothing for a chunk that is too long to stage, which no honest peer
  /// sends.
  std::optional<ChunkTarget> claim(const Chunk& chunk) {
    if (chunk.op->memory.on_device()) return claim_on_device(chunk);
    claimed_.push(chunk);
    return ChunkTarget{chunk.op->memory, chunk.offset};
  }

  /// It is null if the rail is placing no chunk.
  [[nodiscard]] const Op* last_claimed_op() noexcept {
    return claimed_.empty() ? nullptr : claimed_.back().op;
  }

  /// Gives the oldest claimed chunk, which the rail has now placed. A staged one must go to `start_upload`.
  Chunk take_placed() noexcept {
    HEADRACE_ASSERT(!claimed_.empty(), "a rail places only chunks that it has claimed");
    const Chunk chunk = claimed_.pop();
    HEADRACE_ASSERT(!chunk.op->ended(), "no rail holds an op that has ended");
    counters_.chunk_bytes_received += chunk.length;
    return chunk;
  }

  // Device memory and shared memory.

  /// Gives the present rail's route, unless its NIC is too far from the GPU.
  DeviceRoute device_route(const Piece& on_device, bool as_source) {
    if (nics() && context_.node.options.gpu.direct_rdma) {
      const std::string_view why = context_.node.nics.why_staged(nics()->own, on_device);
      if (!why.empty()) return {GpuRoute::staged, why};
    }
    return rail_->device_route(on_device, as_source);
  }

  void start_upload(const Chunk& chunk) {
    stager_.start_upload(chunk);
    context_.tasks.request_transmit("a GPU is copying");
  }

  /// Acts on the staging copies that have ended, and tells whether any is still running. It may throw.
  bool progress_staging() {
    const bool uploading = stager_.progress_uploads(context_.on_uploaded);
    if (!healthy()) return uploading;
    const bool downloading = stager_.progress_downloads(chunks_posted(), [&](const Chunk& chunk, Piece slot) {
      context_.node.on_posted();
      return post_to_rail(*chunk.op, chunk.offset, slot);
    });
    return uploading || downloading;
  }

  /// Blocks until what the rail has delivered is on its GPU. It may throw.
  void finish_uploads() {
    stager_.wait_for_uploads();
    stager_.progress_uploads(context_.on_uploaded);
  }

  /// Counts payload that went in no frame or chunk: from GPU to GPU, or by direct access.
  void count_unchunked(std::uint64_t bytes, Direction direction) noexcept {
    std::uint64_t& counter =
        direction == Direction::send ? counters_.chunk_bytes_sent : counters_.chunk_bytes_received;
    counter += bytes;
  }

  /// It is null unless the rail is in service, and has direct access.
  [[nodiscard]] DirectPort* direct_port() const noexcept {
    return healthy() ? rail_->direct_port() : nullptr;
  }

  /// A rail that has failed keeps a window open until it is closed itself, so this reaches that one too.
  void close_window(std::uint64_t key) noexcept {
    if (rail_) rail_->direct_port()->close(key);
  }

  bool export_region(Region& region) { return rail_->export_region(region); }
  BlockRef import_region(std::uint64_t region) { return rail_->import_region(region); }
  bool send_descriptor(std::uint64_t key, const Fd& file) { return rail_->send_descriptor(key, file); }
  Fd take_descriptor(std::uint64_t key) { return rail_->take_descriptor(key); }

 private:
  /// These count the present rail's chunks: those that it has released, that the peer has, and that are over.
  struct SendCounts {
    std::uint64_t released = 0;
    std::uint64_t acknowledged = 0;
    std::uint64_t completed = 0;
    std::uint64_t bytes_posted = 0;
  };

  void enter(State next) noexcept {
    // The states form a cycle in the order of their declaration, and any of them may go straight to `down`.
    HEADRACE_ASSERT(
        next == State::down ? state_ != State::down : static_cast<int>(next) == static_cast<int>(state_) + 1,
        "a lane makes only legal transitions");
    state_ = next;
    if (next == State::down) return trace_.close({{"reason", why_down_}});
    constexpr std::array names{"down", "connecting", "up", "in service", "fenced"};
    trace_.enter(names[static_cast<std::size_t>(next)]);
  }

  /// After this, what the rail had begun to place is no longer claimed. The node holds back the end of any
  /// op whose source the kernel may still read.
  void close_rail() noexcept {
    if (rail_) {
      past_report_ = report();
      context_.node.retire(std::move(rail_), posted_);
    }
    while (!claimed_.empty()) {
      const Chunk chunk = claimed_.pop();
      chunk.op->unclaim(chunk.offset, chunk.length);
    }
    stager_.on_rail_closed();
    schedule.usable = false;
  }

  /// The rail must be able to read the source.
  std::size_t post_to_rail(Op& op, std::uint64_t offset, const Piece& source) {
    const std::size_t length = rail_->post(ChunkHeader{op.id, offset}, source);
    if (length != 0) posted_.push({&op, offset, length});
    return length;
  }

  /// `source` is the first piece of the range.
  [[gnu::noinline]] std::size_t post_from_device(const Chunk& range, const Piece& source) {
    const DeviceRoute route = device_route(source, true);
    const bool staged = route.route == GpuRoute::staged;
    const auto route_of = [&](const Piece& piece) { return device_route(piece, true); };
    const std::size_t length = staged ? stager_.start_download(range, route, route_of)
                                      : post_to_rail(*range.op, range.offset, source);
    if (staged && length != 0) context_.tasks.request_transmit("a GPU is copying");
    stager_.count(route, length, Direction::send);
    return length;
  }

  [[gnu::noinline]] std::optional<ChunkTarget> claim_on_device(Chunk chunk) {
    Op& op = *chunk.op;
    const DeviceStager::ReceiveRoute found =
        DeviceStager::receive_route(chunk, [&](const Piece& piece) { return device_route(piece, false); });
    chunk.staged = found.staged;
    std::optional<ChunkTarget> target;
    if (!chunk.staged) {
      target = ChunkTarget{op.memory, chunk.offset};
      op.needs_flush |= found.device != nullptr;
    } else if (chunk.length <= max_chunk) {
      target = stager_.claim_slot(*found.device, chunk.length);
    }
    if (target && *target) {
      claimed_.push(chunk);
      stager_.count(found.route, found.device_bytes, Direction::receive);
    } else {
      op.unclaim(chunk.offset, chunk.length);
      acks.silence.on_input_unread();
    }
    return target;
  }

  void complete_chunks() {
    const auto due = [&] {
      return sends_.acknowledged < held_chunks_ ? std::min(sends_.released, sends_.acknowledged)
                                                : sends_.released;
    };
    while (sends_.completed < due()) {
      const Chunk chunk = posted_.pop();
      HEADRACE_ASSERT(!chunk.op->ended(), "no rail holds an op that has ended");
      ++sends_.completed;
      counters_.chunk_bytes_sent += chunk.length;
      context_.on_sent(chunk);
    }
    if (posted_.empty() && !schedule.usable && state_ == State::in_service)
      context_.tasks.request_control("a connection has drained");
  }

  const LaneContext& context_;
  State state_ = State::down;
  bool has_served_ = false;
  std::uint64_t held_chunks_ = 0;
  Failure failure_;
  std::string address_;
  std::string why_down_;
  RailReport past_report_;
  TraceTrack trace_;
  SendCounts sends_;
  Fifo<Chunk> posted_;
  Fifo<Chunk> claimed_;
  Counters counters_;
  DeviceStager stager_{context_.gpu, capabilities};
  /// It comes last and so is destroyed first, since it may point into the stager's memory.
  std::unique_ptr<AnyRail> rail_;
};

using Lanes = std::vector<std::unique_ptr<Lane>>;

}  // namespace headrace::detail
