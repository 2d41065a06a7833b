#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "headrace/channel/rails/dispatcher.hpp"
#include "headrace/channel/rails/frame_log.hpp"
#include "headrace/channel/wire/frames.hpp"
#include "headrace/schedule/stall_detector.hpp"

namespace headrace::detail {

/// Makes a channel's rails one pipe of frames and chunks. Frames go on the primary lane, and chunks on any.
class RailSet {
 public:
  /// Each mode does only as much as the channel needs.
  enum class Mode : std::uint8_t {
    /// A lone rail is handed everything as it comes, with no clock and no acknowledgements.
    plain,
    /// A plain channel sends its chunks as a scheduled one does, for as long as it has extra connections.
    spread,
    /// A lone rail has its chunks acknowledged, and keeps only a short queue.
    scheduled,
    /// The channel is scheduled, and may also lose a rail. Its frames are numbered, and kept until they are
    /// acknowledged. A new primary starts again from the oldest, so the receiver sees repeats but never a
    /// gap.
    striped,
  };

  enum class FrameOrder : std::uint8_t { next, repeat, invalid };

  explicit RailSet(const LaneContext& context) noexcept
      : node_{context.node}, tasks_{context.tasks}, context_{context} {}

  [[nodiscard]] const Lanes& lanes() const noexcept { return lanes_; }
  [[nodiscard]] Scheduler& scheduler() noexcept { return scheduler_; }
  [[nodiscard]] const Scheduler& scheduler() const noexcept { return scheduler_; }
  [[nodiscard]] Steering& steering() noexcept { return steering_; }
  [[nodiscard]] bool striped() const noexcept { return mode_ == Mode::striped; }
  [[nodiscard]] bool scheduled() const noexcept { return mode_ != Mode::plain; }
  /// Tells whether the channel is scheduled for another reason than extra connections.
  [[nodiscard]] bool scheduled_for_good() const noexcept { return mode_ > Mode::spread; }
  /// Tells whether some rail can be given up while the channel goes on.
  [[nodiscard]] bool may_lose_rail() const noexcept { return may_lose_rail_; }
  /// Tells whether the peer has ever been asked to acknowledge what this lane delivers.
  [[nodiscard]] bool expects_acks(const Lane& lane) const noexcept {
    return has_been_scheduled_ || lane.extra();
  }
  /// Tells whether the lane's estimate knows of all that is sent on it.
  [[nodiscard]] bool measures(const Lane& lane) const noexcept {
    return striped() || lane.extra() || (scheduled() && lane.schedule.usable);
  }
  [[nodiscard]] bool has_queued_payload() const noexcept { return !dispatcher_.empty(); }
  [[nodiscard]] double rate_limit() const noexcept { return rate_limit_.rate(); }
  [[nodiscard]] bool rate_limited() const noexcept { return rate_limit_.rate() > 0; }
  /// It is null before `start`, after `close`, and from the loss of the last rail until another answers.
  [[nodiscard]] Lane* primary() const noexcept { return primary_; }
  /// Tells whether the peer can map this node's buffers.
  [[nodiscard]] bool shares_memory() const noexcept {
    return primary_ != nullptr && primary_->capabilities.maps_buffers;
  }
  [[nodiscard]] std::size_t eager_limit() const noexcept { return eager_limit_; }
  /// It is zero if the channel is scheduled for good.
  [[nodiscard]] std::size_t idle_eager_limit() const noexcept {
    return scheduled_for_good() || primary_ == nullptr ? 0 : primary_->capabilities.idle_eager_limit;
  }
  [[nodiscard]] std::size_t backlog_bytes() const noexcept { return log_.size(); }
  /// Gives the most that `try_post` has ever let the backlog hold.
  [[nodiscard]] std::size_t widest_frame_window() const noexcept { return widest_frame_window_; }
  [[nodiscard]] std::uint32_t frames_received() const noexcept { return frames_received_; }
  /// The next two are for a striped channel. The count wraps.
  [[nodiscard]] std::uint32_t frames_posted() const noexcept { return log_.appended(); }
  [[nodiscard]] bool has_delivered(std::uint32_t frames) const noexcept {
    return log_.appended() - frames >= log_.appended() - log_.dropped();
  }
  /// It is set once replacing rails has stopped helping.
  [[nodiscard]] const Failure& stall() const noexcept { return stall_; }
  /// Tells whether anything that was sent is yet to be acknowledged.
  [[nodiscard]] bool has_unacknowledged() const noexcept { return !log_.empty() || has_chunks_in_flight(); }

  /// Finds the lane whose present rail has this serial.
  [[nodiscard]] Lane* find(std::uint32_t serial) const noexcept {
    const auto found = std::find_if(lanes_.begin(), lanes_.end(), [&](const auto& lane) {
      return lane->setup.serial == serial && lane->state() != Lane::State::down;
    });
    return found != lanes_.end() ? found->get() : nullptr;
  }

  /// It is null if there is no such lane.
  [[nodiscard]] Lane* find_at(std::size_t position, std::uint32_t connection) const noexcept {
    const auto found = std::find_if(lanes_.begin(), lanes_.end(), [&](const auto& lane) {
      return lane->position == position && lane->connection == connection;
    });
    return found != lanes_.end() ? found->get() : nullptr;
  }

  /// Extra connections do not count, since a channel cannot run on them alone.
  [[nodiscard]] bool has_healthy_lane() const noexcept {
    return std::ranges::any_of(lanes_, [](const auto& lane) { return lane->healthy() && !lane->extra(); });
  }

  Lane& add_lane(const Capabilities& capabilities, std::size_t address_index, std::size_t position) {
    auto added = std::make_unique<Lane>(context_, capabilities, address_index, position);
    if (striped()) added->hold_until_acknowledged();
    return insert(std::move(added));
  }

  Lane& add_extra_lane(const Lane& first, std::uint32_t connection) {
    return insert(std::make_unique<Lane>(first, connection));
  }

  /// Starts to use the lanes that are in service. `eager_limit` suits every rail that may carry frames.
  void start(bool is_striped, std::size_t eager_limit) {
    eager_limit_ = eager_limit;
    if (is_striped) {
      enter(Mode::striped);
      // Otherwise the log would grow whenever an acknowledgement came later than any before.
      log_.reserve(ack_lag + eager_limit);
    }
    rate_timer_.emplace(node_.timers(), Callback<>::to<&RailSet::on_rate_timer>(this));
    for (const auto& lane : lanes_) {
      lane->schedule.usable = lane->state() == Lane::State::in_service;
      if (is_striped) lane->hold_until_acknowledged();
    }
    on_lanes_changed();
  }

  /// After this, no rail touches an op's memory.
  void close() noexcept {
    primary_ = nullptr;
    rate_timer_.reset();
    for (const auto& lane : lanes_) lane->close();
    log_ = {};
    dispatcher_.clear();
  }

  /// Call this when a lane has become usable, or has stopped being so.
  void on_lanes_changed() {
    divide_shares();
    may_lose_rail_ = striped() || has_extra_lane(&Lane::healthy);
    scheduler_.on_rails_changed();
    if (primary_ == nullptr || primary_->state() != Lane::State::in_service) {
      // A lane that has not answered yet will do, if there is no other.
      const auto rank = [](const Lane& lane) {
        return std::tuple{!lane.extra(), lane.state() == Lane::State::in_service, lane.schedule.usable};
      };
      const auto worse = [&](const auto& left, const auto& right) { return rank(*left) < rank(*right); };
      Lane& best = **std::max_element(lanes_.begin(), lanes_.end(), worse);
      primary_ = nullptr;
      if (best.state() == Lane::State::in_service) set_primary(best, {});
    }
    if (striped()) review_primary(node_.timers().now());
    tasks_.request_transmit("the lanes changed");
  }

  /// Turns scheduling on for a lone rail, for good.
  void start_scheduling() {
    if (scheduled_for_good() || primary_ == nullptr) return;
    if (!measures(*primary_)) start_measuring();
    enter(Mode::scheduled);
    post(frame_header(FrameType::request_acks, 0));
  }

  /// Asks for acknowledgements on the first connection of a spread channel, once it has released what it took
  /// while the channel was plain. A chunk ahead of that frame could not be held, since the peer may stop
  /// polling when it has the chunk. One behind it must be, since an acknowledgement to a sender that has left
  /// would reset the connection.
  void request_acks_once_drained() {
    if (mode_ != Mode::spread || primary_->holds_all_chunks() || primary_->has_chunks_in_flight()) return;
    primary_->hold_until_acknowledged();
    post(frame_header(FrameType::request_acks, Lane::all_chunks));
    primary_->count_probe();
    post(frame_header(FrameType::probe, 0));
  }

  /// Takes an extra connection out of use. The control pass runs when its chunks are over.
  void start_retiring(Lane& lane) {
    lane.setup.retirement = Retirement::draining;
    lane.schedule.usable = false;
    on_lanes_changed();
    tasks_.request_control("a connection is retiring");
  }

  /// Zero means no limit.
  void limit_rate(std::uint64_t bytes_per_second) {
    rate_limit_.set_rate(node_.timers().now(), static_cast<double>(bytes_per_second));
    throttles_frames_ = striped() || bytes_per_second != 0;
    if (bytes_per_second != 0) start_scheduling();
    tasks_.request_transmit("the rate limit was set");
  }

  [[gnu::noinline]] void on_urgent() {
    scheduler_.on_urgent(node_.timers().now());
    start_scheduling();
  }

  /// Sends a frame now, or not at all. `payload` is how much of its body is the user's.
  bool try_post(FrameHeader header, ConstBytes body, std::size_t payload = 0,
                Priority priority = Priority::bulk) {
    if (throttles_frames_) [[unlikely]] {
      return try_post_throttled(header, body, payload, priority);
    }
    return log_.empty() && post_now(header, body, payload);
  }

  /// Sends a short frame, now or as soon as there is room. It goes ahead of any later `try_post`.
  void post(FrameHeader header, ConstBytes body = {}, std::size_t payload = 0) {
    if (!striped() && log_.empty() && post_now(header, body, payload)) return;
    log_.append(striped() ? with_sequence(header, log_.appended()) : header, body, payload);
    tasks_.request_transmit("a frame is queued");
  }

  /// Gives the header of a `grant` or a `read`, which must be the next to be posted. First it tells the peer
  /// where the destination lies, if that has changed.
  FrameHeader ask_for_payload(FrameType type, std::uint64_t transfer, const Segments& destination) {
    if (const auto costs = steering_.describe(destination))
      post(frame_header(FrameType::destination, costs->bits));
    return payload_request(type, transfer, destination);
  }

  /// Queues a granted op, whose payload will go as chunks.
  void queue_payload(Op& op) {
    if (op.priority == Priority::urgent) on_urgent();
    op.peers_costs = steering_.peers_destination();
    dispatcher_.push(op, scheduler_.ranks_rails() ? steering_.affinity_of(op, 0) : Affinity{});
    tasks_.request_transmit("payload is queued");
  }

  void send_frames() {
    if (log_.all_sent() || primary_ == nullptr) return;
    std::size_t bytes = 0;
    const std::uint32_t count = log_.send([&](FrameHeader header, ConstBytes body, std::size_t payload) {
      const bool sent = post_now(header, body, payload);
      if (sent) bytes += sizeof header + body.size();
      return sent;
    });
    if (striped()) {
      primary_->schedule.estimate.on_sent(node_.timers().now(), bytes, false);
    } else {
      log_.drop(count);
    }
  }

  /// Call this only if `has_queued_payload`.
  void send_chunks() {
    node_.on_posted();
    if (lanes_.size() > 1) review_spreading();
    if (!scheduled()) return dispatcher_.send_all(*primary_);
    const Instant now = node_.timers().now();
    scheduler_.on_progress(now, 0, true);
    dispatcher_.send_scheduled(lanes_, scheduler_, rate_limit_, now);
    if (!dispatcher_.empty() && now < rate_limit_.available_at())
      rate_timer_->set(rate_limit_.available_at());
  }

  /// With long queues, spinning for the next acknowledgement gains nothing, and takes a core that the peer
  /// may need.
  void avoid_needless_spin() noexcept {
    if (scheduled() && scheduler_.has_long_queues()) node_.skip_next_spin();
  }

  /// Places a frame of a striped channel in the sequence. `on_frame_taken` follows the next one's delivery.
  [[nodiscard]] FrameOrder order_of(FrameHeader header) const noexcept {
    const auto ahead = static_cast<std::int32_t>(sequence_of(header) - frames_received_);
    if (ahead == 0) return FrameOrder::next;
    return ahead < 0 ? FrameOrder::repeat : FrameOrder::invalid;
  }

  void on_frame_taken() noexcept { ++frames_received_; }

  /// Records that the peer has this many frames, and `delivered` more bytes. It gives false if that cannot
  /// be.
  bool on_acknowledged(std::uint32_t frames, std::uint64_t delivered, Instant now) {
    const std::uint32_t count = frames - log_.dropped();
    if (striped() && static_cast<std::int32_t>(count) > 0) {
      if (count > log_.appended() - log_.dropped()) return false;
      log_.drop(count);
    }
    scheduler_.on_progress(now, delivered, !dispatcher_.empty() || has_chunks_in_flight());
    if (striped()) review_primary(now);
    tasks_.request_transmit("an acknowledgement came");
    return true;
  }

  /// Records that a lone rail has delivered this many bytes, while its estimate was not kept.
  void on_unmeasured_acknowledged(std::uint64_t total) {
    if (!primary_->holds_all_chunks() || total != primary_->bytes_posted()) return;
    start_measuring();
    on_lanes_changed();
  }

  /// Notes whether frames and chunks are getting through. Call it now and then while any is unacknowledged.
  void observe_progress(Instant now) noexcept {
    std::uint64_t bytes = 0;
    for (const auto& lane : lanes_) bytes += lane->counters().chunk_bytes_sent;
    const bool chunks_wait = has_chunks_in_flight() || dispatcher_.has_resends();
    chunk_stalls_.observe(now, chunks_wait ? std::optional{bytes} : std::nullopt);
    frame_stalls_.observe(now, log_.empty() ? std::nullopt : std::optional<std::uint64_t>{log_.dropped()});
  }

  /// Closes a lane's failed rail for good.
  void fence(Lane& lane, std::string why) {
    if (!lane.extra()) check_for_stall(lane);
    lane.fence(std::move(why), [&](const Chunk& chunk) { dispatcher_.resend(chunk); });
    on_lanes_changed();
  }

  /// Records that the peer has closed its end too, after placing this many chunks. Only now can the rest go
  /// elsewhere: before, a late one could have landed in a buffer that was reused. A wrong count gives false.
  bool on_peer_fenced(Lane& lane, std::uint64_t placed) {
    if (!lane.is_valid_ack(placed)) return false;
    lane.on_peer_fenced(placed, [&](const Chunk& chunk) { dispatcher_.resend(chunk); });
    tasks_.request_transmit("chunks must be resent");
    return true;
  }

 private:
  /// The log may hold this much that has long arrived, since the peer acknowledges frames in steps.
  static constexpr std::size_t ack_lag = 2 * RailEstimate::min_chunk;
  static constexpr Duration least_time_as_primary = std::chrono::milliseconds{50};

  void enter(Mode next) noexcept {
    HEADRACE_ASSERT(!scheduled_for_good(), "only a plain or a spread channel changes its mode");
    mode_ = next;
    has_been_scheduled_ = true;
    throttles_frames_ |= striped();
    constexpr std::array names{"no longer spreading", "spreading", "scheduling", "striping"};
    tasks_.trace().instant(names[static_cast<std::size_t>(next)]);
  }

  Lane& insert(std::unique_ptr<Lane> added) {
    const auto later = std::find_if(lanes_.begin(), lanes_.end(), [&](const auto& lane) {
      return std::pair{lane->position, lane->connection} > std::pair{added->position, added->connection};
    });
    scheduler_.rails.insert(scheduler_.rails.begin() + (later - lanes_.begin()), &added->schedule);
    return **lanes_.insert(later, std::move(added));
  }

  template <class Test>
  [[nodiscard]] bool has_extra_lane(Test test) const noexcept {
    return std::ranges::any_of(lanes_,
                               [&](const auto& lane) { return lane->extra() && std::invoke(test, *lane); });
  }

  /// A share is of all the connections to an address together.
  void divide_shares() noexcept {
    for (const auto& lane : lanes_) {
      const auto usable = std::ranges::count_if(
          lanes_, [&](const auto& other) { return other->first == lane->first && other->schedule.usable; });
      lane->schedule.share = lane->first->share / std::max(static_cast<double>(usable), 1.0);
    }
  }

  void start_measuring() noexcept {
    primary_->schedule.estimate = RailEstimate{primary_->bytes_posted()};
    primary_->schedule.usable = true;
  }

  void review_spreading() {
    const auto usable = [](const Lane& lane) { return lane.schedule.usable; };
    const auto may_have_chunks = [](const Lane& lane) { return lane.state() >= Lane::State::in_service; };
    if (mode_ == Mode::plain && has_extra_lane(usable)) {
      start_spreading();
    } else if (mode_ == Mode::spread && !has_extra_lane(may_have_chunks) && !dispatcher_.has_resends()) {
      stop_spreading();
    }
  }

  /// The first connection may still hold megabytes, which would pass for a long path. So it gets no more
  /// until it has answered a probe from behind them.
  void start_spreading() {
    enter(Mode::spread);
    primary_->schedule.usable = false;
    on_lanes_changed();
    request_acks_once_drained();
  }

  void stop_spreading() {
    enter(Mode::plain);
    primary_->schedule.usable = true;
    if (!primary_->holds_all_chunks()) return;
    primary_->hold_until_acknowledged(primary_->chunks_posted());
    post(frame_header(FrameType::request_acks, primary_->chunks_posted() + 1));
  }

  [[nodiscard]] bool has_chunks_in_flight() const noexcept {
    return std::any_of(lanes_.begin(), lanes_.end(),
                       [](const auto& lane) { return lane->has_chunks_in_flight(); });
  }

  void check_for_stall(const Lane& failed) {
    const Instant now = node_.timers().now();
    const Duration timeout = node_.options.host_timeout;
    // A NIC gives up after its own retries, which say nothing of `host_timeout`.
    const bool timed_out =
        failed.failure().code == Errc::host_lost && !failed.capabilities.offload && !has_healthy_lane();
    observe_progress(now);
    const bool chunks = chunk_stalls_.on_rail_failed(now, failed.setup.began, timed_out, timeout);
    const bool frames = frame_stalls_.on_rail_failed(now, failed.setup.began, timed_out, timeout);
    if (!chunks && !frames) return;
    const std::string cause =
        "the " + std::string{failed.capabilities.name} + " rail failed: " + failed.failure().reason;
    stall_ = {Errc::host_lost,
              timed_out
                  ? "no rail is left: " + cause
                  : "new rails connect, but none has delivered for " + format_duration(timeout) +
                        ", so the path may drop large packets: check the MTU of every hop; at last " + cause};
  }

  void on_rate_timer() noexcept { tasks_.request_transmit("the rate limit allows more"); }

  bool post_now(FrameHeader header, ConstBytes body, std::size_t payload) {
    if (primary_ == nullptr || !primary_->post_frame(header, body, payload)) return false;
    node_.on_posted();
    return true;
  }

  [[gnu::noinline]] bool try_post_throttled(FrameHeader header, ConstBytes body, std::size_t payload,
                                            Priority priority) {
    const bool limited = payload != 0 && rate_limited();
    if (limited) {
      // An urgent message may run a little ahead of the limit, rather than wait for bulk's debt.
      const Duration advance =
          priority == Priority::urgent ? from_seconds(TokenBucket::depth_seconds) : Duration{};
      if (node_.timers().now() + advance < rate_limit_.available_at()) {
        rate_timer_->set(rate_limit_.available_at() - advance);
        return false;
      }
    }
    if (striped()) {
      frame_window_was_full_ |= log_.size() >= frame_window_;
      if (log_.size() >= frame_window_) return false;
      post(header, body, payload);
    } else if (!log_.empty() || !post_now(header, body, payload)) {
      return false;
    }
    if (limited) rate_limit_.spend(node_.timers().now(), static_cast<double>(payload));
    return true;
  }

  void set_primary(Lane& lane, Instant now) noexcept {
    primary_ = &lane;
    primary_since_ = now;
    if (!striped()) return;
    log_.rewind();
    tasks_.trace().instant("primary rail",
                           {{"transport", lane.capabilities.name}, {"address", lane.address()}});
  }

  void review_primary(Instant now) {
    if (primary_ == nullptr) return;
    if (now - primary_since_ >= least_time_as_primary) {
      const auto current = std::find(scheduler_.rails.begin(), scheduler_.rails.end(), &primary_->schedule);
      const std::size_t index =
          scheduler_.choose_primary(now, static_cast<std::size_t>(current - scheduler_.rails.begin()),
                                    log_.size() - std::min(log_.size(), ack_lag), frame_window_was_full_);
      frame_window_was_full_ = false;
      if (lanes_[index].get() != primary_) set_primary(*lanes_[index], now);
    }
    // The log counts more for a frame than the estimate does, and the peer acknowledges in steps.
    frame_window_ = 2 * primary_->schedule.estimate.window(scheduler_.target_queue_delay(now));
    widest_frame_window_ = std::max(widest_frame_window_, frame_window_);
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  Lane* primary_ = nullptr;
  std::size_t eager_limit_ = 0;
  Mode mode_ = Mode::plain;
  /// This caches whether the channel is striped or has a rate limit, so that a plain send tests one byte.
  bool throttles_frames_ = false;
  /// This is cached too, for the transmit pass.
  bool may_lose_rail_ = false;
  bool has_been_scheduled_ = false;
  bool frame_window_was_full_ = false;
  FrameLog log_;
  std::size_t frame_window_ = 0;
  std::size_t widest_frame_window_ = 0;
  std::uint32_t frames_received_ = 0;
  Instant primary_since_;
  const LaneContext context_;
  Lanes lanes_;
  Steering steering_{node_, tasks_};
  Dispatcher dispatcher_{node_, steering_};
  Scheduler scheduler_;
  TokenBucket rate_limit_;
  /// Small frames may pass where chunks do not, so each kind is watched by itself.
  StallDetector frame_stalls_;
  StallDetector chunk_stalls_;
  Failure stall_;
  /// It exists from `start` to `close`, since it refers to the node's poller.
  std::optional<Timer> rate_timer_;
};

}  // namespace headrace::detail
