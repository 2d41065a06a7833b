#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <string_view>

#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/loader/worker_table.hpp"
#include "headrace/feed/plan/planner.hpp"
#include "headrace/feed/plan/step_progress.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail::feed {

/// Draws a track for each step in the planner's window: a span "batch", and within it one phase at a time. A
/// step may have several attempts, and its phase is that of the most advanced. It is for the progress thread,
/// and a track passes to the trainer with its step's result.
class BatchTrace {
 public:
  BatchTrace(Tracer& tracer, const Planner& planner, WorkerTable& workers) noexcept
      : tracer_{tracer}, planner_{planner}, workers_{workers} {}

  BatchTrace(const BatchTrace&) = delete;
  BatchTrace& operator=(const BatchTrace&) = delete;
  ~BatchTrace() { abandon_all(); }

  /// Ends the track of a result that has left the queue. Any thread may call this.
  static void finish(Tracer& tracer, const StepResult& result, std::string_view outcome) noexcept {
    if (result.track == TrackId::none) return;
    tracer.end(result.track, name_of(Phase::finished));
    tracer.end(result.track, "batch", {{"outcome", outcome}});
  }

  void on_ask(const action::Ask& ask) {
    Track& track = track_of(ask.step, ask.batch);
    if (ask.reason != AskReason::first)
      tracer_.instant(track.id, "second try",
                      {{"worker", address_of(ask.worker)}, {"reason", text_of(ask.reason)}});
    if (track.progress.phase <= Phase::making) enter(track, {Phase::making, ask.worker});
  }

  void on_make_failed(const Attempt& attempt, std::string_view text) {
    const auto found = tracks_.find(attempt.step);
    if (found == tracks_.end()) return;
    tracer_.instant(found->second.id, "failure", {{"worker", address_of(attempt.worker)}, {"reason", text}});
  }

  void on_fetch(const Attempt& attempt) {
    enter(track_of(attempt.step, attempt.batch), {Phase::transferring, attempt.worker});
  }

  /// A batch that is lent or empty has not moved, so its transfer takes no time.
  void on_landed(const StepResult& result) {
    Track& track = track_of(result.step, result.id);
    enter(track, {Phase::transferring, result.worker});
    enter(track, {Phase::finished}, {{"bytes", result.bytes.size()}, {"lent", result.lent_request != 0}});
  }

  /// Gives the step's track, which `finish` ends.
  TrackId on_delivered(const action::Deliver& deliver) {
    Track& track = track_of(deliver.position, deliver.batch);
    enter(track, {Phase::finished});
    const TrackId id = track.id;
    tracks_.erase(deliver.position);
    if (deliver.error) tracer_.instant(id, "error", {{"reason", text_of(deliver.error)}});
    return id;
  }

  /// Catches up with what no action shows, such as a step that has lost its worker or found no room.
  void update(const WindowProgress& window) {
    std::erase_if(tracks_, [&](const auto& entry) {
      if (window.contains(entry.first)) return false;
      abandon(entry.second);
      return true;
    });
    for (const auto& [step, progress] : window)
      enter(track_of(step, planner_.window().steps().at(step).batch), progress);
  }

  void abandon_all() noexcept {
    for (const auto& [step, track] : tracks_) abandon(track);
    tracks_.clear();
  }

 private:
  using Phase = StepProgress::Phase;

  struct Track {
    TrackId id = TrackId::none;
    StepProgress progress;
  };

  static std::string_view name_of(Phase phase) noexcept {
    return std::array{"ask", "make", "wait for room", "transfer", "ready"}[static_cast<std::size_t>(phase)];
  }

  static std::string_view text_of(AskReason reason) noexcept {
    switch (reason) {
      case AskReason::first: break;
      case AskReason::straggler: return "the earlier try is slow";
      case AskReason::worker_lost: return "its worker was lost";
      case AskReason::make_failed: return "its worker's code threw";
      case AskReason::timed_out: return "it was not made within batch_timeout";
      case AskReason::transfer_failed: return "its transfer failed";
      case AskReason::evicted_by_worker: return "its worker needed the memory";
      case AskReason::evicted_by_loader: return "an earlier batch needed its room";
    }
    return {};
  }

  static std::string text_of(const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const Error& thrown) {
      return thrown.what();
    }
  }

  std::string_view address_of(WorkerId id) noexcept {
    const RemoteWorker* const worker = workers_.find(id);
    return worker != nullptr ? std::string_view{worker->address()} : std::string_view{};
  }

  Track& track_of(std::uint64_t step, headrace::feed::BatchId batch) {
    Track& track = tracks_[step];
    if (track.id != TrackId::none) return track;
    track.id = tracer_.new_track();
    tracer_.begin(track.id, "batch", {{"epoch", batch.epoch}, {"index", batch.index}});
    tracer_.begin(track.id, name_of(track.progress.phase));
    return track;
  }

  /// `end_args` describe the phase that ends.
  void enter(Track& track, StepProgress next, TraceArgs end_args = {}) noexcept {
    if (track.progress == next) return;
    tracer_.end(track.id, name_of(track.progress.phase), end_args);
    track.progress = next;
    if (next.worker == 0) return tracer_.begin(track.id, name_of(next.phase));
    tracer_.begin(track.id, name_of(next.phase), {{"worker", address_of(next.worker)}});
  }

  void abandon(const Track& track) noexcept {
    tracer_.end(track.id, name_of(track.progress.phase));
    tracer_.end(track.id, "batch", {{"outcome", "abandoned"}});
  }

  Tracer& tracer_;
  const Planner& planner_;
  WorkerTable& workers_;
  /// The key is the step's position.
  std::map<std::uint64_t, Track> tracks_;
};

}  // namespace headrace::detail::feed
