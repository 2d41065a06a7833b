#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "headrace/channel/rails/rail_set.hpp"
#include "headrace/channel/wire/direct.hpp"

namespace headrace::detail {

/// Tells the owner of direct windows how many bytes this end has moved, for its stats. Reports must not use
/// up a rail's credit while the owner does not poll, so one that nothing depends on waits for the answer to
/// the last.
class DirectReports {
 public:
  explicit DirectReports(RailSet& rails) noexcept : rails_{rails} {}

  void count(std::uint32_t rail, DirectVerb verb, std::uint64_t bytes) {
    auto report = std::ranges::find(unsent_, rail, &DirectReport::rail);
    if (report == unsent_.end()) report = unsent_.insert(report, {0, 0, rail, 0});
    (verb == DirectVerb::read ? report->bytes_read : report->bytes_written) += bytes;
  }

  void send_if_answered() {
    if (awaits_answer_ || unsent_.empty()) return;
    awaits_answer_ = true;
    unsent_.back().wants_answer = 1;
    send_now();
  }

  /// Call this ahead of a frame that tells the owner that transfers are over.
  void send_now() {
    for (const DirectReport& report : unsent_)
      rails_.post(frame_header(FrameType::direct_report, 0), bytes_of(report));
    unsent_.clear();
  }

  /// It gives false if no answer was due.
  bool on_counted() {
    if (!awaits_answer_) return false;
    awaits_answer_ = false;
    send_if_answered();
    return true;
  }

 private:
  RailSet& rails_;
  std::vector<DirectReport> unsent_;
  bool awaits_answer_ = false;
};

}  // namespace headrace::detail
