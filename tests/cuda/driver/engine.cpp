#include "cuda/driver/engine.hpp"

#include <algorithm>
#include <cstring>
#include <list>

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;

// A destroyed stream stays, for the events that were recorded on it, until a new one takes its place.
using Streams = std::list<Stream>;

constexpr std::chrono::microseconds latency{20};
constexpr std::size_t bounce_size = 64 * 1024;

void count_differences(const Work& work) {
  std::uint64_t count = 0;
  std::memcpy(&count, work.to, sizeof count);
  for (std::size_t index = 0; index < work.size; ++index)
    count += work.from[index] != work.other[index] ? 1 : 0;
  std::memcpy(work.to, &count, sizeof count);
}

Stream& default_stream(CUcontext context) {
  for (Stream& stream : the<Streams>()) {
    if (stream.is_default && stream.context == context) return stream;
  }
  Stream& stream = the<Streams>().emplace_back(context, true);
  stream.is_default = true;
  return stream;
}

bool is_default(CUstream handle) {
  return handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

}  // namespace

void Stream::queue(Work work) {
  if (capture) return;
  for (Stream& other : the<Streams>()) {
    if (blocking && other.blocking && other.context == context && other.is_default != is_default)
      other.finish();
  }
  if (head_ > queue_.size() / 2) {
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(head_));
    head_ = 0;
  }
  work.due = Clock::now() + latency;
  queue_.push_back(work);
  if (work.kind == Work::Kind::copy) ++counters().pending_copies;
}

void Stream::queue_upload(std::byte* to, const std::byte* from, std::size_t size) {
  finish();
  bounce_.resize(bounce_size);
  const std::size_t early = size - std::min(size, bounce_size);
  std::memcpy(to, from, early);
  std::memcpy(bounce_.data(), from + early, size - early);
  queue({.kind = Work::Kind::copy, .to = to + early, .from = bounce_.data(), .size = size - early});
}

CUresult Stream::stall() {
  queue({.kind = Work::Kind::stall});
  return CUDA_SUCCESS;
}

CUresult Stream::resume() {
  const std::span waiting = std::span{queue_}.subspan(head_);
  const auto oldest = std::ranges::find(waiting, Work::Kind::stall, &Work::kind);
  if (oldest != waiting.end()) oldest->kind = Work::Kind::nothing;
  return CUDA_SUCCESS;
}

bool Stream::advance_to(std::uint64_t mark) {
  const Clock::time_point now = Clock::now();
  while (done_ < mark) {
    const Work& next = queue_[head_];
    const bool held =
        next.kind == Work::Kind::stall || (next.kind == Work::Kind::copy && control().copies_held);
    if (held || next.due > now) return false;
    run_next();
  }
  return true;
}

void Stream::finish_to(std::uint64_t mark) {
  while (done_ < mark) run_next();
}

std::uint64_t Stream::last_use_of(std::span<const std::byte> memory) const {
  const auto within = [&](const std::byte* start) {
    return start >= memory.data() && start < memory.data() + memory.size();
  };
  for (std::size_t index = queue_.size(); index > head_; --index) {
    const Work& work = queue_[index - 1];
    if (within(work.to) || within(work.from) || within(work.other)) return done_ + (index - head_);
  }
  return 0;
}

void Stream::run_next() {
  const Work& work = queue_[head_++];
  ++done_;
  switch (work.kind) {
    case Work::Kind::nothing: break;
    case Work::Kind::stall: ++counters().stalls_waited_out; break;
    case Work::Kind::set: std::memset(work.to, std::to_integer<int>(work.value), work.size); break;
    case Work::Kind::compare: count_differences(work); break;
    case Work::Kind::copy:
      std::memmove(work.to, work.from, work.size);
      --counters().pending_copies;
      break;
  }
}

Stream* find_stream(CUstream handle) {
  if (is_default(handle)) return current_context() != nullptr ? &default_stream(current_context()) : nullptr;
  for (Stream& stream : the<Streams>()) {
    if (reinterpret_cast<CUstream>(&stream) == handle && !stream.destroyed) return &stream;
  }
  return nullptr;
}

Streams& all_streams() { return the<Streams>(); }

std::vector<Stream*> streams_of(CUcontext context) {
  std::vector<Stream*> found;
  for (Stream& stream : the<Streams>()) {
    if (stream.context == context) found.push_back(&stream);
  }
  return found;
}

void finish_context(CUcontext context) {
  for (Stream* const stream : streams_of(context)) stream->finish();
}

void release_from_engine(std::span<const std::byte> memory) {
  for (Stream& stream : the<Streams>()) {
    const std::uint64_t mark = stream.last_use_of(memory);
    if (mark != 0) misuse(CUDA_SUCCESS, "memory released while queued work uses it");
    stream.finish_to(mark);
  }
}

CUresult stream_create(CUstream* handle, unsigned flags) {
  return in_context([&] {
    auto spare = std::ranges::find_if(the<Streams>(), [](const Stream& stream) {
      return stream.destroyed && stream.context == current_context() && stream.idle();
    });
    Stream& stream =
        spare != the<Streams>().end() ? *spare : the<Streams>().emplace_back(current_context(), true);
    stream.destroyed = false;
    stream.blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
    *handle = reinterpret_cast<CUstream>(&stream);
    ++counters().streams;
    return CUDA_SUCCESS;
  });
}

// Its work is still to run, as with a real driver.
CUresult stream_destroy(CUstream handle) {
  return in_context([&] {
    return on_stream(handle, [](Stream& stream) {
      if (stream.is_default) return misuse(CUDA_ERROR_INVALID_HANDLE, "destroying a default stream");
      stream.destroyed = true;
      --counters().streams;
      return CUDA_SUCCESS;
    });
  });
}

CUresult stream_synchronize(CUstream handle) {
  return outside_capture([&] {
    return on_stream(handle, [](Stream& stream) {
      ++counters().blocking_waits;
      stream.finish();
      return CUDA_SUCCESS;
    });
  });
}

CUresult stream_get_ctx(CUstream handle, CUcontext* context) {
  return when_healthy([&] {
    if (is_default(handle) && current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
    return on_stream(handle, [&](const Stream& stream) {
      *context = stream.context;
      return CUDA_SUCCESS;
    });
  });
}

CUresult ctx_synchronize() {
  return in_context([] {
    if (conflicts_with_capture(current_context())) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    finish_context(current_context());
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
