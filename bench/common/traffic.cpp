#include "traffic.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <string>

#include "gpu.hpp"

namespace bench {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t mib = 1024 * kib;
constexpr std::size_t cache_line = 64;

std::size_t stride_of(std::size_t size) {
  return (std::max<std::size_t>(size, 1) + cache_line - 1) / cache_line * cache_line;
}

/// Messages between two readings of the clock. A power of two, as is a full window of small messages.
std::size_t batch_of(std::size_t size) {
  std::size_t batch = 256;
  while (batch > 1 && batch * size > 256 * kib) batch /= 2;
  return batch;
}

/// Distinct pinned slots take at most half of the memlock limit; the transports may need the rest.
std::size_t fit_memlock(const Plan& plan, std::size_t in_flight) {
  rlimit limit{};
  if (plan.memory != MemoryKind::pinned || plan.verify == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
    return in_flight;
  return std::clamp<std::size_t>(limit.rlim_cur / 2 / stride_of(plan.size), 1, in_flight);
}

std::size_t slot_count(const Plan& plan, std::size_t in_flight) {
  return std::max<std::size_t>(plan.working_set / stride_of(plan.size), plan.verify != 0 ? in_flight : 1);
}

/// Calls `work` with the offset and length of each piece of a message, and keeps the rails busy in between.
void in_pieces(hr::AnyNode& node, std::size_t size, const auto& work) {
  for (std::size_t at = 0; at < size; at += pattern_piece) {
    if (at != 0) node.poll();
    work(at, std::min(pattern_piece, size - at));
  }
}

}  // namespace

std::size_t stream_window(std::size_t size) {
  const std::size_t stride = stride_of(size);
  const std::size_t wanted = std::clamp<std::size_t>(8 * mib / stride, 8, 512);
  return std::clamp<std::size_t>(512 * mib / stride, 1, wanted);
}

Slots::Slots(hr::AnyNode& node, const Plan& plan, std::size_t in_flight, hr::Memory memory)
    : size_{plan.size},
      stride_{stride_of(plan.size)},
      last_{(slot_count(plan, in_flight) - 1) * stride_},
      buffer_{node.allocate(last_ + stride_, memory)} {
  // Untouched pages would fault inside the measurement, or all be the kernel's one page of zeros.
  if (!memory.cuda_device()) std::ranges::fill(buffer_.bytes(), std::byte{0x5a});
}

Outbox::Outbox(Link& link, const Plan& plan, std::size_t in_flight, hr::Memory memory)
    : link_{&link},
      verify_{plan.verify != 0},
      burst_{std::min(batch_of(plan.size), in_flight)},
      slots_{link.node(), plan, in_flight, memory},
      window_(in_flight / burst_ * burst_) {}

void Outbox::stream(Seconds duration) {
  const auto settle = [this](std::span<hr::Request> sends) {
    for (hr::Request& request : sends) {
      if (request) link_->check(progress_.wait(request));
    }
  };

  auto now = Clock::now();
  const auto end = now + duration;
  std::size_t first = 0;
  do {
    // No wait comes between the posts of a burst, so the transport can coalesce them.
    const auto burst = std::span{window_}.subspan(first, burst_);
    settle(burst);
    for (hr::Request& request : burst) request = post();
    first = first + burst_ == window_.size() ? 0 : first + burst_;
    now = Clock::now();
    progress_.tick(now);
  } while (now < end);
  settle(window_);
}

void Outbox::fill(hr::Slice message) {
  in_pieces(link_->node(), message.size(), [&](std::size_t at, std::size_t length) {
    if (message.device_data() != nullptr) {
      fill_on_gpu(message, sent_, at, length);
    } else {
      fill_pattern(message.bytes().subspan(at, length), sent_, at);
    }
  });
  ++sent_;
}

Inbox::Inbox(Link& link, const Plan& plan, std::size_t in_flight, hr::Memory memory)
    : link_{&link},
      size_{plan.size},
      verify_{plan.verify != 0},
      in_flight_{fit_memlock(plan, in_flight)},
      slots_{link.node(), plan, in_flight_, memory},
      window_(in_flight_) {}

void Inbox::open() {
  check_cursor_ = post_cursor_;
  for (std::size_t i = 0; i < in_flight_; ++i) repost();
}

void Inbox::close() {
  for (hr::Request& request : window_) request = {};
}

Seconds Inbox::drain() {
  const std::size_t batch = batch_of(size_);
  Clock::duration longest{};
  auto before = Clock::now();
  for (bool more = true; more;) {
    for (std::size_t i = 0; i < batch; ++i) {
      more = take();
      if (!more) break;
      repost();
    }
    const auto now = Clock::now();
    longest = std::max(longest, now - before);
    before = now;
  }
  return longest;
}

void Inbox::check(hr::ConstSlice message) {
  in_pieces(link_->node(), message.size(), [&](std::size_t at, std::size_t length) {
    if (message.device_data() != nullptr) {
      check_on_gpu(message, received_, at, length);
    } else {
      check_pattern(message.bytes().subspan(at, length), received_, at);
    }
  });
}

void Inbox::fail_size(std::size_t size) const {
  throw std::runtime_error("message " + std::to_string(received_) + " has " + std::to_string(size) +
                           " bytes instead of " + std::to_string(size_));
}

}  // namespace bench
