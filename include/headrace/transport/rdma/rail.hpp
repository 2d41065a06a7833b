#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/seam/poll_set.hpp"
#include "headrace/transport/rdma/connection.hpp"
#include "headrace/transport/rdma/direct_access.hpp"

namespace headrace::detail::rdma {

template <class Sink>
class Driver;

struct InDoorbellList;

/// Joins one port to one of the peer's. Frames go in packets. For a chunk, a packet tells the receiver where
/// to READ it from, and the receiver's NIC puts it in place. Each end's first record is the rail's secret,
/// and the rail is up once that has come.
template <class Sink>
class Rail : public PollSetEntry, public Hook<InDoorbellList> {
 public:
  /// It may throw.
  Rail(Driver<Sink>& driver, Sink& sink, Port port, const Secret& secret)
      : driver_{driver},
        sink_{sink},
        port_{std::move(port)},
        secret_{secret},
        connection_{port_.device, driver.options_.rdma, listener_},
        direct_{make_direct_access()},
        connector_{driver.poller_,
                   driver.cm_events_,
                   driver.options_,
                   port_,
                   ends(),
                   connection_.receives(),
                   secret,
                   Callback<const Agreement&>::to<&Rail::on_connected>(this),
                   Callback<Failure>::to<&Rail::on_stopped>(this)} {
    if (const int error = packets().post_receives()) throw system_failure("cannot post receives", error);
    port_.device->add_listener(listener_);
    driver_.poll_set_.on_rail_created();
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    if (state_ == State::open || state_ == State::abandoned) close();
    driver_.poll_set_.on_rail_destroyed();
  }

  Connector& connector() noexcept { return connector_; }
  [[nodiscard]] std::string answer() const { return connector_.answer(); }
  void take_answer(const std::string& answer) { connector_.take_answer(answer); }

  /// After this, the destructor does not wait for what was sent.
  void abandon() noexcept {
    if (!is_down()) enter(state_ == State::open ? State::abandoned : State::down);
  }

  bool post(FrameHeader header, ConstBytes body) {
    if (is_down()) return false;
    driver_.schedule_doorbell(*this);
    if (!packets().make_room(frame_prefix + body.size())) {
      post_refused_ = true;
      return false;
    }
    copy_bytes(packets().add_record(0, header, body.size()), body.data(), body.size());
    return true;
  }

  std::size_t post(ChunkHeader header, Piece piece) {
    if (is_down()) return 0;
    driver_.schedule_doorbell(*this);
    std::size_t length = 0;
    fail_on_throw([&] { length = source().add_chunk(header, piece); });
    post_refused_ |= length == 0;
    return length;
  }

  std::size_t extend_chunk(const Piece& piece) {
    std::size_t length = 0;
    fail_on_throw([&] { length = source().extend_chunk(piece); });
    return length;
  }

  DeviceRoute device_route(const Piece& on_device, bool as_source) {
    if (!driver_.options_.gpu.direct_rdma) return {GpuRoute::staged, "Options::gpu.direct_rdma is off"};
    if (on_device.size <= max_read_in_completion)
      return {GpuRoute::staged, "a NIC leaves pieces of up to 64 bytes to the CPU"};
    Region& region = *on_device.region();
    return as_source ? connection_.domain().source_route(region) : connection_.domain().device_route(region);
  }

  [[nodiscard]] std::string_view nic() const noexcept { return port_.nic; }
  DirectPort* direct_port() noexcept { return has_direct_port_ ? direct_.get() : nullptr; }

  [[nodiscard]] RailReport report() const {
    RailReport report = connection_.report(port_.description());
    if (direct_) direct_->add_to(report);
    return report;
  }

  bool poll() {
    if (is_down()) return false;
    // This is read before the queue, since what arrived before the peer left is still to be delivered.
    const QpState before = qp_state_;
    bool worked = poll_cq();
    if (worked) progress_chunks();
    if (awaits_direct_completions()) worked |= poll_direct();
    if (!received_.empty()) {
      worked = true;
      deliver_packets();
    }
    if (!worked) {
      const bool drained =
          before == QpState::faulted || (before == QpState::stopped && !source().is_releasing());
      if (drained || qp_state_ == QpState::error) fail(why_stopped_);
      return is_down();
    }
    if (post_refused_) {
      post_refused_ = false;
      sink_.on_writable();
    }
    if (connection_.has_work()) driver_.schedule_doorbell(*this);
    return true;
  }

  /// A notification is one-shot, and misses what came before it. So this asks for one, and then polls again.
  bool arm() {
    if (is_down()) return true;
    if (!cq_armed_) ::ibv_req_notify_cq(connection_.cq(), 0);
    cq_armed_ = true;
    if (awaits_direct_completions()) direct_->arm();
    return !poll();
  }

  void ring_doorbell() {
    if (is_down() || qp_state_ == QpState::error) return;
    fail_on_throw([&] { connection_.ring_doorbell(); });
  }

 private:
  /// The sink has been told this much. It hears nothing more once the rail is `abandoned`.
  enum class State : std::uint8_t { connecting, open, abandoned, down };

  /// This much is known of the queue pairs. Once the peer or the device has stopped them, the rail still
  /// delivers what came before, and only then goes down. No completion counts after one that is an `error`.
  /// A `faulted` device may complete nothing more, so the rail does not wait for its windows to close.
  enum class QpState : std::uint8_t { working, stopped, faulted, error };

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next > state_, "an RDMA rail opens at most once, and goes down once");
    state_ = next;
  }

  /// The first reason is the one that counts.
  void enter(QpState next, Failure why) noexcept {
    if (qp_state_ == QpState::working) why_stopped_ = std::move(why);
    qp_state_ = std::max(qp_state_, next);
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ >= State::abandoned; }
  PacketQueue& packets() noexcept { return connection_.packets(); }
  ReadSource& source() noexcept { return connection_.source(); }
  ReadInitiator& initiator() noexcept { return connection_.initiator(); }

  void fail(Failure failure) {
    if (is_down()) return;
    enter(State::down);
    sink_.on_down(std::move(failure));
  }

  template <class Step>
  void fail_on_throw(Step step) {
    try {
      step();
    } catch (const Error& error) {
      fail(Failure{error});
    }
  }

  /// On iWARP each queue pair would need a connection of its own from rdma_cm.
  std::unique_ptr<DirectAccess> make_direct_access() {
    if (port_.device->iwarp()) return nullptr;
    return std::make_unique<DirectAccess>(port_.device, connection_.domain(),
                                          driver_.options_.rdma.data_queue_pairs,
                                          Callback<>::to<&Rail::activate>(this));
  }

  [[nodiscard]] std::vector<QpEnd> ends() const {
    std::vector<QpEnd> listed = connection_.ends();
    if (direct_) direct_->list_ends(listed);
    return listed;
  }

  void activate() noexcept { driver_.poll_set_.activate(*this); }

  [[nodiscard]] bool awaits_direct_completions() const noexcept {
    return direct_ && direct_->awaits_completions();
  }

  [[gnu::noinline]] bool poll_direct() {
    if (is_down()) return false;
    const bool worked = direct_->poll([&](DirectBatch& batch) { sink_.on_batch_done(batch); },
                                      [&](ibv_wc_status status) { return failure_of(status); });
    if (direct_->failure()) on_stopped(direct_->failure());
    return worked;
  }

  void on_connected(const Agreement& agreement) {
    if (is_down()) return;
    connection_.start(agreement);
    has_direct_port_ = direct_ && direct_->start(agreement);
    sends_first_ = agreement.sends_first;
    activate();
    if (sends_first_) return send_secret();
    sink_.on_answer_ready();
  }

  void send_secret() {
    post(std::bit_cast<FrameHeader>(secret_), {});
    ring_doorbell();
  }

  void on_secret(const Secret& shown) {
    if (!same_secret(shown, secret_)) return fail({Errc::protocol_violation, "a stranger answered on RDMA"});
    if (!sends_first_) send_secret();
    if (is_down()) return;
    enter(State::open);
    sink_.on_up();
  }

  void on_stopped(Failure why) {
    enter(QpState::stopped, std::move(why));
    activate();
  }

  void on_device_fault(Failure why) {
    enter(QpState::faulted, std::move(why));
    activate();
  }

  /// A rail that the channel cannot replace is left to the NIC's retries, which may outlast the outage.
  void on_port_down(std::uint8_t number) {
    if (number != port_.number || is_down() || port_.device->port(number).state == IBV_PORT_ACTIVE) return;
    if (state_ == State::connecting || sink_.can_replace_rail()) fail(port_failure());
  }

  void on_cq_event() {
    cq_armed_ = false;
    activate();
  }

  [[nodiscard]] Failure port_failure() const { return {Errc::host_lost, port_.name() + " is down"}; }

  /// Returns whether there were completions.
  bool poll_cq() {
    std::array<ibv_wc, 32> completions;
    const int count = ::ibv_poll_cq(connection_.cq(), completions.size(), completions.data());
    if (count < 0) fail({Errc::peer_lost, "the completion queue failed"});
    for (int index = 0; index < count && qp_state_ != QpState::error; ++index) {
      const ibv_wc& completion = completions[static_cast<std::size_t>(index)];
      if (completion.status != IBV_WC_SUCCESS) {
        enter(QpState::error, failure_of(completion.status));
      } else if ((completion.wr_id & receive_id_flag) != 0) {
        on_receive(completion);
      } else {
        connection_.on_send_completion(completion.wr_id);
      }
    }
    return count > 0;
  }

  [[gnu::noinline, gnu::cold]] Failure failure_of(ibv_wc_status status) {
    Failure why{Errc::peer_lost, ::ibv_wc_status_str(status)};
    if (status == IBV_WC_RETRY_EXC_ERR) {
      const bool port_is_up = port_.device->port(port_.number).state == IBV_PORT_ACTIVE;
      why = port_is_up ? Failure{Errc::host_lost, "the peer's NIC did not answer"} : port_failure();
    } else if (status == IBV_WC_WR_FLUSH_ERR) {
      // A flush comes first only when no request was at fault, and then an event may tell the cause.
      port_.device->read_async_events();
      why.reason = "the NIC stopped the queue pair; the kernel's log may say why";
    }
    return why;
  }

  /// Acts on the packet's header, and queues its records.
  void on_receive(const ibv_wc& completion) {
    const ConstBytes packet = packets().received_packet(completion.wr_id, completion.byte_len);
    if (completion.opcode != IBV_WC_RECV || packet.size() < sizeof(PacketHeader))
      return fail(protocol_error("a malformed packet"));
    const auto header = load<PacketHeader>(packet.data());
    if (!packets().add_credits(header.credits)) return fail(protocol_error("credit that it did not have"));
    if (!source().on_returned(header.released)) return fail(protocol_error("a release of no chunk"));
    if (header.closing != 0) enter(QpState::stopped, {Errc::peer_lost, "the connection was closed"});
    received_.push(packet.subspan(sizeof header));
  }

  void progress_chunks() {
    if (is_down()) return;
    initiator().finish_reads([&] {
      packets().add_release();
      sink_.on_placed();
    });
    source().release([&] { sink_.on_released(); });
    // This takes new credit before the sink's frames can, or steady frames would keep chunks waiting.
    source().announce(packets());
  }

  void deliver_packets() {
    while (!received_.empty() && !is_down()) {
      ConstBytes& records = received_.front();
      if (!records.empty()) {
        if (!deliver_record(records)) return;
        continue;
      }
      received_.pop();
      const int error = qp_state_ == QpState::working ? packets().on_packet_consumed() : 0;
      if (error != 0) fail(Failure{system_failure("cannot post receives", error)});
    }
  }

  /// Removes the first of the records. Returns false if the sink has left it, or if the rail has failed.
  bool deliver_record(ConstBytes& records) {
    const std::optional<PackedRecord> record = first_record(records);
    if (!record) return reject_record();
    if (state_ == State::connecting) [[unlikely]] {
      on_secret(load<Secret>(record->header));
    } else if (record->is_chunk) {
      if (!claim_chunk(load<ChunkHeader>(record->header), record->body)) return false;
    } else if (!sink_.on_frame(load<FrameHeader>(record->header), record->body)) {
      return false;
    }
    records = records.subspan(record->size());
    return true;
  }

  bool claim_chunk(ChunkHeader header, ConstBytes body) {
    // It is skipped if it cannot be read. Waiting for room to stage it would keep the rail from going down.
    if (qp_state_ != QpState::working) return true;
    const std::optional<std::size_t> length = initiator().length_of(body);
    if (!length) return reject_record();
    const ChunkTarget target = sink_.claim(header, *length);
    if (target) initiator().add(body, *length, target);
    return static_cast<bool>(target);
  }

  bool reject_record() {
    fail(protocol_error("a malformed record"));
    return false;
  }

  /// Unlike closing a socket, destroying a queue pair drops what it has yet to send, and tells the peer
  /// nothing. The peer's NIC acknowledges by itself, so the waits are short unless the link is dead.
  void close() noexcept {
    const bool lingers = state_ == State::open;
    enter(State::down);
    if (qp_state_ != QpState::working) return;
    if (lingers) {
      packets().flush();
      // The limit allows for one retransmission, unless that would take too long.
      const Duration timeout = std::min<Duration>(driver_.options_.rdma.ack_timeout, std::chrono::seconds{1});
      await_sends(
          std::clamp<Duration>(2 * timeout, std::chrono::milliseconds{200}, std::chrono::milliseconds{500}));
    }
    // The peer may have gone already, so this packet gets only the time to leave. If it is lost, the peer
    // learns from the set-up socket.
    packets().close();
    await_sends(std::chrono::milliseconds{1});
  }

  void await_sends(Duration limit) noexcept {
    if (qp_state_ != QpState::working || connection_.post_packets() != 0) return;
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (packets().has_sends_in_flight() && qp_state_ == QpState::working &&
           std::chrono::steady_clock::now() < deadline) {
      if (!poll_cq()) ::sched_yield();
    }
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  Port port_;
  Secret secret_;
  DeviceListener listener_{Callback<>::to<&Rail::on_cq_event>(this),
                           Callback<Failure>::to<&Rail::on_device_fault>(this),
                           Callback<std::uint8_t>::to<&Rail::on_port_down>(this)};
  Connection connection_;
  /// It is null on iWARP.
  std::unique_ptr<DirectAccess> direct_;
  Connector connector_;
  /// These are the packets that have arrived, less the records that were delivered.
  Fifo<ConstBytes> received_;
  Failure why_stopped_;
  State state_ = State::connecting;
  QpState qp_state_ = QpState::working;
  bool sends_first_ = false;
  bool has_direct_port_ = false;
  bool cq_armed_ = false;
  /// The sink is owed a call of `on_writable`.
  bool post_refused_ = false;
};

}  // namespace headrace::detail::rdma
