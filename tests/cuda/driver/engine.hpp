// Streams of work. Nothing runs until a call asks about it or waits for it, which is as late as hardware may
// be: a source is read, and a destination written, only then.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "cuda/driver/entry.hpp"

namespace stand_in {

struct Work {
  enum class Kind : std::uint8_t { nothing, stall, copy, set, compare };

  Kind kind = Kind::nothing;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t size = 0;
  std::byte value{};                 // to set
  const std::byte* other = nullptr;  // to compare with
  std::chrono::steady_clock::time_point due{};
};

class Stream {
 public:
  struct Capture {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    std::thread::id thread;
    bool spoiled = false;
  };

  Stream(CUcontext owner, bool blocks) : context{owner}, blocking{blocks} { queue_.reserve(usual_depth); }

  void queue(Work work);

  // Takes a copy of the source first, as a driver does with pageable memory.
  void queue_upload(std::byte* to, const std::byte* from, std::size_t size);

  CUresult stall();
  CUresult resume();

  // Stands for all that has been queued so far.
  [[nodiscard]] std::uint64_t mark() const { return done_ + (queue_.size() - head_); }

  [[nodiscard]] bool has_passed(std::uint64_t mark) const { return done_ >= mark; }
  [[nodiscard]] bool idle() const { return head_ == queue_.size(); }

  // Runs what is due of the work before `mark`, and tells whether that was all of it.
  bool advance_to(std::uint64_t mark);
  void finish_to(std::uint64_t mark);
  void finish() { finish_to(mark()); }

  // The mark after the last work that uses the memory; zero if none does.
  [[nodiscard]] std::uint64_t last_use_of(std::span<const std::byte> memory) const;

  CUcontext context;
  bool blocking;  // takes turns with its context's default stream
  bool is_default = false;
  bool destroyed = false;
  std::optional<Capture> capture;  // work that is queued meanwhile does not run

 private:
  static constexpr std::size_t usual_depth = 256;

  void run_next();

  std::vector<Work> queue_;
  std::size_t head_ = 0;
  std::uint64_t done_ = 0;
  std::vector<std::byte> bounce_;
};

// Null for a handle that is not a stream's. The default streams are the current context's.
Stream* find_stream(CUstream handle);

template <class Body>
CUresult on_stream(CUstream handle, Body body) {
  Stream* const stream = find_stream(handle);
  return stream != nullptr ? body(*stream) : misuse(CUDA_ERROR_INVALID_HANDLE, "no such stream");
}

std::list<Stream>& all_streams();
std::vector<Stream*> streams_of(CUcontext context);
void finish_context(CUcontext context);

// For memory that is about to go. Work that still uses it is a misuse, and is finished.
void release_from_engine(std::span<const std::byte> memory);

}  // namespace stand_in
