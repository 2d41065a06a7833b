#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "headrace/channel/engine/engine.hpp"
#include "headrace/channel/rails/dispatcher.hpp"
#include "headrace/channel/rails/frame_log.hpp"
#include "headrace/channel/wire/frames.hpp"

namespace headrace::detail {

/// A channel's rails, seen as one pipe of frames and chunks. It does only as much as the channel needs:
///
/// - A lone rail is handed everything as it comes, with no clock and no acknowledgements.
/// - A *scheduled* channel has its chunks acknowledged, and keeps only a short queue on each rail.
/// - A *striped* one, which is also scheduled, may lose a rail. Its frames are numbered, go on one lead
///   rail, and are kept until acknowledged. A new lead starts again from the oldest of them, so the
///   receiver sees repeats but never a gap.
class Bundle {
 public:
  enum class Order : std::uint8_t { next, repeat, invalid };

  /// `service` is scheduled whenever there may be something to send.
  Bundle(Engine& engine, Task& service) noexcept : engine_{engine}, service_{service} {}

  [[nodiscard]] const Lanes& lanes() const noexcept { return lanes_; }
  [[nodiscard]] Scheduler& scheduler() noexcept { return scheduler_; }
  [[nodiscard]] const Scheduler& scheduler() const noexcept { return scheduler_; }
  [[nodiscard]] bool striped() const noexcept { return striped_; }
  [[nodiscard]] bool scheduled() const noexcept { return scheduled_; }
  [[nodiscard]] bool limited() const noexcept { return limit_.rate() > 0; }
  /// Null unless the channel is open.
  [[nodiscard]] Lane* lead() const noexcept { return lead_; }
  [[nodiscard]] std::size_t eager_limit() const noexcept { return eager_limit_; }
  /// Zero unless the channel has one rail, on which nothing is scheduled.
  [[nodiscard]] std::size_t lone_eager_limit() const noexcept {
    return scheduled_ || lead_ == nullptr ? 0 : lead_->capabilities.lone_eager_limit;
  }
  [[nodiscard]] std::size_t backlog_bytes() const noexcept { return log_.size(); }
  /// The most that `try_post` has ever let the backlog hold.
  [[nodiscard]] std::size_t frame_window() const noexcept { return widest_frame_window_; }
  [[nodiscard]] std::uint32_t frames_received() const noexcept { return frames_received_; }

  /// The lane whose present rail has this serial.
  [[nodiscard]] Lane* find(std::uint32_t serial) const noexcept {
    const auto found = std::find_if(lanes_.begin(), lanes_.end(), [&](const auto& lane) {
      return lane->run.serial == serial && lane->state != Lane::State::down;
    });
    return found != lanes_.end() ? found->get() : nullptr;
  }

  [[nodiscard]] std::size_t count_healthy() const noexcept {
    return static_cast<std::size_t>(
        std::count_if(lanes_.begin(), lanes_.end(), [](const auto& lane) { return lane->healthy(); }));
  }

  Lane& add(std::unique_ptr<Lane> added) {
    const auto place = std::find_if(lanes_.begin(), lanes_.end(),
                                    [&](const auto& lane) { return lane->position > added->position; });
    scheduler_.rails.insert(scheduler_.rails.begin() + (place - lanes_.begin()), &added->schedule);
    return **lanes_.insert(place, std::move(added));
  }

  /// Starts to use the lanes that are in service. `eager_limit` suits every rail that may carry frames.
  void start(bool striped, std::size_t eager_limit) {
    gated_ |= scheduled_ = striped_ = striped;
    eager_limit_ = eager_limit;
    // Otherwise it would grow whenever an acknowledgement came later than any before.
    if (striped) log_.reserve(lingering + eager_limit);
    wake_.emplace(engine_.timers(), Callback<>::to<&Bundle::on_wake>(this));
    for (const auto& lane : lanes_) lane->schedule.usable = lane->state == Lane::State::in_service;
    on_lanes_changed();
  }

  void close() noexcept {
    lead_ = nullptr;
    wake_.reset();
    for (const auto& lane : lanes_) {
      lane->close();
      lane->outflow.reset();
      lane->inflow.reset();
    }
    log_ = {};
    dispatcher_.clear();
  }

  /// A lane has become usable, or has stopped being so.
  void on_lanes_changed() {
    scheduler_.on_rails_changed();
    if (lead_ == nullptr || lead_->state != Lane::State::in_service) {
      // Even one that has not answered yet, if there is no other.
      const auto worse = [](const auto& left, const auto& right) {
        return std::pair{left->state == Lane::State::in_service, left->schedule.usable} <
               std::pair{right->state == Lane::State::in_service, right->schedule.usable};
      };
      set_lead(**std::max_element(lanes_.begin(), lanes_.end(), worse), {});
    }
    if (striped_) review_lead(engine_.timers().now());
    engine_.schedule(service_);
  }

  /// Turns scheduling on for a lone rail, for good.
  void schedule() {
    if (scheduled_ || lead_ == nullptr) return;
    scheduled_ = true;
    lead_->schedule.estimate = RailEstimate{lead_->run.chunk_bytes_posted};
    post(frame_header(FrameType::meter, 0));
  }

  /// Zero is no limit.
  void limit_rate(std::uint64_t bytes_per_second) {
    limit_.set_rate(engine_.timers().now(), static_cast<double>(bytes_per_second));
    gated_ = striped_ || bytes_per_second != 0;
    if (bytes_per_second != 0) schedule();
    engine_.schedule(service_);
  }

  [[gnu::noinline]] void note_urgent() {
    scheduler_.on_urgent(engine_.timers().now());
    schedule();
  }

  /// Sends a frame now, or not at all. `payload` is how much of its body is the user's.
  bool try_post(FrameHeader head, ConstBytes body, std::size_t payload = 0,
                Priority priority = Priority::bulk) {
    if (gated_) [[unlikely]] {
      return try_post_gated(head, body, payload, priority);
    }
    return log_.empty() && post_now(head, body, payload);
  }

  /// Sends a short frame, now or as soon as there is room. It goes ahead of any later `try_post`.
  void post(FrameHeader head, ConstBytes body = {}, std::size_t payload = 0) {
    if (!striped_ && log_.empty() && post_now(head, body, payload)) return;
    log_.append(striped_ ? with_sequence(head, log_.appended()) : head, body, payload);
    engine_.schedule(service_);
  }

  /// Sends the op's payload as chunks.
  void push(Op& op) {
    if (op.priority == Priority::urgent) note_urgent();
    dispatcher_.push(op);
    engine_.schedule(service_);
  }

  void send_frames() {
    if (log_.all_sent() || lead_ == nullptr) return;
    std::size_t bytes = 0;
    const std::uint32_t count = log_.send([&](FrameHeader head, ConstBytes body, std::size_t payload) {
      const bool sent = post_now(head, body, payload);
      if (sent) bytes += sizeof head + body.size();
      return sent;
    });
    striped_ ? lead_->schedule.estimate.on_sent(engine_.timers().now(), bytes, false) : log_.drop(count);
  }

  void send_chunks() {
    if (dispatcher_.empty()) return;
    engine_.note_posted();
    if (!scheduled_) return dispatcher_.send_all(*lead_);
    const Instant now = engine_.timers().now();
    scheduler_.on_progress(now, 0, true);
    dispatcher_.send_scheduled(lanes_, scheduler_, limit_, now);
    if (!dispatcher_.empty() && now < limit_.open_at()) wake_->set(limit_.open_at());
  }

  /// Whether anything that was sent is yet to be acknowledged.
  [[nodiscard]] bool unsettled() const noexcept { return !log_.empty() || chunks_in_flight(); }

  /// Where a frame of a striped channel stands. `on_frame_taken` follows the next one's delivery.
  [[nodiscard]] Order order_of(FrameHeader head) const noexcept {
    const auto ahead = static_cast<std::int32_t>(sequence_of(head) - frames_received_);
    return ahead == 0 ? Order::next : ahead < 0 ? Order::repeat : Order::invalid;
  }

  void on_frame_taken() noexcept { ++frames_received_; }

  /// The peer has this many frames, and `delivered` more bytes. False if that cannot be.
  bool on_acknowledged(std::uint32_t frames, std::uint64_t delivered, Instant now) {
    if (const std::uint32_t count = frames - log_.dropped();
        striped_ && static_cast<std::int32_t>(count) > 0) {
      if (count > log_.appended() - log_.dropped()) return false;
      log_.drop(count);
    }
    scheduler_.on_progress(now, delivered, !dispatcher_.empty() || chunks_in_flight());
    if (striped_) review_lead(now);
    engine_.schedule(service_);
    return true;
  }

  /// Closes a lane for good, while others carry on.
  void fence(Lane& lane) {
    lane.rail->abandon();
    lane.close();
    lane.state = Lane::State::fenced;
    ++lane.failovers;
    // These never reached the rail, so they need not wait for the peer's word.
    if (lane.outflow) lane.outflow->take_unposted([&](const Chunk& chunk) { dispatcher_.resend(chunk); });
    lane.outflow.reset();
    on_lanes_changed();
  }

  /// The peer has closed its end too, and had placed this many chunks. Only now can the rest go
  /// elsewhere: before, a late one could have landed in a buffer that was reused. False for a wrong count.
  bool on_peer_fenced(Lane& lane, std::uint64_t placed) {
    if (placed < lane.run.acknowledged || placed > lane.run.settled + lane.posted.size()) return false;
    lane.run.released = lane.run.acknowledged = placed;
    lane.settle();
    while (!lane.posted.empty()) dispatcher_.resend(lane.posted.pop());
    lane.state = Lane::State::down;
    engine_.schedule(service_);
    return true;
  }

 private:
  /// The log may hold this much that has long arrived, since the peer acknowledges frames in steps.
  static constexpr std::size_t lingering = 2 * RailEstimate::least_chunk;

  [[nodiscard]] bool chunks_in_flight() const noexcept {
    return std::any_of(lanes_.begin(), lanes_.end(), [](const auto& lane) { return !lane->posted.empty(); });
  }

  void on_wake() noexcept { engine_.schedule(service_); }

  bool post_now(FrameHeader head, ConstBytes body, std::size_t payload) {
    if (lead_ == nullptr || !lead_->rail->post(head, body)) return false;
    lead_->frame_bytes_sent += payload;
    engine_.note_posted();
    return true;
  }

  [[gnu::noinline]] bool try_post_gated(FrameHeader head, ConstBytes body, std::size_t payload,
                                        Priority priority) {
    const bool limited = payload != 0 && limit_.rate() > 0;
    if (limited) {
      // An urgent message may run a little ahead of the limit, rather than wait for bulk's debt.
      const Duration lead =
          priority == Priority::urgent ? from_seconds(TokenBucket::depth_seconds) : Duration{};
      if (engine_.timers().now() + lead < limit_.open_at()) {
        wake_->set(limit_.open_at() - lead);
        return false;
      }
    }
    if (striped_) {
      frames_saturated_ |= log_.size() >= frame_window_;
      if (log_.size() >= frame_window_) return false;
      post(head, body, payload);
    } else if (!log_.empty() || !post_now(head, body, payload)) {
      return false;
    }
    if (limited) limit_.spend(engine_.timers().now(), static_cast<double>(payload));
    return true;
  }

  void set_lead(Lane& lane, Instant now) noexcept {
    lead_ = &lane;
    lead_since_ = now;
    if (striped_) log_.rewind();
  }

  void review_lead(Instant now) {
    if (now - lead_since_ >= std::chrono::milliseconds{50}) {
      const auto current = std::find(scheduler_.rails.begin(), scheduler_.rails.end(), &lead_->schedule);
      const std::size_t index = scheduler_.choose_lead(
          now, static_cast<std::size_t>(current - scheduler_.rails.begin()),
          log_.size() - std::min(log_.size(), lingering), std::exchange(frames_saturated_, false));
      if (lanes_[index].get() != lead_) set_lead(*lanes_[index], now);
    }
    // The log counts more for a frame than the estimate does, and the peer acknowledges in steps.
    frame_window_ = 2 * lead_->schedule.estimate.window(scheduler_.queue(now));
    widest_frame_window_ = std::max(widest_frame_window_, frame_window_);
  }

  Engine& engine_;
  Task& service_;
  Lane* lead_ = nullptr;
  std::size_t eager_limit_ = 0;
  /// Frames cannot simply be handed to the rail.
  bool gated_ = false;
  bool scheduled_ = false;
  bool striped_ = false;
  bool frames_saturated_ = false;
  FrameLog log_;
  std::size_t frame_window_ = 0;
  std::size_t widest_frame_window_ = 0;
  std::uint32_t frames_received_ = 0;
  Instant lead_since_;
  Lanes lanes_;
  Dispatcher dispatcher_;
  Scheduler scheduler_;
  TokenBucket limit_;
  /// For the rate limit. It exists while the channel is open.
  std::optional<Timer> wake_;
};

}  // namespace headrace::detail
