#pragma once

#include <rte_alarm.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/fd.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/process.hpp"
#include "headrace/transport/dpdk/host_checks.hpp"

namespace headrace::detail::dpdk {

/// Returns the `T` that is shared by all the modules that use this copy of DPDK. A module that links DPDK
/// statically has an EAL of its own, so the key includes that copy's address. `T::process_key` is as
/// `process_wide` describes it. The object is never destroyed, since DPDK's thread outlives all statics.
template <class T>
[[gnu::visibility("hidden")]] T& eal_wide() {
  static const auto* const key = new std::string{
      std::string{T::process_key} + " " + std::to_string(reinterpret_cast<std::uintptr_t>(&::rte_eal_init))};
  static T& object = find_or_make_shared<T>(key->c_str());
  return object;
}

/// Manages DPDK's runtime, which starts once in a process and never stops, since it could not start again.
/// Any thread may use it.
class Eal {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  /// DPDK's set-up calls are not thread-safe, so each is made under this lock.
  static Lock lock() { return Lock{state().mutex}; }

  /// Starts the EAL, unless it runs already. Throws on failure.
  static void ensure_started(const DpdkOptions& options) {
    State& self = state();
    // This is checked before locking, since another thread may have held the lock at the fork.
    if (self.fork_detector.forked() && ::rte_lcore_count() != 0) {
      throw Error{Errc::forked,
                  "DPDK was started before this process was forked, and does not survive that; fork first"};
    }
    const Lock guard = lock();
    if (self.fork_detector.forked()) self.fork_detector = {};
    occupy_standard_descriptors();
    const DeviceName device{options.device};
    if (device.pci) {
      require_pci_device(device.name);
    } else {
      require_unused_sub_function(device.name);
    }
    if (self.failure) throw Error{self.failure.code, self.failure.reason};
    if (::rte_lcore_count() == 0) start(options, device);
    if (device.pci && self.started_by_library && options.eal.empty() && ::rte_eal_has_hugepages() == 0) {
      throw Error{Errc::bad_option, "an earlier node started DPDK without hugepages; make the node for " +
                                        device.name + " first"};
    }
  }

  /// Returns an `Error` with what DPDK has logged since the last one.
  static Error failure(const std::string& doing, int error) {
    const std::lock_guard guard{state().log_mutex};
    const std::string log = printable(trim(state().log));
    state().log.clear();
    return {system_code(error), doing + ": " + (log.empty() ? ::rte_strerror(error) : log)};
  }

  static void clear_log() {
    const std::lock_guard guard{state().log_mutex};
    state().log.clear();
  }

  /// Gives this thread an lcore, and so a cache of mbufs. If the application started the EAL, that is left to
  /// it.
  static void register_thread() noexcept {
    if (::rte_lcore_id() != LCORE_ID_ANY || !state().started_by_library) return;
    struct ThreadRegistration {
      ThreadRegistration() noexcept { ::rte_thread_register(); }
      ThreadRegistration(const ThreadRegistration&) = delete;
      ThreadRegistration& operator=(const ThreadRegistration&) = delete;
      ~ThreadRegistration() {
        if (!state().fork_detector.forked()) ::rte_thread_unregister();
      }
    };
    // Each module has its own, but once one has registered the thread, the others return above.
    thread_local const ThreadRegistration registration;
  }

  /// Runs `work` on the thread where drivers handle their events, so that it never runs beside a handler. It
  /// waits for the work to end, and rethrows what that throws.
  template <class Work>
  static void run_on_event_thread(Work work) {
    struct Job {
      Work& work;
      std::exception_ptr thrown;
      std::mutex mutex;
      std::condition_variable ended;
      bool done = false;
    } job{work, {}, {}, {}};
    const auto run = [](void* argument) {
      auto& self = *static_cast<Job*>(argument);
      try {
        self.work();
      } catch (...) {
        self.thrown = std::current_exception();
      }
      const std::lock_guard guard{self.mutex};
      self.done = true;
      self.ended.notify_one();
    };
    std::unique_lock guard{job.mutex};
    if (const int status = ::rte_eal_alarm_set(1, run, &job)) throw failure("cannot set an alarm", -status);
    job.ended.wait(guard, [&] { return job.done; });
    if (job.thrown) std::rethrow_exception(job.thrown);
  }

 private:
  struct State {
    static constexpr const char* process_key = "dpdk::Eal 1";

    ForkDetector fork_detector;
    std::recursive_mutex mutex;
    bool started_by_library = false;
    Failure failure;
    /// The EAL keeps pointers into them.
    std::vector<std::string> arguments;
    std::mutex log_mutex;
    std::string log;
  };

  static State& state() { return eal_wide<State>(); }

  static ssize_t write_log(void* /*cookie*/, const char* text, std::size_t size) {
    const std::lock_guard guard{state().log_mutex};
    std::string& log = state().log;
    log.append(text, size);
    std::replace(log.begin(), log.end(), '\n', ' ');
    log.erase(0, log.size() - std::min<std::size_t>(log.size(), 400));
    return static_cast<ssize_t>(size);
  }

  static std::vector<std::string> default_arguments(const DeviceName& device, const cpu_set_t& allowed) {
    std::size_t core = 0;
    while (core + 1 < CPU_SETSIZE && !CPU_ISSET(core, &allowed)) ++core;
    std::vector<std::string> arguments{"--lcores=0@" + std::to_string(core), "--no-telemetry"};
    if (device.pci) {
      require_hugepages(128 * mib);
      arguments.insert(arguments.end(), {"--in-memory", "-a", device.text()});
    } else {
      // Only what is touched takes memory.
      arguments.insert(arguments.end(),
                       {"--no-huge", "-m", "1024", "--no-shconf", "--no-pci", "--iova-mode=va"});
    }
    return arguments;
  }

  static void start(const DpdkOptions& options, const DeviceName& device) {
    State& self = state();
    cpu_set_t allowed{};
    ::sched_getaffinity(0, sizeof allowed, &allowed);
    self.arguments = options.eal.empty() ? default_arguments(device, allowed) : options.eal;
    std::vector<std::string>& arguments = self.arguments;
    if (std::none_of(arguments.begin(), arguments.end(),
                     [](const auto& argument) { return argument.starts_with("--log-level"); })) {
      arguments.insert(arguments.begin(), "--log-level=error");
      ::rte_openlog_stream(::fopencookie(nullptr, "w", {nullptr, &write_log, nullptr, nullptr}));
    }
    arguments.insert(arguments.begin(), "headrace");
    std::vector<char*> pointers;
    pointers.reserve(arguments.size() + 1);
    for (std::string& argument : arguments) pointers.push_back(argument.data());
    pointers.push_back(nullptr);

    self.started_by_library = true;
    const int status = ::rte_eal_init(static_cast<int>(arguments.size()), pointers.data());
    const int error = rte_errno;
    // `rte_eal_init` has pinned the calling thread, so its affinity is restored.
    ::sched_setaffinity(0, sizeof allowed, &allowed);
    if (status >= 0) return;
    self.failure = Failure{failure("cannot start DPDK", error)};
    if (!options.eal.empty()) self.failure.reason += "; check Options::dpdk.eal, and its hugepages";
    throw Error{self.failure.code, self.failure.reason};
  }
};

}  // namespace headrace::detail::dpdk
