#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/transport/rdma/connector.hpp"
#include "headrace/transport/rdma/direct_sender.hpp"

namespace headrace::detail::rdma {

/// Gives a rail its direct access, on queue pairs of their own. Initiators start this end's reads and writes,
/// and are in the rail's usual domain, so local memory is registered once for all peers. Targets take the
/// peer's, and are in a domain that holds nothing but the windows that were opened to this peer.
///
/// The queue pairs are joined with the rail, and not at the first exposure. An owner that has sent a token
/// may never poll again, and so could not finish a handshake.
class DirectAccess final : public DirectPort {
 public:
  /// `on_work` is called when the rail must be polled. It may throw.
  DirectAccess(std::shared_ptr<Device> device, ProtectionDomain& local_domain, std::size_t pairs,
               Callback<> on_work)
      : device_{std::move(device)},
        local_domain_{local_domain},
        on_work_{on_work},
        // An error flushes every request, signalled or not, and the completion queue must hold them all.
        work_cq_{device_->create_cq(pairs * depth_, &listener_)},
        signal_cq_{device_->create_cq(signal_receives + pairs, &listener_)} {
    for (std::size_t index = 0; index < pairs; ++index) {
      ibv_qp_cap initiator{depth_, 1, 1, 1, 0};
      initiators_.push_back(Device::create_qp(local_domain_, work_cq_.get(), initiator));
      ibv_qp_cap target{1, index == 0 ? signal_receives : 1, 1, 1, 0};
      targets_.push_back(Device::create_qp(*window_domain_, signal_cq_.get(), target));
    }
  }

  DirectAccess(const DirectAccess&) = delete;
  DirectAccess& operator=(const DirectAccess&) = delete;

  /// The NIC is stopped before any memory is freed or deregistered.
  ~DirectAccess() {
    for (std::vector<Qp>* const qps : {&initiators_, &targets_}) {
      for (const Qp& qp : *qps) stop_qp(*qp);
      qps->clear();
    }
  }

  /// Adds the queue pairs to the connector's list.
  void list_ends(std::vector<QpEnd>& ends) const {
    for (const Qp& qp : initiators_) ends.push_back({qp.get(), QpRole::initiator, QpRole::target, 0});
    for (const Qp& qp : targets_) {
      ends.push_back(
          {qp.get(), QpRole::target, QpRole::initiator, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE});
    }
  }

  /// Puts the joined queue pairs to work, and tells whether there are any. It may throw.
  bool start(const Agreement& agreement) {
    for (const Qp& qp : initiators_) {
      if (!agreement.has_joined(qp.get())) break;
      senders_.emplace_back(local_domain_, *qp, senders_.size(), depth_, agreement.max_message,
                            device_->soft_roce());
    }
    if (senders_.empty() || !agreement.has_joined(targets_.front().get())) return false;
    for (std::uint32_t count = 0; count < signal_receives; ++count) {
      if (const int error = post_receive()) throw system_failure("cannot post receives", error);
    }
    return true;
  }

  RemoteSegment open(std::uint64_t window, const Piece& piece, GpuRoute route, bool writable) override {
    const Bytes bytes{piece.data, piece.size};
    const unsigned access = remote_read | (writable ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0U);
    Mr mr = piece.device() != nullptr ? window_domain_->register_device(*piece.region(), bytes, route, access)
                                      : window_domain_->register_memory(bytes, access);
    const RemoteSegment segment{.address = reinterpret_cast<std::uintptr_t>(piece.data), .key = mr->rkey};
    windows_[window].push_back(std::move(mr));
    return segment;
  }

  void close(std::uint64_t window) noexcept override { windows_.erase(window); }

  void signal_withdrawal(std::uint32_t number) override {
    senders_.front().signal(number);
    on_work_();
  }

  /// If a target has failed, the peer learns that from its own requests, and ends the rail.
  std::optional<std::uint32_t> latest_withdrawal() override {
    for (ibv_wc completion; ::ibv_poll_cq(signal_cq_.get(), 1, &completion) == 1;) {
      if (completion.status != IBV_WC_SUCCESS) continue;
      if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) latest_withdrawal_ = completion.imm_data;
      post_receive();
    }
    return latest_withdrawal_;
  }

  std::string_view post(DirectVerb verb, DirectCursor& cursor, std::span<const RemoteSegment> window,
                        DirectBatch& batch) override {
    if (failure_) return {};
    on_work_();
    // Among queue pairs that are equally busy, each takes its turn.
    next_sender_ = (next_sender_ + 1) % senders_.size();
    for (std::size_t index = 0; index < senders_.size(); ++index) {
      if (senders_[index].bytes_in_flight() < senders_[next_sender_].bytes_in_flight()) next_sender_ = index;
    }
    return senders_[next_sender_].post(verb, cursor, window, batch);
  }

  [[nodiscard]] std::uint64_t bytes_in_flight() const noexcept override {
    std::uint64_t bytes = 0;
    for (const DirectSender& sender : senders_) bytes += sender.bytes_in_flight();
    return bytes;
  }

  /// Tells whether a completion is due. The rail need not poll or arm this otherwise.
  [[nodiscard]] bool awaits_completions() const noexcept {
    return !failure_ && !std::ranges::all_of(senders_, &DirectSender::idle);
  }

  /// It is set once a request has failed, and the rail must then go down.
  [[nodiscard]] const Failure& failure() const noexcept { return failure_; }

  /// Passes each batch that is over to `on_done`, and tells whether anything happened. `describe` gives the
  /// failure for a completion's status.
  template <class OnDone, class Describe>
  bool poll(OnDone on_done, Describe describe) {
    std::array<ibv_wc, 16> completions;
    const int count = ::ibv_poll_cq(work_cq_.get(), completions.size(), completions.data());
    if (count < 0) failure_ = {Errc::peer_lost, "the completion queue failed"};
    for (int index = 0; index < count && !failure_; ++index) {
      const ibv_wc& completion = completions[static_cast<std::size_t>(index)];
      if (completion.status == IBV_WC_REM_ACCESS_ERR) {
        failure_ = {Errc::aborted, "a window was revoked during a transfer"};
      } else if (completion.status != IBV_WC_SUCCESS) {
        failure_ = describe(completion.status);
      } else if (DirectBatch* const batch = senders_[completion.wr_id >> queue_id_shift].on_completion()) {
        on_done(*batch);
      }
    }
    for (const DirectSender& sender : senders_) {
      if (sender.error() != 0 && !failure_)
        failure_ = Failure{system_failure("cannot post to the send queue", sender.error())};
    }
    return count > 0 || failure_;
  }

  /// A notification is one-shot, and misses what came before it. So a poll must follow.
  void arm() noexcept {
    if (!armed_) ::ibv_req_notify_cq(work_cq_.get(), 0);
    armed_ = true;
  }

  void add_to(RailReport& report) const {
    for (const DirectSender& sender : senders_) {
      if (!sender.staging()) continue;
      report.bytes_staged += sender.staging()->total_bytes();
      report.bytes_copied += sender.staging()->total_bytes();
      add_fallback(report.fallbacks, {"rdma zero copy", "payload was staged: " + sender.staging()->reason});
    }
  }

 private:
  /// The peer takes its signals before it answers a withdrawal. So those that it has yet to take are among
  /// the ones that are unanswered, or were unacknowledged or deferred at its last answer.
  static constexpr std::uint32_t signal_receives = max_signalled_withdrawals + DirectSender::max_signals + 1;
  static_assert(signal_receives <= Device::min_work_requests);

  /// A signal has no payload. Returns an error number, or zero.
  int post_receive() const noexcept {
    ibv_recv_wr request{};
    ibv_recv_wr* bad_request = nullptr;
    return ::ibv_post_recv(targets_.front().get(), &request, &bad_request);
  }

  void on_cq_event() {
    armed_ = false;
    on_work_();
  }

  /// The initiator's completions report each fault, and only it can tell a revoked key from a broken link.
  template <class Event>
  void ignore(Event /*event*/) noexcept {}

  std::shared_ptr<Device> device_;
  ProtectionDomain& local_domain_;
  Callback<> on_work_;
  DeviceListener listener_{Callback<>::to<&DirectAccess::on_cq_event>(this),
                           Callback<Failure>::to<&DirectAccess::ignore<Failure>>(this),
                           Callback<std::uint8_t>::to<&DirectAccess::ignore<std::uint8_t>>(this)};
  std::shared_ptr<ProtectionDomain> window_domain_ = device_->create_domain();
  /// These are the registrations of each open window, by its key.
  std::unordered_map<std::uint64_t, std::vector<Mr>> windows_;
  std::uint32_t depth_ = device_->queue_depth();
  Cq work_cq_;
  Cq signal_cq_;
  std::vector<Qp> initiators_;
  std::vector<Qp> targets_;
  std::deque<DirectSender> senders_;
  std::size_t next_sender_ = 0;
  std::optional<std::uint32_t> latest_withdrawal_;
  Failure failure_;
  bool armed_ = false;
};

}  // namespace headrace::detail::rdma
