#pragma once

#include <poll.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/core/id_map.hpp"
#include "headrace/core/list.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/tcp/rail.hpp"
#include "headrace/transport/tcp/ring.hpp"

namespace headrace::detail::tcp {

/// Decides which rails to read and write in a round, and makes their calls as one batch. A few busy
/// rails are simply read on every poll; the rest wait in epoll and cost nothing.
template <class Sink>
class Driver {
 public:
  using Rail = tcp::Rail<Sink>;

  explicit Driver(DriverContext context) : context_{context} {
    if (options().io == TcpIo::epoll) return;
    try {
      ring_.emplace();
      ring_watch_.set(ring_->fd(), EPOLLIN);
    } catch (const Error& error) {
      if (options().io == TcpIo::io_uring)
        throw Error{error.code(), std::string{error.what()} + "; TcpIo::automatic would run on epoll"};
      ring_.reset();
      no_ring_ = error.what();
    }
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& /*plan*/, std::string& /*offer*/) {
    return std::make_unique<Rail>(*this, sink);
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& plan) {
    auto rail = std::make_unique<Rail>(*this, sink);
    rail->dial(plan);
    return rail;
  }

  void flush() {
    // Several passes, since a zero-copy payload and its header are separate calls.
    for (int pass = 0; pass < 4 && !writing_.empty(); ++pass) {
      while (batch_size_ < Ring::max_batch && !writing_.empty()) {
        Rail& rail = *writing_.pop_front();
        if (!rail.can_write() || rail.outbox_.empty()) continue;
        rail.prepare_write();
        add_to_batch(rail, rail.write_);
      }
      for (Rail* const rail : run_batch()) rail->finish_write();
    }
  }

  bool poll() {
    if (rails_.empty()) return false;
    bool worked = !writing_.empty();
    flush();
    if (lent_) worked |= collect_releases();
    // Short chunks take a read each, and a caller who polls seldom must get more than one.
    std::size_t readers = 0;
    bytes_read_ = 0;
    for (int pass = 0; pass == 0 || (more_to_read_ && pass < 64 && bytes_read_ < max_chunk); ++pass) {
      worked |= read_rails(readers);
    }
    // Whatever is not read here is found through epoll.
    if (blocked_ != 0 || reading_.empty() || (readers < rails_.size() && ++polls_ % 16 == 0))
      poller().check_soon();
    return worked;
  }

  bool arm() {
    bool idle = writing_.empty() && !(lent_ && collect_releases());
    reading_.for_each([&](Rail& rail) {
      if (rail.paused_ && !rail.down_) {
        idle = false;
      } else {
        rest(rail);
      }
    });
    return idle;
  }

  [[nodiscard]] std::string describe() const {
    if (has_ring()) return ring_->sends_in_place() ? "io_uring, with SEND_ZC" : "io_uring, without SEND_ZC";
    return why_no_ring().empty() ? "epoll" : "epoll, because " + why_no_ring();
  }

 private:
  friend Rail;

  static constexpr std::size_t max_spinning = 2;

  [[nodiscard]] const TcpOptions& options() const noexcept { return context_.options.tcp; }
  [[nodiscard]] Poller& poller() const noexcept { return context_.poller; }
  [[nodiscard]] bool has_ring() const noexcept { return ring_ && ring_->refusal() == 0; }
  [[nodiscard]] std::string mode() const { return has_ring() ? "io_uring" : "epoll"; }

  [[nodiscard]] std::string why_no_ring() const {
    return ring_ && !has_ring() ? "io_uring refused a submission: " + system_code(ring_->refusal()).message()
                                : no_ring_;
  }

  [[nodiscard]] std::string why_not_in_place() const {
    if (!has_ring()) return "it needs io_uring";
    return ring_->sends_in_place() ? "" : "it needs Linux 6.0 or later";
  }

  void add_fallbacks(std::vector<Fallback>& fallbacks) const {
    if (!why_no_ring().empty()) fallbacks.push_back({"tcp io_uring", why_no_ring() + "; running on epoll"});
  }

  std::uint32_t enrol(Rail& rail) {
    do {
      ++last_number_;
    } while (last_number_ == 0 || rails_.find(last_number_) != nullptr);
    rails_.insert(last_number_, &rail);
    return last_number_;
  }

  /// The rail's socket is reset by now, but a device may still hold packets that point into its sources.
  void dismiss(Rail& rail, std::uint32_t number) noexcept {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds{500};
    while (rail.loans_.any() && std::chrono::steady_clock::now() < deadline) {
      pollfd ready{ring_->fd(), POLLIN, 0};
      if (!collect_releases()) ::poll(&ready, 1, 1);
    }
    rails_.erase(number);
  }

  int fixed_buffer(const Piece& source) {
    lent_ = true;
    return ring_->fixed_buffer(source);
  }

  void count_blocked(bool blocked) noexcept { blocked ? ++blocked_ : --blocked_; }
  void want_write(Rail& rail) noexcept { writing_.push_back(rail); }

  void want_read(Rail& rail) noexcept {
    if (!rail.Hook<Reading>::linked()) reading_.push_back(rail);
    rail.empty_reads_ = 0;
    poller().await_bulk(false);
  }

  /// Leaves the rail to epoll.
  void rest(Rail& rail) {
    rail.Hook<Reading>::unlink();
    rail.good_reads_ = 0;
    rail.set_spinning(false);
  }

  void add_to_batch(Rail& rail, Call& call) noexcept {
    batch_[batch_size_] = &rail;
    calls_[batch_size_++] = &call;
  }

  std::span<Rail* const> run_batch() {
    const std::span<Call* const> calls{calls_.data(), std::exchange(batch_size_, 0)};
    // A lone call has nothing to share a submission with, and the plain call is quicker.
    const bool lone = calls.size() == 1 && calls[0]->kind != Call::Kind::send_in_place;
    if (ring_ && !lone) {
      ring_->run(calls);
    } else {
      for (Call* const call : calls) call->run_plain();
    }
    return {batch_.data(), calls.size()};
  }

  /// One read of each rail that may have input. `readers` gets their number.
  bool read_rails(std::size_t& readers) {
    bool worked = more_to_read_ = false;
    readers = 0;
    reading_.for_each([&](Rail& rail) {
      ++readers;
      if (rail.down_) {
        rail.Hook<Reading>::unlink();
      } else if (rail.paused_) {
        rail.parse();
        worked = true;
      } else {
        rail.prepare_read();
        add_to_batch(rail, rail.read_);
        if (batch_size_ == Ring::max_batch) worked |= finish_reads(readers);
      }
    });
    return finish_reads(readers) || worked;
  }

  bool finish_reads(std::size_t readers) {
    bool worked = false;
    for (Rail* const rail : run_batch()) {
      const bool came = rail->finish_read();
      worked |= came;
      bytes_read_ += static_cast<std::size_t>(std::max(rail->read_.result, 0L));
      more_to_read_ |= !rail->drained() && rail->sink_.expects_chunks();
      if (rail->await_bulk()) {
        poller().await_bulk(true);
        rest(*rail);
      } else if (came) {
        rail->empty_reads_ = 0;
        if (++rail->good_reads_ >= 8 && readers <= max_spinning) rail->set_spinning(true);
      } else if (++rail->empty_reads_ > (readers <= max_spinning ? 1024U : 1U)) {
        rest(*rail);
      }
    }
    return worked;
  }

  bool collect_releases() {
    return ring_->collect([this](const Release& release) {
      if (Rail* const rail = rails_.find(release.rail)) rail->on_release(release);
    });
  }

  void on_ring_ready(std::uint32_t /*events*/) { collect_releases(); }

  DriverContext context_;
  std::optional<Ring> ring_;
  std::string no_ring_;
  Watch ring_watch_{context_.poller, Callback<std::uint32_t>::to<&Driver::on_ring_ready>(this)};
  IdMap<Rail> rails_;
  std::uint32_t last_number_ = 0;
  List<Rail, Reading> reading_;
  List<Rail, Writing> writing_;
  std::array<Rail*, Ring::max_batch> batch_{};
  std::array<Call*, Ring::max_batch> calls_{};
  std::size_t batch_size_ = 0;
  std::size_t blocked_ = 0;
  std::size_t bytes_read_ = 0;  // in this poll
  bool more_to_read_ = false;
  unsigned polls_ = 0;
  bool lent_ = false;  // a zero-copy send has been made
};

}  // namespace headrace::detail::tcp
