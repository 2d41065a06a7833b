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

#include "headrace/seam/scanner.hpp"
#include "headrace/transport/rdma/connector.hpp"
#include "headrace/transport/rdma/queue_pair.hpp"

namespace headrace::detail::rdma {

template <class Sink>
class Driver;

struct Unrung;

/// One reliable connection. Frames go in packets. A chunk is lent: its packet tells the receiver where to
/// READ it from, and the receiver's NIC puts it in place.
template <class Sink>
class Rail : public Scanned, public Hook<Unrung> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink, const Secret& secret)
      : driver_{driver},
        sink_{sink},
        connector_{*this, driver.events_, driver.devices_, driver.options_, secret} {
    driver_.scanner_.enrol();
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    if (up_ && !down_) linger();
    pair_.reset();
    driver_.scanner_.dismiss();
  }

  Connector<Rail>& connector() noexcept { return connector_; }

  /// The rail is given up: its destructor need not wait for what was sent.
  void abandon() noexcept { down_ = true; }

  bool post(FrameHeader head, ConstBytes body) {
    if (!has_room(body.size())) return false;
    pair_->mailbox.add(0, head, body);
    return true;
  }

  std::size_t post(ChunkHeader place, Piece source) {
    std::optional<Loan> loan;
    if (has_room(sizeof(Loan))) guard([&] { loan = pair_->lender.lend(source); });
    refused_ |= !loan;
    if (!loan) return 0;
    pair_->mailbox.add(chunk_mark, place, bytes_of(*loan));
    return loan->length;
  }

  DeviceRoute device_route(const Piece& on_device, bool as_source) {
    if (!driver_.options_.gpu.direct_rdma) return {GpuRoute::staged, "Options::gpu.direct_rdma is off"};
    // Some NICs put so short a READ in the completion queue, for the CPU to copy.
    if (on_device.size <= 64) return {GpuRoute::staged, "a NIC leaves pieces of up to 64 bytes to the CPU"};
    Region& region = *on_device.region();
    return as_source ? pair_->lender.reach(region) : pair_->domain->reach(region);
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
    for (const Staging* const staging : {&pair_->lender.staging(), &pair_->fetcher.staging()}) {
      report.bytes_copied = report.bytes_staged += staging->bytes();
      if (staging->bytes() != 0)
        report.fallbacks.push_back({"rdma zero copy", "payload was staged: " + staging->reason});
    }
    return report;
  }

  bool poll() {
    if (!pair_ || down_) return false;
    // Read first: what arrived before the peer left is still to be delivered.
    const bool gone = disconnected_;
    bool worked = reap();
    if (!packets_.empty()) {
      worked = true;
      read_packets();
    }
    if (!worked) {
      if (broken_ || gone) fail(broken_ ? broken_ : Failure{Errc::peer_lost, "the connection was closed"});
      return down_;
    }
    if (std::exchange(refused_, false)) sink_.on_writable();
    if (pair_->fetcher.has_work() || pair_->mailbox.owes_credit() || pair_->queue.unrung())
      driver_.want_doorbell(*this);
    return true;
  }

  /// Notification is one-shot, and misses what came before it: ask, and then look once more.
  bool arm() {
    if (!pair_ || down_) return true;
    if (!std::exchange(armed_, true)) ::ibv_req_notify_cq(pair_->cq.get(), 0);
    return !poll();
  }

  void ring_doorbell() {
    if (down_ || broken_) return;
    guard([&] { pair_->fetcher.issue(); });
    release_placed();
    if (!pair_->fetcher.held() || pair_->mailbox.has_records()) pair_->mailbox.finish();
    check(pair_->queue.ring(), "cannot post to the send queue");
  }

 private:
  friend Connector<Rail>;

  typename Connector<Rail>::Prepared prepare(std::shared_ptr<Device> device, const ibv_port_attr& port) {
    pair_ = std::make_unique<QueuePair>(std::move(device), &on_completion_);
    max_message_ = port.max_msg_sz;
    connector_.move_to(*pair_->qp, IBV_QPS_INIT);
    if (const int number = pair_->mailbox.post_receives())
      throw system_failure("cannot post receives", number);
    const int reads = std::min(pair_->device->limits().max_qp_rd_atom, 16);
    return {pair_->qp.get(),
            {{}, max_message_, static_cast<std::uint16_t>(pair_->slots), static_cast<std::uint16_t>(reads)}};
  }

  /// The dialler sends first, as iWARP demands, and that packet tells the acceptor that the rail works.
  void on_connected(const Greeting& peer, std::size_t reads, bool dialled) {
    pair_->mailbox.start(peer.receives);
    pair_->fetcher.start(reads, std::min(max_message_, peer.max_message));
    driver_.scanner_.scan(*this);
    if (!dialled) return;
    pair_->mailbox.finish(true);
    ring_doorbell();
    come_up();
  }

  void release_placed() {
    pair_->fetcher.release_placed(
        [&](std::optional<std::uint32_t> window) { return pair_->mailbox.release(window); });
  }

  void come_up() {
    up_ = true;
    sink_.on_up();
  }

  void on_disconnected() {
    disconnected_ = true;
    driver_.scanner_.scan(*this);
  }

  void on_completion() {
    armed_ = false;
    driver_.scanner_.scan(*this);
  }

  void fail(Failure failure) {
    if (!std::exchange(down_, true)) sink_.on_down(std::move(failure));
  }

  void check(int number, const char* doing) {
    if (number != 0) fail(Failure{system_failure(doing, number)});
  }

  template <class Step>
  void guard(Step step) {
    try {
      step();
    } catch (const Error& error) {
      fail(Failure{error});
    }
  }

  bool has_room(std::size_t body) {
    if (down_) return false;
    driver_.want_doorbell(*this);
    // While a read is held, records and credit wait too, or steady packets would hold it for ever.
    const bool room = !pair_->fetcher.held() && pair_->mailbox.has_room(body);
    refused_ |= !room;
    return room;
  }

  /// Tells whether there were completions.
  bool reap() {
    std::array<ibv_wc, 32> completions;
    const int count = ::ibv_poll_cq(pair_->cq.get(), completions.size(), completions.data());
    if (count < 0) fail({Errc::peer_lost, "the completion queue failed"});
    for (int index = 0; index < count && !broken_; ++index)
      complete(completions[static_cast<std::size_t>(index)]);
    return count > 0;
  }

  static Failure failure_of(ibv_wc_status status) {
    if (status == IBV_WC_RETRY_EXC_ERR) return {Errc::host_lost, "the peer's NIC did not answer"};
    // A flush comes first only when no request was at fault.
    if (status == IBV_WC_WR_FLUSH_ERR)
      return {Errc::peer_lost, "the NIC stopped the queue pair; the kernel's log may say why"};
    return {Errc::peer_lost, ::ibv_wc_status_str(status)};
  }

  void complete(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
      broken_ = failure_of(completion.status);
    } else if ((completion.wr_id & receive_mark) != 0) {
      if (!down_) receive(completion);
    } else {
      pair_->queue.retire(completion.wr_id, [&](const Work& work) {
        if (work.kind == Work::Kind::packet) pair_->mailbox.on_sent();
        if (work.kind == Work::Kind::read && !down_ && pair_->fetcher.finish(work)) sink_.on_placed();
      });
    }
  }

  void receive(const ibv_wc& completion) {
    const ConstBytes packet = pair_->mailbox.incoming(completion.wr_id, completion.byte_len);
    if (completion.opcode != IBV_WC_RECV || packet.size() < sizeof(PacketHeader))
      return fail(bad_record("a malformed packet"));
    const auto header = load<PacketHeader>(packet.data());
    if (!pair_->mailbox.on_credits(header.credits)) return fail(bad_record("credit that it did not have"));
    if (!up_) {
      connector_.confirm();
      come_up();
    }
    if (header.released != 0) {
      // Soft-RoCE passes on the kernel's bit for this, whose meaning here does not apply to RC.
      const bool invalidated = (completion.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)) != 0;
      if (!pair_->lender.release(invalidated ? std::optional{completion.invalidated_rkey} : std::nullopt)) {
        return fail(bad_record("a release without closing its window"));
      }
      sink_.on_released();
    }
    packets_.push(packet.subspan(sizeof header));
  }

  void read_packets() {
    while (!packets_.empty() && !down_) {
      ConstBytes& records = packets_.front();
      if (!records.empty()) {
        if (!read_record(records)) return;
        continue;
      }
      packets_.pop();
      if (!broken_) check(pair_->mailbox.consume(), "cannot post receives");
    }
  }

  bool read_record(ConstBytes& records) {
    const std::uint32_t mark = records.size() >= frame_prefix ? load<std::uint32_t>(records.data()) : ~0U;
    const std::size_t size = frame_prefix + (mark & ~chunk_mark);
    const bool chunk = (mark & chunk_mark) != 0;
    if (size > records.size() || (chunk && (size != frame_prefix + sizeof(Loan) || pair_->fetcher.full()))) {
      fail(bad_record("a malformed record"));
      return false;
    }
    const ConstBytes body = records.subspan(frame_prefix, size - frame_prefix);
    // On a stopped queue pair a chunk is skipped: waiting for room to stage it would keep the rail from going
    // down.
    if (chunk && !broken_ && !disconnected_) {
      const auto place = load<ChunkHeader>(&records[4]);
      const auto loan = load<Loan>(body.data());
      const ChunkTarget target = sink_.claim(place, loan.length);
      if (!target) return false;
      pair_->fetcher.add(loan, target);
    } else if (!chunk && !sink_.on_frame(load<FrameHeader>(&records[4]), body)) {
      return false;
    }
    records = records.subspan(size);
    return true;
  }

  /// Destroying a queue pair drops what it has yet to send, unlike closing a socket. The peer's NIC
  /// acknowledges by itself, so this is soon over unless the link is dead.
  void linger() noexcept {
    down_ = true;
    if (broken_) return;
    release_placed();
    if (pair_->mailbox.has_records()) pair_->mailbox.finish();
    if (pair_->queue.ring() != 0) return;
    // Long enough for one retransmission, where that can be had.
    const Duration limit = std::clamp<Duration>(
        2 * std::min<Duration>(driver_.options_.rdma.ack_timeout, std::chrono::seconds{1}),
        std::chrono::milliseconds{200}, std::chrono::milliseconds{500});
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (pair_->mailbox.sending() && !broken_ && !disconnected_ &&
           std::chrono::steady_clock::now() < deadline) {
      reap() ? static_cast<void>(pair_->queue.ring()) : static_cast<void>(::sched_yield());
    }
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  Callback<> on_completion_ = Callback<>::to<&Rail::on_completion>(this);
  Connector<Rail> connector_;
  std::unique_ptr<QueuePair> pair_;
  /// The packets that have arrived, less the records that were delivered.
  Fifo<ConstBytes> packets_;
  std::uint32_t max_message_ = 0;
  /// The queue pair has stopped. The rail goes down once what came before has been delivered.
  Failure broken_;
  bool up_ = false;
  bool down_ = false;
  bool disconnected_ = false;
  bool armed_ = false;
  bool refused_ = false;  // a post was
};

}  // namespace headrace::detail::rdma
