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

namespace headrace::detail {

/// `ulimit -n`.
inline std::size_t descriptor_limit() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

/// Goes up in each forked child. An object born under another value is inert.
inline constinit std::atomic<unsigned> fork_count{0};

/// Every descriptor that the library holds, so that a forked child can close them all. Otherwise a child
/// that lingers would hide its parent's death from the peers. Any thread.
class OpenDescriptors {
 public:
  static OpenDescriptors& instance() {
    // Never destroyed: a static node may outlive any other static.
    static auto* const only = new OpenDescriptors;
    return *only;
  }

  /// Holds off `fork` from before the descriptor exists until it is recorded.
  template <class Create>
  int open(Create create) {
    const std::lock_guard lock{mutex_};
    const int fd = create();
    if (fd >= 0) {
      const auto index = static_cast<std::size_t>(fd);
      if (index >= held_.size()) held_.resize(2 * index + 64);
      held_[index] = 1;
    }
    return fd;
  }

  template <class Close>
  void close(int fd, Close close_it) noexcept {
    const std::lock_guard lock{mutex_};
    held_[static_cast<std::size_t>(fd)] = 0;
    close_it();
  }

 private:
  OpenDescriptors() {
    ::pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().enter_child(); });
  }

  void enter_child() noexcept {
    for (std::size_t fd = 0; fd < held_.size(); ++fd) {
      if (std::exchange(held_[fd], 0) != 0) ::close(static_cast<int>(fd));
    }
    fork_count.fetch_add(1, std::memory_order_relaxed);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<unsigned char> held_;
};

/// Remembers the process that an object was made in.
class ForkDetector {
 public:
  ForkDetector() {
    OpenDescriptors::instance();
    count_ = fork_count.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool forked() const noexcept { return count_ != fork_count.load(std::memory_order_relaxed); }

 private:
  unsigned count_;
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

  /// For a descriptor that another library's call must close.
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
