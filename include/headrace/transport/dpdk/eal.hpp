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
#include <cstdio>
#include <exception>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/fd.hpp"
#include "headrace/core/options.hpp"
#include "headrace/transport/dpdk/host.hpp"

namespace headrace::detail::dpdk {

/// DPDK's runtime. It starts once in a process and never stops, since it could not start again. Any thread.
class Eal {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  /// DPDK's set-up calls are not thread-safe, so each is made under this lock.
  static Lock lock() { return Lock{state().mutex}; }

  /// Starts it, unless it runs already. Throws.
  static void require(const DpdkOptions& options) {
    State& self = state();
    // Before the lock, which the fork may have caught in another thread's hands.
    if (self.fork_detector.forked() && ::rte_lcore_count() != 0) {
      throw Error{Errc::forked,
                  "DPDK was started before this process was forked, and does not survive that; fork first"};
    }
    const Lock held = lock();
    if (self.fork_detector.forked()) self.fork_detector = {};
    const DeviceName device{options.device};
    if (device.pci) require_pci_device(device.name);
    if (self.failure) throw Error{self.failure.code, self.failure.reason};
    if (::rte_lcore_count() == 0) start(options, device);
    if (device.pci && self.own && options.eal.empty() && ::rte_eal_has_hugepages() == 0) {
      throw Error{Errc::bad_option, "an earlier node started DPDK without hugepages; make the node for " +
                                        device.name + " first"};
    }
  }

  /// An `Error` with what DPDK has logged since the last one.
  static Error failure(const std::string& doing, int number) {
    const std::lock_guard held{state().log_mutex};
    const std::string log = printable(trim(std::exchange(state().log, {})));
    return {system_code(number), doing + ": " + (log.empty() ? ::rte_strerror(number) : log)};
  }

  static void forget_log() {
    const std::lock_guard held{state().log_mutex};
    state().log.clear();
  }

  /// Gives this thread an lcore, and so a cache of mbufs. An application's own lcores are left to it.
  static void enrol_thread() noexcept {
    if (::rte_lcore_id() != LCORE_ID_ANY || !state().own) return;
    struct Enrolment {
      Enrolment() noexcept { ::rte_thread_register(); }
      Enrolment(const Enrolment&) = delete;
      Enrolment& operator=(const Enrolment&) = delete;
      ~Enrolment() {
        if (!state().fork_detector.forked()) ::rte_thread_unregister();
      }
    };
    thread_local const Enrolment enrolment;
  }

  /// Runs `work` where drivers handle their events, and so never beside one. It waits, and passes on a throw.
  template <class Work>
  static void on_event_thread(Work work) {
    struct Errand {
      Work& work;
      std::exception_ptr thrown;
      std::mutex mutex;
      std::condition_variable ended;
      bool done = false;
    } errand{work, {}, {}, {}};
    const auto run = [](void* given) {
      auto& self = *static_cast<Errand*>(given);
      try {
        self.work();
      } catch (...) {
        self.thrown = std::current_exception();
      }
      const std::lock_guard held{self.mutex};
      self.done = true;
      self.ended.notify_one();
    };
    std::unique_lock held{errand.mutex};
    if (const int status = ::rte_eal_alarm_set(1, run, &errand))
      throw failure("cannot set an alarm", -status);
    errand.ended.wait(held, [&] { return errand.done; });
    if (errand.thrown) std::rethrow_exception(errand.thrown);
  }

 private:
  struct State {
    ForkDetector fork_detector;
    std::recursive_mutex mutex;
    bool own = false;
    Failure failure;
    /// The EAL keeps pointers into them.
    std::vector<std::string> arguments;
    std::mutex log_mutex;
    std::string log;
  };

  static State& state() {
    // Never destroyed, since DPDK's thread outlives all statics.
    static auto* const only = new State;
    return *only;
  }

  static ssize_t write_log(void* /*cookie*/, const char* text, std::size_t size) {
    const std::lock_guard held{state().log_mutex};
    std::string& log = state().log;
    log.append(text, size);
    std::replace(log.begin(), log.end(), '\n', ' ');
    log.erase(0, log.size() - std::min<std::size_t>(log.size(), 400));
    return static_cast<ssize_t>(size);
  }

  static std::vector<std::string> own_arguments(const DeviceName& device, const cpu_set_t& allowed) {
    std::size_t core = 0;
    while (core + 1 < CPU_SETSIZE && !CPU_ISSET(core, &allowed)) ++core;
    std::vector<std::string> words{"--lcores=0@" + std::to_string(core), "--no-telemetry"};
    if (device.pci) {
      require_hugepages(128 * mib);
      words.insert(words.end(), {"--in-memory", "-a", device.text()});
    } else {
      // Only what is touched takes memory.
      words.insert(words.end(), {"--no-huge", "-m", "1024", "--no-shconf", "--no-pci", "--iova-mode=va"});
    }
    return words;
  }

  static void start(const DpdkOptions& options, const DeviceName& device) {
    State& self = state();
    cpu_set_t allowed{};
    ::sched_getaffinity(0, sizeof allowed, &allowed);
    std::vector<std::string>& words = self.arguments =
        options.eal.empty() ? own_arguments(device, allowed) : options.eal;
    if (std::none_of(words.begin(), words.end(),
                     [](const auto& word) { return word.starts_with("--log-level"); })) {
      words.insert(words.begin(), "--log-level=error");
      ::rte_openlog_stream(::fopencookie(nullptr, "w", {nullptr, &write_log, nullptr, nullptr}));
    }
    words.insert(words.begin(), "headrace");
    std::vector<char*> pointers;
    pointers.reserve(words.size() + 1);
    for (std::string& word : words) pointers.push_back(word.data());
    pointers.push_back(nullptr);

    self.own = true;
    const int status = ::rte_eal_init(static_cast<int>(words.size()), pointers.data());
    const int number = rte_errno;
    // It pins the calling thread.
    ::sched_setaffinity(0, sizeof allowed, &allowed);
    if (status >= 0) return;
    self.failure = Failure{failure("cannot start DPDK", number)};
    if (!options.eal.empty()) self.failure.reason += "; check Options::dpdk.eal, and its hugepages";
    throw Error{self.failure.code, self.failure.reason};
  }
};

}  // namespace headrace::detail::dpdk
