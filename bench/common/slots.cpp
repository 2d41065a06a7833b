#include "slots.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "gpu.hpp"
#include "pattern.hpp"

namespace bench {
namespace {

constexpr std::size_t mib = std::size_t{1} << 20;
constexpr std::size_t cache_line = 64;

std::size_t stride_of(const Layout& layout) {
  return (std::max<std::size_t>(layout.extent(), 1) + cache_line - 1) / cache_line * cache_line;
}

}  // namespace

std::size_t stream_window(const Layout& layout) {
  // Each piece in flight takes memory of its own, however small it is.
  constexpr std::size_t most_pieces_in_flight = std::size_t{1} << 20;
  const std::size_t stride = stride_of(layout);
  const std::size_t wanted = std::clamp<std::size_t>(8 * mib / stride, 8, 512);
  return std::clamp<std::size_t>(std::min(512 * mib / stride, most_pieces_in_flight / layout.pieces()), 1,
                                 wanted);
}

std::size_t fit_memlock(const Plan& plan, const Layout& layout, std::size_t in_flight) {
  rlimit limit{};
  if (plan.memory != MemoryKind::pinned || plan.verify == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
    return in_flight;
  return std::clamp<std::size_t>(limit.rlim_cur / 2 / stride_of(layout), 1, in_flight);
}

Slots::Slots(Host& host, const Plan& plan, Layout layout, std::size_t in_flight, hr::Memory memory)
    : host_{&host},
      layout_{std::move(layout)},
      scattered_{layout_.pieces() > 1},
      stride_{stride_of(layout_)},
      count_{std::max<std::size_t>(plan.working_set / stride_, plan.verify != 0 ? in_flight : 1)},
      buffer_{host.allocate(count_ * stride_, memory)} {
  // Untouched pages would fault inside the measurement, or all be the kernel's one page of zeros.
  if (!memory.cuda_device()) std::ranges::fill(buffer_.bytes(), std::byte{0x5a});
  if (!scattered_) return;
  pieces_.reserve(count_ * layout_.pieces());
  for (std::size_t slot = 0; slot < count_; ++slot) {
    for (std::size_t index = 0; index < layout_.pieces(); ++index)
      pieces_.push_back(buffer_.slice(offset_of(slot) + layout_[index].in_memory, layout_[index].size));
  }
}

/// Calls `work` with each stretch of a slot's message and its offset in the message, and keeps the rails
/// busy in between.
void Slots::in_steps(std::size_t slot, const auto& work) {
  std::size_t since_poll = 0;
  for (std::size_t index = 0; index < layout_.pieces(); ++index) {
    const Layout::Piece piece = layout_[index];
    for (std::size_t at = 0; at < piece.size; at += pattern_piece) {
      if (since_poll >= pattern_piece) {
        host_->poll();
        since_poll = 0;
      }
      const std::size_t length = std::min(pattern_piece, piece.size - at);
      work(buffer_.slice(offset_of(slot) + piece.in_memory + at, length), piece.in_message + at);
      since_poll += length;
    }
  }
}

void Slots::fill(std::size_t slot, std::uint64_t number) {
  in_steps(slot, [number](hr::Slice stretch, std::size_t offset) {
    if (stretch.device_data() != nullptr) {
      fill_on_gpu(stretch, number, offset);
    } else {
      fill_pattern(stretch.bytes(), number, offset);
    }
  });
}

void Slots::check(std::size_t slot, std::uint64_t number) {
  in_steps(slot, [number](hr::ConstSlice stretch, std::size_t offset) {
    if (stretch.device_data() != nullptr) {
      check_on_gpu(stretch, number, offset);
    } else {
      check_pattern(stretch.bytes(), number, offset);
    }
  });
}

}  // namespace bench
