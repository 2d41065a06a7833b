#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/list.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/seam/work_budget.hpp"
#include "headrace/transport/tcp/rail.hpp"
#include "headrace/transport/tcp/uring.hpp"

namespace headrace::detail::tcp {

/// Decides which rails to read and write in a round, and runs their operations as one batch. A few busy rails
/// are read on every poll. The rest wait in epoll and cost nothing. Reads and writes each have a budget
/// for a poll, within which the rails take turns.
template <class Sink>
class Driver {
 public:
  using Rail = tcp::Rail<Sink>;
  static_assert(GatheringRail<Rail> && SocketRail<Rail> && LingeringRail<Rail> && DrainingRail<Rail> &&
                SampledRail<Rail>);

  explicit Driver(DriverContext context) : context_{context} {
    if (options().io == TcpIo::epoll) return;
    try {
      uring_.emplace();
      uring_watch_.set(uring_->fd(), EPOLLIN);
    } catch (const Error& error) {
      if (options().io == TcpIo::io_uring)
        throw Error{error.code(), std::string{error.what()} + "; TcpIo::automatic would run on epoll"};
      uring_.reset();
      uring_setup_error_ = error.what();
    }
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& /*params*/, std::string& /*offer*/) {
    return std::make_unique<Rail>(*this, sink);
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& params) {
    auto rail = std::make_unique<Rail>(*this, sink);
    rail->dial(params);
    return rail;
  }

  void flush() {
    if (has_output()) write_rails();
  }

  bool poll() {
    if (rails_.empty()) return false;
    write_budget_.renew();
    read_budget_.renew();
    bool worked = has_output();
    flush();
    if (used_zero_copy_) worked |= reap_notifications();
    // Short chunks take a read each, and a caller who polls seldom must get more than one.
    std::size_t readers = 0;
    more_to_read_ = !read_list_.empty();
    for (int pass = 0; more_to_read_ && pass < 64 && !read_budget_.spent(); ++pass)
      worked |= read_rails(readers);
    // Whatever is not read here is found through epoll.
    if (send_blocked_rails_ != 0 || read_list_.empty()) {
      poller().request_dispatch();
    } else if (readers < rails_.size()) {
      ++partial_polls_;
      if (partial_polls_ % 16 == 0) poller().request_dispatch();
    }
    return worked;
  }

  [[nodiscard]] bool behind() const noexcept {
    return has_output() || (more_to_read_ && !read_list_.empty());
  }

  bool arm() {
    bool idle = !has_output();
    if (idle && used_zero_copy_) idle = !reap_notifications();
    read_list_.for_each([&](Rail& rail) {
      if (rail.delivery_paused_ && !rail.is_down()) {
        idle = false;
      } else {
        leave_to_epoll(rail);
      }
    });
    return idle;
  }

  [[nodiscard]] std::string describe() const {
    if (has_uring()) return uring_->has_send_zc() ? "io_uring, with SEND_ZC" : "io_uring, without SEND_ZC";
    return why_no_uring().empty() ? "epoll" : "epoll, because " + why_no_uring();
  }

 private:
  friend Rail;

  static constexpr std::size_t max_busy_polled = 2;

  [[nodiscard]] const TcpOptions& options() const noexcept { return context_.options.tcp; }
  [[nodiscard]] Poller& poller() const noexcept { return context_.poller; }
  [[nodiscard]] bool has_uring() const noexcept { return uring_ && uring_->submit_error() == 0; }
  [[nodiscard]] std::string io_mode() const { return has_uring() ? "io_uring" : "epoll"; }

  [[nodiscard]] std::string why_no_uring() const {
    if (!uring_ || has_uring()) return uring_setup_error_;
    return "io_uring refused a submission: " + system_code(uring_->submit_error()).message();
  }

  [[nodiscard]] std::string why_no_zero_copy() const {
    if (!has_uring()) return "it needs io_uring";
    return uring_->has_send_zc() ? "" : "it needs Linux 6.0 or later";
  }

  void add_fallbacks(std::vector<Fallback>& fallbacks) const {
    if (!why_no_uring().empty()) fallbacks.push_back({"tcp io_uring", why_no_uring() + "; running on epoll"});
  }

  /// Returns the id by which the kernel's notifications will name the rail.
  std::uint32_t add_rail(Rail& rail) {
    do {
      ++last_rail_id_;
    } while (last_rail_id_ == 0 || rails_.find(last_rail_id_) != nullptr);
    rails_.insert(last_rail_id_, &rail);
    return last_rail_id_;
  }

  void remove_rail(std::uint32_t id) noexcept { rails_.erase(id); }

  /// Starts polling for notifications, and returns the registered buffer that holds the source, or -1.
  int prepare_zero_copy(const Piece& source) {
    used_zero_copy_ = true;
    return uring_->fixed_buffer(source);
  }

  void count_send_blocked(bool blocked) noexcept {
    if (blocked) {
      ++send_blocked_rails_;
    } else {
      HEADRACE_ASSERT(send_blocked_rails_ != 0, "only a blocked rail is unblocked");
      --send_blocked_rails_;
    }
  }

  void schedule_write(Rail& rail) noexcept { write_list_.push_back(rail); }

  void schedule_turn(Rail& rail) noexcept {
    if (!rail.Hook<InTurnList>::linked()) turn_list_.push_back(rail);
  }

  [[nodiscard]] bool has_output() const noexcept { return !write_list_.empty() || !turn_list_.empty(); }
  [[nodiscard]] bool has_turn_to_give() const noexcept {
    return !turn_list_.empty() && !write_budget_.spent();
  }

  void write_rails() {
    // It takes several passes, since a zero-copy payload and its header are separate sends.
    for (int pass = 0; pass < 4 && (!write_list_.empty() || has_turn_to_give()); ++pass) {
      while (batch_size_ < IoUring::max_batch && has_turn_to_give()) write_in_turn(*turn_list_.pop_front());
      while (batch_size_ < IoUring::max_batch && !write_list_.empty())
        write_out_of_turn(*write_list_.pop_front());
      for (Rail* const rail : run_batch()) rail->complete_write();
    }
  }

  void write_in_turn(Rail& rail) {
    rail.Hook<InWriteList>::unlink();
    if (!rail.can_write() || rail.writer_.empty()) return;
    write_budget_.spend(WorkBudget::turn_cost + rail.prepare_write(max_chunk));
    add_to_batch(rail, rail.write_op_);
  }

  /// The limit of one byte lets out the frames and no chunk. A corked payload was paid for with its header.
  void write_out_of_turn(Rail& rail) {
    if (!rail.can_write() || !rail.may_write_out_of_turn()) return;
    rail.prepare_write(1);
    add_to_batch(rail, rail.write_op_);
  }

  void schedule_read(Rail& rail) noexcept {
    if (!rail.Hook<InReadList>::linked()) read_list_.push_back(rail);
    rail.empty_reads_ = 0;
    poller().await_bulk(false);
  }

  void leave_to_epoll(Rail& rail) {
    rail.Hook<InReadList>::unlink();
    rail.useful_reads_ = 0;
    rail.set_busy_polled(false);
  }

  void add_to_batch(Rail& rail, SocketOp& op) noexcept {
    HEADRACE_ASSERT(batch_size_ < IoUring::max_batch, "a full batch is run before more is added");
    batch_rails_[batch_size_] = &rail;
    batch_ops_[batch_size_] = &op;
    ++batch_size_;
  }

  /// Runs and empties the batch, and returns the rails that were in it.
  std::span<Rail* const> run_batch() {
    const std::span<SocketOp* const> ops{batch_ops_.data(), batch_size_};
    batch_size_ = 0;
    // A single operation has nothing to share a submission with, and its own system call is quicker.
    const bool single = ops.size() == 1 && ops[0]->kind != SocketOp::Kind::send_zero_copy;
    if (uring_ && !single) {
      uring_->run(ops);
    } else {
      for (SocketOp* const op : ops) op->run_syscall();
    }
    return {batch_rails_.data(), ops.size()};
  }

  [[nodiscard]] bool has_few_readers() const noexcept {
    const Rail* rail = read_list_.front();
    for (std::size_t count = 0; count < max_busy_polled && rail != nullptr; ++count)
      rail = read_list_.next(*rail);
    return rail == nullptr;
  }

  /// Reads once from each rail that may have input, as far as the budget goes, and sets `readers` to their
  /// number. The rails that it leaves come first the next time.
  bool read_rails(std::size_t& readers) {
    const bool few_readers = has_few_readers();
    bool worked = false;
    more_to_read_ = false;
    std::size_t expected = 0;
    Rail* next = read_list_.front();
    for (readers = 0; next != nullptr && !read_budget_.spent(); ++readers) {
      Rail& rail = *next;
      next = read_list_.next(rail);
      if (rail.is_down()) {
        rail.Hook<InReadList>::unlink();
      } else if (rail.delivery_paused_) {
        rail.deliver();
        read_budget_.spend(WorkBudget::turn_cost);
        worked = true;
      } else {
        expected += WorkBudget::turn_cost + rail.expected_input();
        rail.prepare_read();
        add_to_batch(rail, rail.read_op_);
        if (batch_size_ < IoUring::max_batch && expected < read_budget_.left()) continue;
        worked |= run_reads(few_readers);
        expected = 0;
      }
    }
    if (next != nullptr) {
      more_to_read_ = true;
      while (read_list_.front() != next) read_list_.push_back(*read_list_.pop_front());
    }
    worked |= run_reads(few_readers);
    return worked;
  }

  /// Runs the batch of reads, and moves each rail between busy polling and epoll as its result suggests.
  bool run_reads(bool few_readers) {
    bool worked = false;
    for (Rail* const rail : run_batch()) {
      const bool useful = rail->complete_read();
      worked |= useful;
      read_budget_.spend(WorkBudget::turn_cost + rail->read_op_.bytes_moved());
      more_to_read_ |= !rail->read_was_short() && rail->sink_.expects_chunks();
      const bool awaits_bulk = rail->update_low_water_mark();
      if (awaits_bulk) {
        poller().await_bulk(true);
        leave_to_epoll(*rail);
      } else if (useful) {
        rail->empty_reads_ = 0;
        ++rail->useful_reads_;
        if (rail->useful_reads_ >= 8 && few_readers) rail->set_busy_polled(true);
      } else {
        ++rail->empty_reads_;
        if (rail->empty_reads_ > (few_readers ? 1024U : 1U)) leave_to_epoll(*rail);
      }
    }
    return worked;
  }

  bool reap_notifications() {
    return uring_->reap_notifications([this](const ZeroCopyNotification& notification) {
      if (Rail* const rail = rails_.find(notification.rail_id)) rail->on_notification(notification);
    });
  }

  void on_uring_readable(std::uint32_t /*events*/) { reap_notifications(); }

  DriverContext context_;
  std::optional<IoUring> uring_;
  std::string uring_setup_error_;
  Watch uring_watch_{context_.poller, Callback<std::uint32_t>::to<&Driver::on_uring_readable>(this)};
  IdMap<Rail> rails_;
  std::uint32_t last_rail_id_ = 0;
  /// These rails may have input, these have new output, and these have output that waits for the budget.
  List<Rail, InReadList> read_list_;
  List<Rail, InWriteList> write_list_;
  List<Rail, InTurnList> turn_list_;
  std::array<Rail*, IoUring::max_batch> batch_rails_{};
  std::array<SocketOp*, IoUring::max_batch> batch_ops_{};
  std::size_t batch_size_ = 0;
  std::size_t send_blocked_rails_ = 0;
  WorkBudget read_budget_;
  WorkBudget write_budget_;
  bool more_to_read_ = false;
  /// This counts the polls that left some rail to epoll.
  unsigned partial_polls_ = 0;
  bool used_zero_copy_ = false;
};

}  // namespace headrace::detail::tcp
