#pragma once

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/process.hpp"

namespace headrace::detail {

/// Returns `ulimit -n`.
inline std::size_t descriptor_limit() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

/// Gives `ulimit -f` in bytes. The kernel kills a process that grows a file past it, even a memfd.
inline std::size_t file_size_limit() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

/// This goes up in each forked child. An object that was made under another value is inert.
inline constinit ReplicatedCounter fork_counter{"fork_counter 1"};

HEADRACE_ON_LOAD void attach_fork_counter() noexcept { fork_counter.attach(); }

/// Records every descriptor that the library holds, so that a forked child can close them all. Otherwise a
/// child that lingers would hide its parent's death from the peers. Any thread may use it.
class OpenDescriptors {
 public:
  static constexpr const char* process_key = "OpenDescriptors 1";

  /// The first call in the process installs the fork handlers.
  static OpenDescriptors& instance() {
    auto& only = process_wide<OpenDescriptors>();
    ::pthread_once(&only.handlers_installed_, &install_fork_handlers);
    return only;
  }

  /// Holds off `fork` from before the descriptor exists until it is recorded.
  template <class Create>
  int open(Create create) {
    const std::lock_guard lock{mutex_};
    const int fd = create();
    if (fd >= 0) {
      const auto index = static_cast<std::size_t>(fd);
      if (index >= is_open_.size()) is_open_.resize(2 * index + 64);
      is_open_[index] = 1;
    }
    return fd;
  }

  template <class Close>
  void close(int fd, Close close_it) noexcept {
    const std::lock_guard lock{mutex_};
    const auto index = static_cast<std::size_t>(fd);
    HEADRACE_ASSERT(index < is_open_.size() && is_open_[index] != 0, "only a recorded descriptor is closed");
    is_open_[index] = 0;
    close_it();
  }

 private:
  static void install_fork_handlers() {
    // `pthread_once` starts over in a child that was forked before this function had returned.
    if (process_wide<OpenDescriptors>().handlers_inherited_) return;
    ::pthread_atfork([] { process_wide<OpenDescriptors>().mutex_.lock(); },
                     [] { process_wide<OpenDescriptors>().mutex_.unlock(); },
                     [] { process_wide<OpenDescriptors>().enter_child(); });
  }

  void enter_child() noexcept {
    for (std::size_t fd = 0; fd < is_open_.size(); ++fd) {
      if (is_open_[fd] != 0) ::close(static_cast<int>(fd));
      is_open_[fd] = 0;
    }
    handlers_inherited_ = true;
    fork_counter.increment();
    mutex_.unlock();
  }

  pthread_once_t handlers_installed_ = PTHREAD_ONCE_INIT;
  bool handlers_inherited_ = false;
  std::mutex mutex_;
  std::vector<unsigned char> is_open_;
};

/// Remembers the process that an object was made in.
class ForkDetector {
 public:
  ForkDetector() {
    OpenDescriptors::instance();
    // This may run before its module's initialisers.
    fork_counter.attach();
    count_ = fork_counter.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool forked() const noexcept {
    return count_ != fork_counter.load(std::memory_order_relaxed);
  }

 private:
  unsigned count_;
};

/// Holds process-wide state that a forked child must not use, if only because a thread that the child lacks
/// may hold its mutex. `T` has a `fork_detector`, and is made from a pointer to the parent's `T` or from
/// null.
template <class T>
class RenewedAfterFork {
 public:
  static constexpr const char* process_key = T::process_key;

  T& get() {
    T* seen = latest_.load(std::memory_order_acquire);
    if (seen != nullptr && !seen->fork_detector.forked()) return *seen;
    auto* const fresh = new T{seen};
    if (latest_.compare_exchange_strong(seen, fresh, std::memory_order_acq_rel)) return *fresh;
    delete fresh;
    return *seen;
  }

 private:
  std::atomic<T*> latest_{nullptr};
};

/// Owns a descriptor, which no forked child keeps.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_{std::exchange(other.fd_, -1)}, fork_detector_{other.fork_detector_} {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(fork_detector_, other.fork_detector_);
    return *this;
  }
  ~Fd() { reset(); }

  /// Takes what `create` returns. When that is negative, the result is empty and `errno` is kept.
  template <class Create>
  static Fd open(Create create) {
    Fd made;
    made.fd_ = OpenDescriptors::instance().open(create);
    return made;
  }

  void reset() noexcept {
    close_with([fd = fd_] { ::close(fd); });
  }

  /// Closes a descriptor that only another library's call may close.
  template <class Close>
  void close_with(Close close_it) noexcept {
    if (fd_ >= 0 && !fork_detector_.forked()) {
      const int saved = errno;
      OpenDescriptors::instance().close(fd_, close_it);
      errno = saved;
    }
    fd_ = -1;
  }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
  ForkDetector fork_detector_;
};

}  // namespace headrace::detail
