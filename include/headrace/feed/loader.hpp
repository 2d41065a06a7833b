#pragma once

#include <concepts>
#include <string>
#include <utility>
#include <vector>

#include "headrace/feed/any_loader.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/feed/calls.hpp"
#endif

namespace headrace::feed {

/// Pulls one rank's batches from any number of workers.
template <std::derived_from<AnyNode> Node>
class Loader : public AnyLoader {
 public:
  /// Makes its node from `options.node`, and throws as the node and `AnyLoader` do.
  explicit Loader(const std::vector<std::string>& workers, LoaderOptions options = {})
      : AnyLoader{Node{detail::feed::for_progress_thread(options.node)}, workers, std::move(options)} {}
};

}  // namespace headrace::feed
