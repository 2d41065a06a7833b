#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <map>
#include <mutex>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/process.hpp"

namespace headrace::detail {

/// Occupies those of descriptors 0, 1 and 2 that are closed, so that nothing which is opened meanwhile gets
/// their numbers, and with them the program's output. Reads and writes of a placeholder fail as before.
class StandardDescriptorGuard {
 public:
  StandardDescriptorGuard() noexcept {
    for (std::size_t fd = 0; fd < placeholders_.size(); ++fd) {
      if (::fcntl(static_cast<int>(fd), F_GETFD) < 0) placeholders_[fd] = ::open("/", O_PATH | O_CLOEXEC);
    }
  }
  StandardDescriptorGuard(const StandardDescriptorGuard&) = delete;
  StandardDescriptorGuard& operator=(const StandardDescriptorGuard&) = delete;

  ~StandardDescriptorGuard() {
    const int saved = errno;
    for (const int fd : placeholders_) {
      // Another thread may have put a file of its own there, with `dup2`.
      const int flags = fd >= 0 ? ::fcntl(fd, F_GETFL) : -1;
      if (flags >= 0 && (flags & O_PATH) != 0) ::close(fd);
    }
    errno = saved;
  }

  /// Leaves the placeholders where they are for good.
  void keep() noexcept { placeholders_.fill(-1); }

 private:
  std::array<int, 3> placeholders_{-1, -1, -1};
};

/// This goes up in each forked child. An object that was made under another value is inert.
inline constinit ReplicatedCounter fork_counter{"fork_counter 1"};

HEADRACE_ON_LOAD void attach_fork_counter() noexcept { fork_counter.attach(); }

/// Records every descriptor that the library holds, so that a forked child can close them all. Otherwise a
/// child that lingers would hide its parent's death from the peers. A daemon may have closed one and used its
/// number again, so a number is closed only while it still names the file that was recorded. Any thread may
/// use it.
class OpenDescriptors {
 public:
  static constexpr const char* process_key = "OpenDescriptors 2";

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
    if (fd < 0) return fd;
    Entry& entry = entries_[fd];
    entry.file = identify(fd);
    ++entry.owners;
    return fd;
  }

  template <class Close>
  void close(int fd, Close close_it) noexcept {
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(fd);
    HEADRACE_ASSERT(found != entries_.end() && found->second.owners != 0,
                    "only a recorded descriptor is closed");
    Entry& entry = found->second;
    --entry.owners;
    if (entry.owners == 0 && entry.file == identify(fd)) close_it();
  }

  bool intact(int fd) {
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(fd);
    return found != entries_.end() && found->second.owners == 1 && found->second.file == identify(fd);
  }

 private:
  using FileId = std::pair<dev_t, ino_t>;

  struct Entry {
    FileId file;
    /// There are several only if the program closed the descriptor, and the library got its number again.
    std::size_t owners = 0;
  };

  static FileId identify(int fd) noexcept {
    struct stat status{};
    ::fstat(fd, &status);
    return {status.st_dev, status.st_ino};
  }

  static void install_fork_handlers() {
    // `pthread_once` starts over in a child that was forked before this function had returned.
    if (process_wide<OpenDescriptors>().handlers_inherited_) return;
    ::pthread_atfork([] { process_wide<OpenDescriptors>().mutex_.lock(); },
                     [] { process_wide<OpenDescriptors>().mutex_.unlock(); },
                     [] { process_wide<OpenDescriptors>().enter_child(); });
  }

  void enter_child() noexcept {
    for (auto& [fd, entry] : entries_) {
      if (entry.owners != 0 && entry.file == identify(fd)) ::close(fd);
      entry.owners = 0;
    }
    handlers_inherited_ = true;
    fork_counter.increment();
    mutex_.unlock();
  }

  pthread_once_t handlers_installed_ = PTHREAD_ONCE_INIT;
  bool handlers_inherited_ = false;
  std::mutex mutex_;
  std::map<int, Entry> entries_;
};

/// Keeps the standard numbers from a library that opens descriptors on threads of its own, at any time.
inline void occupy_standard_descriptors() {
  OpenDescriptors::instance().open([] {
    StandardDescriptorGuard{}.keep();
    return -1;
  });
}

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

/// Owns a descriptor, which no forked child keeps, and which is not 0, 1 or 2.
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
    // Another thread may close a standard number that the guard found open, as a resolver does its socket.
    return open_foreign([&] { return above_standard(create()); });
  }

  /// Does the same for a descriptor whose number another library keeps, so that it cannot be moved.
  template <class Create>
  static Fd open_foreign(Create create) {
    Fd made;
    made.fd_ = OpenDescriptors::instance().open([&] {
      const StandardDescriptorGuard guard;
      return create();
    });
    return made;
  }

  /// Works like `open` for a call that seldom gives a descriptor and must be quick. The descriptor may have a
  /// standard number for a moment, so it must be sealed against writing, or those numbers occupied.
  template <class Receive>
  static Fd receive(Receive receive_it) {
    Fd made;
    made.fd_ = OpenDescriptors::instance().open([&] { return above_standard(receive_it()); });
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

  /// Gives -1 in a forked child, where the number may name a file of the child's own.
  [[nodiscard]] int get() const noexcept { return fork_detector_.forked() ? -1 : fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }
  /// Gives false if the program may have closed the descriptor. It makes a system call.
  [[nodiscard]] bool intact() const { return OpenDescriptors::instance().intact(get()); }

 private:
  static int above_standard(int fd) noexcept {
    if (fd < 0 || fd > STDERR_FILENO) return fd;
    const int moved = ::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ::close(fd);
    return moved;
  }

  int fd_ = -1;
  ForkDetector fork_detector_;
};

}  // namespace headrace::detail
