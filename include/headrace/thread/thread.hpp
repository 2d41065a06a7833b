#pragma once

#include <pthread.h>

#include <csignal>
#include <cstddef>
#include <exception>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/mapping.hpp"

namespace headrace::detail {

/// Owns a thread of the library's, which must be joined or detached. It takes none of the application's
/// signals. Unlike a `std::thread`, its stack does not follow `ulimit -s`, which may be too small to run on
/// or too large to map.
class Thread {
 public:
  static constexpr std::size_t default_stack = 8 * mib;

  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { HEADRACE_ASSERT(!handle_, "a thread is joined or detached"); }

  /// `body` must not throw. This throws an error that names the limit which is in the way.
  template <class Body>
  void start(Body body, std::size_t stack = default_stack) {
    struct Launch {
      Body body;
      Mapping reserve;
    };
    auto owned = std::make_unique<Launch>(Launch{std::move(body), Mapping::anonymous(64 * kib)});
    const auto run = [](void* argument) -> void* {
      const std::unique_ptr<Launch> taken{static_cast<Launch*>(argument)};
      // In a loaded module, a thread's first exception allocates thread-local data, and the process ends if
      // that fails. So it is allocated now, in room that was kept for it.
      taken->reserve = {};
      [[maybe_unused]] const volatile int exceptions = std::uncaught_exceptions();
      taken->body();
      return nullptr;
    };
    create(run, owned.get(), stack);
    static_cast<void>(owned.release());  // NOLINT(bugprone-unused-return-value)
  }

  void join() noexcept { ::pthread_join(*std::exchange(handle_, std::nullopt), nullptr); }
  void detach() noexcept { ::pthread_detach(*std::exchange(handle_, std::nullopt)); }

 private:
  void create(void* (*run)(void*), void* argument, std::size_t stack) {
    sigset_t blocked;
    ::sigfillset(&blocked);
    // A fault must still reach the application's handler.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&blocked, fault);
    pthread_attr_t attributes;
    ::pthread_attr_init(&attributes);
    ::pthread_attr_setstacksize(&attributes, stack);
    sigset_t before;
    ::pthread_sigmask(SIG_BLOCK, &blocked, &before);
    pthread_t handle{};
    int error = ::pthread_create(&handle, &attributes, run, argument);
    // A program's thread-local variables come out of the stack, and may not fit.
    if (error == EINVAL) error = ::pthread_create(&handle, nullptr, run, argument);
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    ::pthread_attr_destroy(&attributes);
    if (error != 0) throw start_failure(error, stack);
    handle_ = handle;
  }

  static Error start_failure(int error, std::size_t stack) {
    if (error != EAGAIN) return system_failure("cannot start a thread", error);
    std::string cause = passed_memory_limit(stack);
    if (cause.empty()) cause = "there are too many; raise `ulimit -u`, or the container's limit on processes";
    return {system_code(error), "cannot start a thread: " + cause};
  }

  std::optional<pthread_t> handle_;
};

}  // namespace headrace::detail
