#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <system_error>
#include <utility>

#include "engine_memory.hpp"
#include "gil.hpp"
#include "headrace/engine.hpp"

namespace binding::engine {

inline hr::Timeout as_timeout(double seconds) noexcept { return std::chrono::duration<double>{seconds}; }

/// Gives the name of a code with which a request can end, or null for any other.
inline const char* name_of(hr::Errc code) noexcept {
  using hr::Errc;
  switch (code) {
    case Errc::cancelled: return "cancelled";
    case Errc::withdrawn: return "withdrawn";
    case Errc::closed: return "closed";
    case Errc::aborted: return "aborted";
    case Errc::peer_lost: return "peer_lost";
    case Errc::host_lost: return "host_lost";
    case Errc::handshake_timeout: return "handshake_timeout";
    case Errc::not_headrace: return "not_headrace";
    case Errc::version_mismatch: return "version_mismatch";
    case Errc::no_transport: return "no_transport";
    case Errc::protocol_violation: return "protocol_violation";
    case Errc::short_buffer: return "short_buffer";
    case Errc::pool_exhausted: return "pool_exhausted";
    case Errc::too_many_announcements: return "too_many_announcements";
    case Errc::stale_window: return "stale_window";
    case Errc::out_of_range: return "out_of_range";
    case Errc::access_denied: return "access_denied";
    case Errc::bad_size: return "bad_size";
    case Errc::memlock_limit: return "memlock_limit";
    case Errc::forked: return "forked";
    case Errc::invalid_handle: return "invalid_handle";
    case Errc::no_gpu: return "no_gpu";
    case Errc::gpu_failure: return "gpu_failure";
    case Errc::wrong_memory: return "wrong_memory";
    case Errc::wrong_key: return "wrong_key";
    default: return nullptr;
  }
}

/// A request that holds its memory until a Python thread sees that it has ended.
class Request {
 public:
  /// Says whether the message comes in a lease of the engine's pool.
  enum class Message : std::uint8_t { in_place, leased };

  explicit Request(hr::EngineRequest request, MemoryRef memory = nullptr, Message message = Message::in_place)
      : memory_{std::move(memory)}, request_{std::move(request)}, message_{message} {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  /// The package keeps a request until it ends, so this cancels only one whose post Ctrl-C interrupted.
  ~Request() {
    if (request_.done()) return;
    const WithoutGil released;
    request_ = {};
  }

  /// No other request of the process ever has the same one.
  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

  bool done() {
    if (!result_ && request_.done()) settle();
    return result_.has_value();
  }

  bool wait(double seconds) {
    if (!done() && seconds > 0) collect([&] { return request_.wait(as_timeout(seconds)); });
    return done();
  }

  [[nodiscard]] bool is_moving() const {
    return without_gil([&] { return request_.state(); }) == hr::RequestState::moving;
  }

  /// Tells whether it was still running.
  bool cancel() {
    if (done()) return false;
    collect([&] { return request_.cancel(); });
    return done();
  }

  /// Has the queue give its key when it ends. Any call after the first does nothing.
  void report_to(hr::EngineQueue<>& queue) {
    if (queue_ != nullptr) return;
    queue.watch(request_, key_);
    queue_ = &queue;
  }

  // The remaining calls are for a request that is done.

  /// Gives None, the name of an `Errc`, or the number of a system error.
  [[nodiscard]] py::object error() const {
    const std::error_code code = result_.value().error;
    if (!code) return py::none();
    if (!hr::detail::is_errc(code)) return py::int_{code.value()};
    const char* const name = name_of(static_cast<hr::Errc>(code.value()));
    return py::str{name != nullptr ? name : "unknown"};
  }

  [[nodiscard]] py::str cause() const { return result_.value().error.message(); }
  [[nodiscard]] std::size_t size() const { return result_.value().size; }
  [[nodiscard]] std::size_t piece() const { return result_.value().piece(); }

  /// Gives the size, the tag, and the bytes of a leased message or None.
  py::tuple result() {
    if (message_ == Message::leased && data_.is_none()) {
      data_ = py::bytes{reinterpret_cast<const char*>(lease_.bytes().data()), lease_.size()};
      lease_ = {};
    }
    return py::make_tuple(size(), result_.value().tag.value, data_);
  }

 private:
  static std::uint64_t next_key() noexcept {
    static std::uint64_t last = 0;
    return ++last;
  }

  /// Makes a call that may block. Of all such calls, only the first to see the end gets the lease.
  template <class Call>
  void collect(Call call) {
    const WithoutGil released;
    const std::shared_lock lock{collecting_};
    keep_lease(call().buffer);
  }

  void keep_lease(hr::Buffer lease) noexcept {
    if (lease.size() != 0) lease_ = std::move(lease);
  }

  void settle() {
    {
      // The request has ended, so any thread in `collect` is about to leave, and needs no GIL for that.
      const std::unique_lock lock{collecting_};
      result_ = request_.wait();
      keep_lease(std::move(result_->buffer));
    }
    // This may run any Python code, which may let other threads in.
    memory_.reset();
  }

  MemoryRef memory_;
  hr::EngineRequest request_;
  Message message_;
  std::uint64_t key_ = next_key();
  const hr::EngineQueue<>* queue_ = nullptr;
  std::shared_mutex collecting_;
  hr::Buffer lease_;
  std::optional<hr::Result> result_;
  py::object data_ = py::none();
};

}  // namespace binding::engine
