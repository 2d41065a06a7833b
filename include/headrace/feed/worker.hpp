#pragma once

#include <concepts>
#include <string_view>

#include "headrace/feed/any_worker.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/feed/calls.hpp"
#endif

namespace headrace::feed {

/// Makes batches for any number of trainers, and keeps no state of theirs.
template <std::derived_from<AnyNode> Node>
class Worker : public AnyWorker {
 public:
  /// Makes its node from `options.node`, and throws as the node and `AnyWorker` do.
  Worker(std::string_view addresses, const WorkerOptions& options)
      : AnyWorker{Node{detail::feed::for_progress_thread(options.node)}, addresses, options} {}
};

}  // namespace headrace::feed
