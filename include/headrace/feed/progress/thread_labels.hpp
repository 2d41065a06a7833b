#pragma once

#include <unistd.h>

#include <mutex>
#include <set>
#include <string_view>

#include "headrace/trace/tracer.hpp"

namespace headrace::detail::feed {

/// Names the rows of the user's threads in a trace, once each. Any thread may use it.
class ThreadLabels {
 public:
  void label_once(Tracer& tracer, std::string_view name) {
    const std::lock_guard lock{mutex_};
    const bool is_new = labelled_.insert(::gettid()).second;
    if (is_new) tracer.name_thread(name);
  }

 private:
  std::mutex mutex_;
  std::set<pid_t> labelled_;
};

}  // namespace headrace::detail::feed
