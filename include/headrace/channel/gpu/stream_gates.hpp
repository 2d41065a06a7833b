#pragma once

#include <list>
#include <memory>
#include <utility>

#include "headrace/channel/gpu/gpu_access.hpp"

namespace headrace::detail {

/// Holds back a channel's requests until streams of the caller's have reached their marks. A gate takes a
/// place in the backlog, so it keeps the order of requests, and shuts the fast path with no test of its own.
class StreamGates {
 public:
  StreamGates(NodeImpl& node, ChannelTasks& tasks, GpuAccess& gpu) noexcept
      : tasks_{tasks},
        gpu_{gpu},
        timer_{node.timers(), Callback<>::to<&StreamGates::on_timer>(this), Timer::Kind::check} {}

  void add(std::unique_ptr<StreamMark> mark, List<Op, Queued>& backlog) {
    Gate& gate = gates_.emplace_back();
    gate.mark = std::move(mark);
    backlog.push_back(gate.place);
    tasks_.request_transmit("a stream is followed");
  }

  /// Gives what stands for the first gate in the backlog, or null.
  [[nodiscard]] const Op* first() const noexcept { return gates_.empty() ? nullptr : &gates_.front().place; }

  /// Puts an op that had left the backlog back in, ahead of the gates, which all came after it.
  void put_back(Op& op, List<Op, Queued>& backlog) noexcept {
    if (gates_.empty()) return backlog.push_back(op);
    List<Op, Queued>::insert_before(gates_.front().place, op);
  }

  /// Takes the first gate out of the backlog, if its mark is reached. If not, the transmit pass will run
  /// again.
  bool open_first() {
    StreamMark& mark = *gates_.front().mark;
    if (mark.is_pending()) {
      if (!timer_.running()) timer_.set_in(StreamMark::poll_interval);
      return false;
    }
    timer_.stop();
    if (Failure failure = mark.failure()) {
      gpu_.fail(std::move(failure));
      return false;
    }
    gates_.pop_front();
    return true;
  }

 private:
  struct Gate {
    Op place;
    std::unique_ptr<StreamMark> mark;
  };

  void on_timer() {
    if (gates_.front().mark->is_pending()) return timer_.set_in(StreamMark::poll_interval);
    tasks_.request_transmit("a stream has reached its mark");
  }

  ChannelTasks& tasks_;
  GpuAccess& gpu_;
  std::list<Gate> gates_;
  Timer timer_;
};

}  // namespace headrace::detail
