#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "headrace/channel/engine/engine.hpp"
#include "headrace/channel/rails/lane.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// A channel's rails, seen as one: frames go in order on the first, and chunks on whichever has room.
class Bundle {
 public:
  /// `service` is scheduled whenever there may be something to send.
  Bundle(Engine& engine, Task& service) noexcept : engine_{engine}, service_{service} {}

  std::vector<std::unique_ptr<Lane>> lanes;

  [[nodiscard]] Lane* find(std::uint32_t serial) const noexcept {
    const auto found =
        std::find_if(lanes.begin(), lanes.end(), [&](const auto& lane) { return lane->serial == serial; });
    return found != lanes.end() ? found->get() : nullptr;
  }

  [[nodiscard]] std::size_t count(Lane::State state) const noexcept {
    return static_cast<std::size_t>(
        std::count_if(lanes.begin(), lanes.end(), [&](const auto& lane) { return lane->state == state; }));
  }

  /// Starts to use the lanes that are in service.
  void start() noexcept {
    for (const auto& lane : lanes) {
      if (lane->state != Lane::State::in_service) continue;
      if (lead_ == nullptr) lead_ = lane.get();
      striped_ = lane.get() != lead_;
    }
    eager_limit_ = lead_ != nullptr ? lead_->capabilities.eager_limit : 0;
  }

  void close() noexcept {
    lead_ = nullptr;
    for (const auto& lane : lanes) lane->close();
    backlog_ = {};
  }

  [[nodiscard]] bool striped() const noexcept { return striped_; }
  [[nodiscard]] std::size_t eager_limit() const noexcept { return eager_limit_; }
  [[nodiscard]] std::size_t backlog_bytes() const noexcept { return backlog_.size(); }

  /// Sends a frame now, or not at all. `payload` is how much of its body is the user's.
  bool try_post(FrameHead head, ConstBytes body, std::size_t payload = 0) {
    return backlog_.empty() && post_now(head, body, payload);
  }

  /// Sends a short frame, now or as soon as there is room. It goes ahead of any later `try_post`.
  void post(FrameHead head, ConstBytes body = {}, std::size_t payload = 0) {
    if (try_post(head, body, payload)) return;
    backlog_.append(
        bytes_of(Held{head, static_cast<std::uint32_t>(body.size()), static_cast<std::uint32_t>(payload)}));
    backlog_.append(body);
    engine_.schedule(service_);
  }

  /// Sends the op's payload as chunks.
  void push(Op& op) noexcept {
    pushing_.push_back(op);
    engine_.schedule(service_);
  }

  void send_backlog() {
    while (!backlog_.empty()) {
      const auto held = load<Held>(backlog_.content().data());
      if (!post_now(held.head, backlog_.content().subspan(sizeof held, held.body), held.payload)) return;
      backlog_.consume(sizeof held + held.body);
    }
  }

  void send_chunks() {
    for (bool taken = true; taken && !pushing_.empty();) {
      taken = false;
      for (const auto& lane : lanes) {
        if (lane->state == Lane::State::in_service && !pushing_.empty())
          taken |= send_chunk(*lane, *pushing_.front());
      }
    }
  }

  void add_to(Stats& stats) const {
    for (const auto& lane : lanes) {
      if (!lane->served) continue;
      RailReport report = lane->rail ? lane->rail->report() : lane->final_report;
      const RailStats& rail = stats.rails.emplace_back(
          RailStats{std::string{lane->capabilities.name}, lane->address, std::move(report.detail),
                    lane->frame_bytes_sent + lane->chunk_bytes_sent,
                    lane->frame_bytes_received + lane->chunk_bytes_received});
      const std::uint64_t in_frames = lane->frame_bytes_sent + lane->frame_bytes_received;
      stats.bytes_sent += rail.bytes_sent;
      stats.bytes_received += rail.bytes_received;
      stats.bytes_copied += report.bytes_copied + in_frames * lane->capabilities.frame_copies;
      stats.bytes_staged += report.bytes_staged + in_frames;
      for (Fallback& fallback : report.fallbacks) add_fallback(stats.fallbacks, std::move(fallback));
    }
  }

 private:
  struct Held {
    FrameHead head;
    std::uint32_t body;
    std::uint32_t payload;
  };

  bool post_now(FrameHead head, ConstBytes body, std::size_t payload) {
    if (lead_ == nullptr || !lead_->rail->post(head, body)) return false;
    lead_->frame_bytes_sent += payload;
    engine_.note_posted();
    return true;
  }

  bool send_chunk(Lane& lane, Op& op) {
    const std::size_t length =
        lane.rail->post(ChunkPlace{op.id, op.started}, op.memory.at(op.started, op.size - op.started));
    if (length == 0) return false;
    lane.posted.push({&op, op.started, length});
    op.started += length;
    if (op.started == op.size) op.Hook<Queued>::unlink();
    engine_.note_posted();
    return true;
  }

  Engine& engine_;
  Task& service_;
  Lane* lead_ = nullptr;
  std::size_t eager_limit_ = 0;
  bool striped_ = false;
  ByteQueue backlog_;
  List<Op, Queued> pushing_;
};

}  // namespace headrace::detail
