#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/seam/poll_set.hpp"
#include "headrace/transport/rdma/connector.hpp"
#include "headrace/transport/rdma/queue_pair.hpp"

namespace headrace::detail::rdma {

template <class Sink>
class Driver;

struct InDoorbellList;

/// One reliable connection. Frames go in packets. For a chunk, a packet tells the receiver where to READ it
/// from, and the receiver's NIC puts it in place.
template <class Sink>
class Rail : public PollSetEntry, public Hook<InDoorbellList> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink, const Secret& secret)
      : driver_{driver},
        sink_{sink},
        connector_{*this, driver.cm_events_, driver.devices_, driver.options_, secret} {
    driver_.poll_set_.on_rail_created();
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    if (state_ == State::open) linger();
    pair_.reset();
    driver_.poll_set_.on_rail_destroyed();
  }

  Connector<Rail>& connector() noexcept { return connector_; }

  /// After this, the destructor does not wait for what was sent.
  void abandon() noexcept {
    if (!is_down()) enter(State::down);
  }

  bool post(FrameHeader header, ConstBytes body) {
    if (!make_room(body.size())) return false;
    pair_->packets.add_record(0, header, body);
    return true;
  }

  std::size_t post(ChunkHeader header, Piece source) {
    std::optional<ReadDescriptor> descriptor;
    if (make_room(sizeof(ReadDescriptor))) fail_on_throw([&] { descriptor = pair_->source.expose(source); });
    if (!descriptor) {
      post_refused_ = true;
      return 0;
    }
    pair_->packets.add_record(chunk_flag, header, bytes_of(*descriptor));
    return descriptor->length;
  }

  DeviceRoute device_route(const Piece& on_device, bool as_source) {
    if (!driver_.options_.gpu.direct_rdma) return {GpuRoute::staged, "Options::gpu.direct_rdma is off"};
    // Some NICs put so short a READ in the completion queue, for the CPU to copy.
    if (on_device.size <= 64) return {GpuRoute::staged, "a NIC leaves pieces of up to 64 bytes to the CPU"};
    Region& region = *on_device.region();
    if (as_source) return pair_->source.device_route(region);
    return pair_->domain->device_route(region);
  }

  [[nodiscard]] RailReport report() const {
    RailReport report{connector_.route(), 0, 0, {}};
    if (!pair_) return report;
    const bool windows = pair_->device->has_windows();
    report.detail += windows ? ", memory windows" : ", own protection domain";
    if (!windows) {
      report.fallbacks.push_back(
          {"rdma memory windows",
           pair_->device->name() +
               " has none, so each chunk's source is registered for as long as it is lent"});
    }
    for (const StagingBuffer* const staging : {&pair_->source.staging(), &pair_->initiator.staging()}) {
      report.bytes_staged += staging->total_bytes();
      if (staging->total_bytes() != 0)
        report.fallbacks.push_back({"rdma zero copy", "payload was staged: " + staging->reason});
    }
    report.bytes_copied = report.bytes_staged;
    return report;
  }

  bool poll() {
    if (!pair_ || is_down()) return false;
    // This is read before the queue, since what arrived before the peer left is still to be delivered.
    const bool was_disconnected = qp_state_ == QpState::disconnected;
    bool worked = poll_cq();
    if (!received_.empty()) {
      worked = true;
      deliver_packets();
    }
    if (!worked) {
      if (qp_state_ == QpState::error) {
        fail(qp_error_);
      } else if (was_disconnected) {
        fail({Errc::peer_lost, "the connection was closed"});
      }
      return is_down();
    }
    if (post_refused_) {
      post_refused_ = false;
      sink_.on_writable();
    }
    if (pair_->initiator.has_work() || pair_->packets.owes_credit() || pair_->send_queue.has_unposted())
      driver_.schedule_doorbell(*this);
    return true;
  }

  /// A notification is one-shot, and misses what came before it. So this asks for one, and then polls again.
  bool arm() {
    if (!pair_ || is_down()) return true;
    if (!cq_armed_) ::ibv_req_notify_cq(pair_->cq.get(), 0);
    cq_armed_ = true;
    return !poll();
  }

  void ring_doorbell() {
    if (is_down() || qp_state_ == QpState::error) return;
    fail_on_throw([&] { pair_->initiator.issue_reads(); });
    release_placed();
    if (!pair_->initiator.read_deferred() || pair_->packets.has_unsent_records()) pair_->packets.flush();
    fail_on_error(pair_->send_queue.post(), "cannot post to the send queue");
  }

 private:
  friend Connector<Rail>;

  /// The sink has been told this much.
  enum class State : std::uint8_t { connecting, open, down };

  /// This much is known of the queue pair. Once it has stopped, the rail still delivers what came before, and
  /// only then goes down.
  enum class QpState : std::uint8_t { working, disconnected, error };

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next > state_, "an RDMA rail opens at most once, and goes down once");
    state_ = next;
  }

  void enter(QpState next) noexcept {
    HEADRACE_ASSERT(next > qp_state_, "a queue pair that has stopped never works again");
    qp_state_ = next;
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ == State::down; }

  void open() {
    enter(State::open);
    sink_.on_up();
  }

  void fail(Failure failure) {
    if (is_down()) return;
    enter(State::down);
    sink_.on_down(std::move(failure));
  }

  void fail_on_error(int error, const char* doing) {
    if (error != 0) fail(Failure{system_failure(doing, error)});
  }

  template <class Step>
  void fail_on_throw(Step step) {
    try {
      step();
    } catch (const Error& error) {
      fail(Failure{error});
    }
  }

  LocalEnd create_queue_pair(std::shared_ptr<Device> device, const ibv_port_attr& port) {
    pair_ = std::make_unique<QueuePair>(std::move(device), &on_cq_event_);
    max_message_ = port.max_msg_sz;
    connector_.modify_qp(*pair_->qp, IBV_QPS_INIT);
    if (const int error = pair_->packets.post_receives()) throw system_failure("cannot post receives", error);
    const int reads = std::min(pair_->device->limits().max_qp_rd_atom, 16);
    return {pair_->qp.get(),
            {{}, max_message_, static_cast<std::uint16_t>(pair_->slots), static_cast<std::uint16_t>(reads)}};
  }

  /// The dialler sends first, as iWARP demands, and that packet tells the acceptor that the rail works.
  void on_connected(const PrivateData& peer, std::size_t max_reads, bool is_dialler) {
    pair_->packets.start(peer.receives);
    pair_->initiator.start(max_reads, std::min(max_message_, peer.max_message));
    driver_.poll_set_.activate(*this);
    if (!is_dialler) return;
    pair_->packets.flush(true);
    ring_doorbell();
    if (!is_down()) open();
  }

  void on_disconnected() {
    if (qp_state_ == QpState::working) enter(QpState::disconnected);
    driver_.poll_set_.activate(*this);
  }

  void on_cq_event() {
    cq_armed_ = false;
    driver_.poll_set_.activate(*this);
  }

  void release_placed() {
    pair_->initiator.release_placed(
        [&](std::optional<std::uint32_t> window_key) { return pair_->packets.send_release(window_key); });
  }

  /// Returns whether a record with this body can be added now. If not, `on_writable` will follow.
  bool make_room(std::size_t body_size) {
    if (is_down()) return false;
    driver_.schedule_doorbell(*this);
    // While a READ is deferred, records and credit wait too, or steady packets would defer it for ever.
    const bool room = !pair_->initiator.read_deferred() && pair_->packets.make_room(body_size);
    post_refused_ |= !room;
    return room;
  }

  /// Returns whether there were completions.
  bool poll_cq() {
    std::array<ibv_wc, 32> completions;
    const int count = ::ibv_poll_cq(pair_->cq.get(), completions.size(), completions.data());
    if (count < 0) fail({Errc::peer_lost, "the completion queue failed"});
    for (int index = 0; index < count && qp_state_ != QpState::error; ++index)
      on_completion(completions[static_cast<std::size_t>(index)]);
    return count > 0;
  }

  static Failure failure_of(ibv_wc_status status) {
    if (status == IBV_WC_RETRY_EXC_ERR) return {Errc::host_lost, "the peer's NIC did not answer"};
    // A flush comes first only when no request was at fault.
    if (status == IBV_WC_WR_FLUSH_ERR)
      return {Errc::peer_lost, "the NIC stopped the queue pair; the kernel's log may say why"};
    return {Errc::peer_lost, ::ibv_wc_status_str(status)};
  }

  void on_completion(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
      qp_error_ = failure_of(completion.status);
      enter(QpState::error);
    } else if ((completion.wr_id & receive_id_flag) != 0) {
      if (!is_down()) on_receive(completion);
    } else {
      pair_->send_queue.retire(completion.wr_id, [&](const WorkContext& context) { on_retired(context); });
    }
  }

  void on_retired(const WorkContext& context) {
    if (context.kind == WorkContext::Kind::send) pair_->packets.on_send_complete();
    if (context.kind != WorkContext::Kind::read || is_down()) return;
    const bool placed = pair_->initiator.on_read_complete(context);
    if (placed) sink_.on_placed();
  }

  /// Acts on the packet's header, and queues its records.
  void on_receive(const ibv_wc& completion) {
    const ConstBytes packet = pair_->packets.received_packet(completion.wr_id, completion.byte_len);
    if (completion.opcode != IBV_WC_RECV || packet.size() < sizeof(PacketHeader))
      return fail(protocol_error("a malformed packet"));
    const auto header = load<PacketHeader>(packet.data());
    if (!pair_->packets.add_credits(header.credits))
      return fail(protocol_error("credit that it did not have"));
    if (state_ == State::connecting) {
      connector_.notify_established();
      open();
    }
    if (header.released != 0) {
      // Soft-RoCE passes on the kernel's bit for this, which here has a meaning that does not apply to RC.
      const bool invalidated = (completion.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)) != 0;
      if (!pair_->source.release(invalidated ? std::optional{completion.invalidated_rkey} : std::nullopt))
        return fail(protocol_error("a release without closing its window"));
      sink_.on_released();
    }
    received_.push(packet.subspan(sizeof header));
  }

  void deliver_packets() {
    while (!received_.empty() && !is_down()) {
      ConstBytes& records = received_.front();
      if (!records.empty()) {
        if (!deliver_record(records)) return;
        continue;
      }
      received_.pop();
      if (qp_state_ != QpState::error)
        fail_on_error(pair_->packets.on_packet_consumed(), "cannot post receives");
    }
  }

  /// Removes the first of the records. Returns false if the sink has left it, or if the rail has failed.
  bool deliver_record(ConstBytes& records) {
    const std::uint32_t length_and_flags =
        records.size() >= frame_prefix ? load<std::uint32_t>(records.data()) : ~0U;
    const std::size_t size = frame_prefix + (length_and_flags & ~chunk_flag);
    const bool is_chunk = (length_and_flags & chunk_flag) != 0;
    if (size > records.size() ||
        (is_chunk && (size != frame_prefix + sizeof(ReadDescriptor) || pair_->initiator.full()))) {
      fail(protocol_error("a malformed record"));
      return false;
    }
    const ConstBytes body = records.subspan(frame_prefix, size - frame_prefix);
    // A chunk is skipped if the queue pair has stopped. Waiting for room to stage it would keep the rail from
    // going down.
    if (is_chunk && qp_state_ == QpState::working) {
      const auto descriptor = load<ReadDescriptor>(body.data());
      const ChunkTarget target = sink_.claim(load<ChunkHeader>(&records[4]), descriptor.length);
      if (!target) return false;
      pair_->initiator.add(descriptor, target);
    } else if (!is_chunk && !sink_.on_frame(load<FrameHeader>(&records[4]), body)) {
      return false;
    }
    records = records.subspan(size);
    return true;
  }

  /// Unlike closing a socket, destroying a queue pair drops what it has yet to send, so this waits for that.
  /// The peer's NIC acknowledges by itself, so the wait is short unless the link is dead.
  void linger() noexcept {
    enter(State::down);
    if (qp_state_ == QpState::error) return;
    release_placed();
    if (pair_->packets.has_unsent_records()) pair_->packets.flush();
    if (pair_->send_queue.post() != 0) return;
    // The limit allows for one retransmission, unless that would take too long.
    const Duration limit = std::clamp<Duration>(
        2 * std::min<Duration>(driver_.options_.rdma.ack_timeout, std::chrono::seconds{1}),
        std::chrono::milliseconds{200}, std::chrono::milliseconds{500});
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (pair_->packets.has_sends_in_flight() && qp_state_ == QpState::working &&
           std::chrono::steady_clock::now() < deadline) {
      if (poll_cq()) {
        pair_->send_queue.post();
      } else {
        ::sched_yield();
      }
    }
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  Callback<> on_cq_event_ = Callback<>::to<&Rail::on_cq_event>(this);
  Connector<Rail> connector_;
  std::unique_ptr<QueuePair> pair_;
  /// These are the packets that have arrived, less the records that were delivered.
  Fifo<ConstBytes> received_;
  std::uint32_t max_message_ = 0;
  /// This says why the queue pair is in `QpState::error`.
  Failure qp_error_;
  State state_ = State::connecting;
  QpState qp_state_ = QpState::working;
  bool cq_armed_ = false;
  /// The sink is owed a call of `on_writable`.
  bool post_refused_ = false;
};

}  // namespace headrace::detail::rdma
