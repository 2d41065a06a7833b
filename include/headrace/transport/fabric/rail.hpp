#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/seam/poll_set.hpp"
#include "headrace/transport/fabric/connection.hpp"

namespace headrace::detail::fabric {

template <class Sink>
class Driver;

struct InDoorbellList;

/// One endpoint and its peer. Frames go in numbered packets. For a chunk, a packet tells the receiver where
/// to read it from. The dialler sends a probe, and each end opens at the first packet that it gets.
template <class Sink>
class Rail : public PollSetEntry, public Hook<InDoorbellList> {
 public:
  /// It may throw.
  Rail(Driver<Sink>& driver, Sink& sink, std::shared_ptr<Domain> domain, const RailParams& params, End end)
      : driver_{driver}, sink_{sink}, connection_{driver.provider_, std::move(domain), params, end} {
    if (end == End::dialler) {
      connection_.meet(params.offer);
      send_first_probe();
      driver_.poll_set_.activate(*this);
    }
    ++driver_.rail_count_;
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    if (state_ == State::open) linger();
    --driver_.rail_count_;
  }

  [[nodiscard]] std::string_view nic() const noexcept {
    return connection_.domain->info()->domain_attr->name;
  }
  [[nodiscard]] std::string answer() const { return connection_.introduction(); }

  /// Until this, the accepting end does not poll, so it never hears from an address that it has not inserted.
  void take_answer(const std::string& answer) {
    connection_.meet(answer);
    // Within one process, the `shm` provider of libfabric 2.6 crashes an end that the peer has not dialled.
    if (connection_.domain->medium() == Medium::shared_memory) send_first_probe();
    driver_.poll_set_.activate(*this);
  }

  /// After this, the destructor does not wait for what was sent.
  void abandon() noexcept {
    if (state_ != State::down) enter(State::down);
  }

  bool post(FrameHeader header, ConstBytes body) {
    if (!make_room(body.size())) return false;
    connection_.sends.add_record(0, header, body);
    return true;
  }

  std::size_t post(ChunkHeader header, Piece source) {
    std::optional<RemoteRange> range;
    try {
      if (make_room(sizeof(RemoteRange))) range = connection_.source.expose(source);
    } catch (const Error& error) {
      fail(Failure{error});
    }
    if (!range) {
      post_refused_ = true;
      return 0;
    }
    connection_.sends.add_record(chunk_flag, header, bytes_of(*range));
    return range->length;
  }

  DeviceRoute device_route(const Piece& on_device, bool as_source) {
    if (!driver_.options_.gpu.direct_rdma) return {GpuRoute::staged, "Options::gpu.direct_rdma is off"};
    if (const char* const why_not = connection_.endpoint.why_no_gpu()) return {GpuRoute::staged, why_not};
    return connection_.domain->device_route(*on_device.region(),
                                            as_source ? Access::source : Access::destination);
  }

  [[nodiscard]] RailReport report() const {
    const Medium medium = connection_.domain->medium();
    RailReport report{driver_.provider_.name(), 0, 0, {}};
    if (medium != Medium::shared_memory) report.detail += " on " + connection_.domain->name();
    for (const Staging* const staging : {&connection_.source.staging(), &connection_.initiator.staging()}) {
      if (!*staging || (*staging)->total_bytes() == 0) continue;
      report.bytes_staged += (*staging)->total_bytes();
      report.fallbacks.push_back({"fabric zero copy", "payload was staged: " + (*staging)->reason});
    }
    const char* const emulation = connection_.endpoint.why_reads_copy();
    if (emulation != nullptr) report.fallbacks.push_back({"fabric reads by the NIC", emulation});
    const bool both_ends_copy = medium == Medium::sockets || emulation != nullptr;
    report.bytes_copied = report.bytes_staged;
    if (both_ends_copy) report.bytes_copied += connection_.source.released_bytes();
    if (both_ends_copy || medium == Medium::shared_memory)
      report.bytes_copied += connection_.initiator.bytes_read();
    return report;
  }

  bool poll() {
    if (state_ == State::down) return false;
    bool worked = poll_completions();
    if (worked) take_arrivals();
    worked |= place_chunks();
    worked |= deliver_packets();
    // The sink has left a record, and may need the room that these chunks hold. If they waited for credit, so
    // could the peer's, and neither end would consume the packets that return it.
    while (connection_.receives.records() != nullptr && has_chunk_to_place()) place_chunk();
    if (!worked && state_ == State::draining) fail(fault_);
    if (worked && std::exchange(post_refused_, false)) sink_.on_writable();
    if (worked || is_held_up()) driver_.schedule_doorbell(*this);
    return worked || state_ == State::down;
  }

  bool arm() { return !poll(); }

  void ring_doorbell() {
    if (state_ >= State::draining) return;
    try {
      connection_.initiator.issue_reads();
      if (answer_due_ && connection_.sends.open(SendQueue::Reserve::for_status)) answer_due_ = false;
      connection_.receives.post();
      connection_.sends.flush();
    } catch (const Error& error) {
      on_fault({Errc::peer_lost, error.what()});
    }
    if (!check_timer_.running() && awaits_peer()) check_timer_.set_in(check_interval());
  }

 private:
  enum class State : std::uint8_t {
    connecting,
    open,
    /// The endpoint has failed, or the peer has left. The rail still delivers the frames that came before.
    draining,
    down,
  };

  /// The peer has this many checks, over `host_timeout`, in which to show that the rail works.
  static constexpr int max_silent_checks = 4;

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next > state_, "a fabric rail never returns to an earlier state");
    state_ = next;
  }

  void fail(Failure failure) {
    if (state_ == State::down) return;
    enter(State::down);
    sink_.on_down(std::move(failure));
  }

  void on_fault(Failure failure) {
    if (state_ >= State::draining) return;
    fault_ = std::move(failure);
    enter(State::draining);
  }

  /// Returns whether a record with this body can be added now. If not, `on_writable` will follow.
  bool make_room(std::size_t body_size) {
    if (state_ >= State::draining) return false;
    driver_.schedule_doorbell(*this);
    const bool room = connection_.sends.has_room(body_size);
    post_refused_ |= !room;
    return room;
  }

  /// Tells whether the provider has refused something, which must be tried again.
  [[nodiscard]] bool is_held_up() const noexcept {
    return connection_.sends.has_unsent() || connection_.receives.has_unposted() ||
           connection_.initiator.stalled();
  }

  void send_probe() {
    if (!connection_.sends.open(SendQueue::Reserve::for_status)) return;
    connection_.sends.seal(PacketKind::probe);
    driver_.schedule_doorbell(*this);
  }

  /// The first attempt to send makes the provider dial. It may throw.
  void send_first_probe() {
    send_probe();
    connection_.sends.flush();
  }

  /// Returns whether there were any.
  bool poll_completions() {
    try {
      return connection_.endpoint.poll([&](const Completion& completion) { on_completion(completion); });
    } catch (const Error& error) {
      on_fault({Errc::peer_lost, error.what()});
      return false;
    }
  }

  void on_completion(const Completion& completion) {
    if (completion.error != 0) return on_error(completion);
    const Operation& operation = *completion.operation;
    switch (operation.kind) {
      case Operation::Kind::send: return connection_.sends.on_sent(operation.slot);
      case Operation::Kind::receive:
        if (!connection_.receives.on_received(operation.slot, completion.length))
          fail(protocol_error("a packet that it had no credit for"));
        return;
      case Operation::Kind::read:
        if (state_ < State::draining && !connection_.initiator.on_read_complete(operation.slot))
          on_fault({Errc::peer_lost, "the connection was closed"});
        return;
    }
  }

  void on_error(const Completion& completion) {
    const Operation* const operation = completion.operation;
    // The peer never sends more than a packet holds.
    if (completion.error == FI_ETRUNC && operation != nullptr && operation->kind == Operation::Kind::receive)
      return connection_.receives.discard(operation->slot);
    const bool silent = completion.error == FI_ETIMEDOUT || completion.error == FI_EHOSTUNREACH;
    on_fault({silent ? Errc::host_lost : Errc::peer_lost,
              connection_.domain->library().failure("an operation failed", -completion.error).what()});
  }

  /// Acts on the headers of the packets that are next in order.
  void take_arrivals() {
    while (state_ != State::down) {
      const std::optional<PacketHeader> header = connection_.receives.take_arrival();
      if (!header) return;
      if (!connection_.sends.on_arrival(*header) || header->kind > PacketKind::goodbye)
        return fail(protocol_error("a malformed packet"));
      if (state_ == State::connecting) {
        connection_.endpoint.on_peer_answered();
        enter(State::open);
        sink_.on_up();
      }
      for (unsigned count = 0; count < header->released; ++count) {
        if (!connection_.source.release()) return fail(protocol_error("a release of no chunk"));
        sink_.on_released();
      }
      answer_due_ |= header->kind == PacketKind::probe;
      if (header->kind == PacketKind::goodbye) on_fault({Errc::peer_lost, "the connection was closed"});
    }
  }

  /// Returns whether there were any, even if the sink has left them.
  bool deliver_packets() {
    if (connection_.receives.records() == nullptr) return false;
    while (state_ != State::down) {
      ConstBytes* const records = connection_.receives.records();
      if (records == nullptr) break;
      if (records->empty()) {
        connection_.receives.consume();
      } else if (!deliver_record(*records)) {
        break;
      }
    }
    return true;
  }

  /// A chunk waits here until its release can go, since the caller may never poll again afterwards.
  bool place_chunks() {
    bool any = false;
    while (has_chunk_to_place() && connection_.sends.open(SendQueue::Reserve::for_status)) {
      place_chunk();
      any = true;
    }
    return any;
  }

  [[nodiscard]] bool has_chunk_to_place() const noexcept {
    return connection_.initiator.has_ready() && state_ == State::open;
  }

  void place_chunk() {
    connection_.initiator.take_ready();
    connection_.sends.add_release();
    sink_.on_placed();
  }

  /// Removes the first of the records. Returns false if the sink has left it, or if the rail has failed.
  bool deliver_record(ConstBytes& records) {
    const std::optional<PackedRecord> record = first_record(records);
    if (!record) return refuse_record();
    const bool taken = record->is_chunk ? deliver_chunk(load<ChunkHeader>(record->header), record->body)
                                        : sink_.on_frame(load<FrameHeader>(record->header), record->body);
    if (taken) records = records.subspan(record->size());
    return taken;
  }

  bool deliver_chunk(ChunkHeader header, ConstBytes body) {
    if (body.size() != sizeof(RemoteRange) || connection_.initiator.full()) return refuse_record();
    const auto source = load<RemoteRange>(body.data());
    if (source.length == 0 || source.length > max_chunk) return refuse_record();
    // It can no longer be read, and waiting for room to stage it would keep the rail from going down.
    if (state_ == State::draining) return true;
    const ChunkTarget target = sink_.claim(header, source.length);
    if (target) connection_.initiator.add(source, target);
    return static_cast<bool>(target);
  }

  bool refuse_record() {
    fail(protocol_error("a malformed record"));
    return false;
  }

  [[nodiscard]] bool awaits_peer() const noexcept {
    return connection_.sends.awaits_acknowledgement() || !connection_.initiator.empty();
  }

  [[nodiscard]] Duration check_interval() const noexcept {
    return driver_.options_.host_timeout / max_silent_checks;
  }

  /// A provider may lose packets with a connection and make another in silence, or retry for many minutes. A
  /// peer that does not poll is silent too, so the rail fails only if the peer was seen to poll.
  void check_liveness() {
    const std::uint64_t progress = connection_.sends.acknowledged() + connection_.initiator.bytes_read();
    if (std::exchange(checked_progress_, progress) != progress || !awaits_peer()) silence_ = {};
    if (state_ != State::open || !awaits_peer()) return;
    check_timer_.set_in(check_interval());
    if (silence_.checks == 0) send_probe();
    ++silence_.checks;
    // The first call only asks.
    if (sink_.peer_has_polled() && silence_.checks > 1) ++silence_.polls;
    if (silence_.polls == max_silent_checks)
      fail({Errc::host_lost, "the peer polls, and yet does not answer on " + report().detail});
  }

  /// Closing an endpoint drops what it has yet to send, so this waits a little for that. The goodbye only
  /// spares the peer the time that its channel gives a rail to drain.
  void linger() noexcept {
    try {
      if (!connection_.finish_sends(std::chrono::milliseconds{200})) return;
      if (!connection_.sends.open(SendQueue::Reserve::for_credit)) return;
      connection_.sends.seal(PacketKind::goodbye);
      connection_.finish_sends(std::chrono::milliseconds{2});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the peer learns of the end by the set-up socket
    }
  }

  /// This counts the checks in a row that found no progress, and those before which the peer had polled.
  struct Silence {
    int checks = 0;
    int polls = 0;
  };

  Driver<Sink>& driver_;
  Sink& sink_;
  Connection connection_;
  Timer check_timer_{driver_.poller_.timers(), Callback<>::to<&Rail::check_liveness>(this),
                     Timer::Kind::check};
  std::uint64_t checked_progress_ = 0;
  Silence silence_;
  /// This says why the rail is `draining`.
  Failure fault_;
  State state_ = State::connecting;
  /// The sink is owed a call of `on_writable`, and the peer a packet for its probe.
  bool post_refused_ = false;
  bool answer_due_ = false;
};

}  // namespace headrace::detail::fabric
