#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "headrace/transport/rdma/connector.hpp"
#include "headrace/transport/rdma/packet_queue.hpp"
#include "headrace/transport/rdma/queue_pair.hpp"
#include "headrace/transport/rdma/read_initiator.hpp"
#include "headrace/transport/rdma/read_source.hpp"

namespace headrace::detail::rdma {

/// Owns what a rail holds on its device for packets and chunks. Its queue pairs share one completion queue.
/// The control queue pair carries the packets, so that they never wait behind a READ. On iWARP it carries the
/// READs too.
class Connection {
 public:
  /// The listener must outlive this. It may throw.
  Connection(std::shared_ptr<Device> device, const RdmaOptions& options, DeviceListener& listener)
      : device_{std::move(device)},
        data_pairs_{device_->iwarp() ? 0U : options.data_queue_pairs},
        // An error flushes every request, signalled or not, and the completion queue must hold them all.
        cq_{device_->create_cq(data_pairs_ * depth_ + depth_ + slots_, &listener)},
        pairs_{create_pairs()} {}

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// The NIC is stopped before any memory is freed.
  ~Connection() {
    for (const Pair& pair : pairs_) {
      if (pair.queue_pair) pair.queue_pair->stop();
    }
    source_.close();
    pairs_.clear();
  }

  [[nodiscard]] ibv_cq* cq() const noexcept { return cq_.get(); }
  [[nodiscard]] ProtectionDomain& domain() const noexcept { return *domain_; }
  [[nodiscard]] std::size_t receives() const noexcept { return slots_; }
  PacketQueue& packets() noexcept { return packets_; }
  ReadSource& source() noexcept { return source_; }
  ReadInitiator& initiator() noexcept { return initiator_; }

  /// Lists the queue pairs for the connector.
  [[nodiscard]] std::vector<QpEnd> ends() const {
    std::vector<QpEnd> listed;
    listed.reserve(pairs_.size());
    for (const Pair& pair : pairs_) listed.push_back(pair.end);
    return listed;
  }

  /// Drops the queue pairs that were not joined, and puts the rest to work. It may throw.
  void start(const Agreement& agreement) {
    for (Pair& pair : pairs_) {
      if (pair.end.role != QpRole::control && !agreement.has_joined(pair.end.qp)) pair.queue_pair.reset();
    }
    std::vector<SendQueue*> queues = queues_of(device_->iwarp() ? QpRole::control : QpRole::data);
    if (queues.empty() || !agreement.has_joined(control().get()))
      throw Error{Errc::protocol_violation, "the peer's RDMA handshake lacks a queue pair"};
    packets_.start(agreement.peer_receives);
    source_.start(queues, queues_of(QpRole::read_only_source).empty() ? nullptr : read_only_domain_.get());
    for (SendQueue* const reader : queues_of(QpRole::read_only_reader)) queues.push_back(reader);
    // READs past those that the peer serves at once wait in the NIC, and hold up the requests behind them.
    const bool holds_up = device_->iwarp() || device_->soft_roce();
    initiator_.start(queues, holds_up ? agreement.max_reads : depth_, agreement.max_message);
  }

  void on_send_completion(std::uint64_t wr_id) noexcept {
    pairs_[wr_id >> queue_id_shift].queue_pair->sends().on_completion(wr_id);
  }

  /// Tells whether `ring_doorbell` may have something to do.
  [[nodiscard]] bool has_work() const noexcept {
    return packets_.has_packet_to_send() || source_.has_chunks() || initiator_.has_chunks();
  }

  /// Posts all that can be posted, in one chain to each queue pair. It may throw.
  void ring_doorbell() {
    const bool has_chunks = source_.has_chunks() || initiator_.has_chunks();
    if (has_chunks) {
      source_.add_requests();
      source_.announce(packets_);
      initiator_.issue_reads();
    }
    packets_.flush();
    for (const Pair& pair : std::span{pairs_}.first(has_chunks ? pairs_.size() : 1)) {
      if (!pair.queue_pair || !pair.queue_pair->sends().has_unposted()) continue;
      // A completion costs a poll, and may wake the node.
      const bool awaited =
          pair.end.role != QpRole::control || data_pairs_ == 0 || packets_.has_sends_in_flight();
      if (const int error = pair.queue_pair->sends().post(awaited))
        throw system_failure("cannot post to the send queue", error);
    }
  }

  /// Returns an error number, or zero.
  int post_packets() noexcept { return control().sends().post(); }

  [[nodiscard]] RailReport report(std::string port) const {
    constexpr std::array means{", memory windows", ", own protection domain", ", trusted peers"};
    RailReport report{std::move(port) + means[static_cast<std::size_t>(device_->lending())], 0, 0, {}};
    if (device_->lending() == Lending::ranges) {
      report.fallbacks.push_back(
          {"rdma memory windows", device_->name() +
                                      " has none, so each chunk's source is registered for as long "
                                      "as it is lent; see Options::rdma.trusted_peers"});
    }
    for (const StagingRing<Mr>* const staging : {&source_.staging(), &initiator_.staging()}) {
      report.bytes_staged += staging->total_bytes();
      if (staging->total_bytes() != 0)
        report.fallbacks.push_back({"rdma zero copy", "payload was staged: " + staging->reason});
    }
    report.bytes_copied = report.bytes_staged;
    return report;
  }

 private:
  struct Pair {
    /// It is null if the peer had no partner for it.
    std::unique_ptr<QueuePair> queue_pair;
    QpEnd end;
  };

  [[nodiscard]] QueuePair& control() const noexcept { return *pairs_.front().queue_pair; }

  [[nodiscard]] std::vector<SendQueue*> queues_of(QpRole role) const {
    std::vector<SendQueue*> queues;
    for (const Pair& pair : pairs_) {
      if (pair.queue_pair && pair.end.role == role) queues.push_back(&pair.queue_pair->sends());
    }
    return queues;
  }

  [[nodiscard]] std::vector<Pair> create_pairs() const {
    std::vector<Pair> pairs;
    const auto add = [&](const ProtectionDomain& domain, const ibv_qp_cap& capacity, QpEnd end) {
      auto created = std::make_unique<QueuePair>(*device_, domain, cq(), pairs.size(), capacity);
      end.qp = created->get();
      pairs.push_back({std::move(created), end});
    };
    if (device_->iwarp()) {
      add(*domain_, {depth_, slots_, 1, 1, Device::max_inline},
          {.remote_access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE});
      return pairs;
    }
    add(*domain_, {slots_, slots_, 1, 1, Device::max_inline}, {});
    // A peer may read what is lent to it, and never write.
    for (std::size_t count = 0; count < data_pairs_; ++count)
      add(*domain_, {depth_, 1, 1, 1, 0}, {nullptr, QpRole::data, QpRole::data, IBV_ACCESS_REMOTE_READ});
    add(*domain_, {depth_ / 4, 1, 1, 1, 0}, {nullptr, QpRole::read_only_reader, QpRole::read_only_source, 0});
    if (read_only_domain_) {
      add(*read_only_domain_, {1, 1, 1, 1, 0},
          {nullptr, QpRole::read_only_source, QpRole::read_only_reader, IBV_ACCESS_REMOTE_READ});
    }
    return pairs;
  }

  std::shared_ptr<Device> device_;
  std::shared_ptr<ProtectionDomain> domain_ = device_->domain_for_rail();
  /// Read-only memory can have no window, and a registration in the shared domain would open it to all peers.
  std::shared_ptr<ProtectionDomain> read_only_domain_ =
      device_->lending() == Lending::windows ? device_->create_domain() : nullptr;
  std::uint32_t depth_ = device_->queue_depth();
  std::uint32_t slots_ = std::min<std::uint32_t>(max_slots, depth_ / 2);
  std::size_t data_pairs_;
  Cq cq_;
  /// The first is the control queue pair.
  std::vector<Pair> pairs_;
  PacketQueue packets_{*domain_, control(), slots_};
  ReadSource source_{*domain_, device_->lending()};
  ReadInitiator initiator_{*domain_, device_->soft_roce()};
};

}  // namespace headrace::detail::rdma
