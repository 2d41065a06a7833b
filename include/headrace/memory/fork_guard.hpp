#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <mutex>

#include "headrace/core/bytes.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/process.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/region.hpp"

// A forked child gets its own view of private memory, but goes on seeing all that is written to shared
// memory. A `ForkWitness` tells the parent when it must stop writing there, and a `ForkSnapshot` serves where
// the parent cannot spare the memory.
namespace headrace::detail {

class ForkSnapshot;

/// Counts the process's forks, and takes its snapshots at each.
class ForkHooks {
 public:
  static constexpr const char* process_key = "ForkHooks 1";

  /// The first call in the process installs the fork handlers.
  static ForkHooks& instance() {
    auto& only = process_wide<ForkHooks>();
    ::pthread_once(&only.handlers_installed_, &install_fork_handlers);
    return only;
  }

 private:
  friend class ForkWitness;
  friend ForkSnapshot;

  static void install_fork_handlers() {
    // `pthread_once` starts over in a child that was forked before this function had returned.
    if (process_wide<ForkHooks>().begun_ != 0) return;
    ::pthread_atfork([] { process_wide<ForkHooks>().prepare(); },
                     [] { process_wide<ForkHooks>().resume_parent(); },
                     [] { process_wide<ForkHooks>().enter_child(); });
  }

  void prepare() noexcept;
  void resume_parent() noexcept;
  void enter_child() noexcept;

  pthread_once_t handlers_installed_ = PTHREAD_ONCE_INIT;
  std::atomic<std::uint64_t> begun_{0};
  std::atomic<std::uint64_t> ended_{0};
  /// A fork holds this from start to end.
  std::mutex mutex_;
  List<ForkSnapshot> snapshots_;
};

/// Tells whether any thread has forked, or been forking, since this was made.
class ForkWitness {
 public:
  [[nodiscard]] bool saw_fork() const { return ForkHooks::instance().begun_ != ended_; }

 private:
  std::uint64_t ended_ = ForkHooks::instance().ended_;
};

/// While this lives, each forked child gets a private copy of these bytes of a shared region, at the same
/// address. Nothing may write them during a fork. Any thread may destroy it.
class ForkSnapshot : public Hook<> {
 public:
  ForkSnapshot(const Region& region, Bytes bytes)
      : bytes_{bytes}, pages_{pages_of(bytes, region.file_page_size())} {
    const std::lock_guard lock{hooks_.mutex_};
    hooks_.snapshots_.push_back(*this);
  }

  ~ForkSnapshot() {
    const std::lock_guard lock{hooks_.mutex_};
    unlink();
  }

 private:
  friend ForkHooks;

  [[nodiscard]] std::size_t offset_of(Bytes part) const noexcept {
    return static_cast<std::size_t>(part.data() - pages_.data());
  }

  void take() noexcept {
    copy_ = Mapping::map(pages_.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!copy_) return;
    ::madvise(copy_.data(), pages_.size(), MADV_HUGEPAGE);
    copy_part(bytes_);
  }

  void copy_part(Bytes part) noexcept {
    copy_bytes(copy_.data() + offset_of(part), part.data(), part.size());
  }

  /// This runs in the child. Gives false if there was no memory for a copy.
  bool install() noexcept {
    if (!copy_) return false;
    // The rest of the pages may hold another snapshot's bytes. A driver may have kept them from the child.
    for (const Bytes rest :
         {pages_.first(offset_of(bytes_)), pages_.subspan(offset_of(bytes_) + bytes_.size())}) {
      const Bytes pages = pages_of(rest);
      if (::msync(pages.data(), pages.size(), MS_ASYNC) == 0) copy_part(rest);
    }
    return copy_.move_over(pages_.data());
  }

  ForkHooks& hooks_ = ForkHooks::instance();
  Bytes bytes_;
  Bytes pages_;
  /// This exists only during a fork.
  Mapping copy_;
};

inline void ForkHooks::prepare() noexcept {
  mutex_.lock();
  ++begun_;
  snapshots_.for_each([](ForkSnapshot& snapshot) { snapshot.take(); });
}

inline void ForkHooks::resume_parent() noexcept {
  snapshots_.for_each([](ForkSnapshot& snapshot) { snapshot.copy_ = {}; });
  ++ended_;
  mutex_.unlock();
}

inline void ForkHooks::enter_child() noexcept {
  // The memory is private from now on, so the child's own forks need no snapshot of it.
  snapshots_.for_each([](ForkSnapshot& snapshot) {
    if (snapshot.install()) snapshot.unlink();
  });
  // A fault is better than wrong bytes. This comes last, since `install` reads pages that snapshots share.
  while (const ForkSnapshot* const failed = snapshots_.pop_front())
    ::mprotect(failed->pages_.data(), failed->pages_.size(), PROT_NONE);
  ++ended_;
  mutex_.unlock();
}

}  // namespace headrace::detail
