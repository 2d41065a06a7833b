// The workers and loaders that a command asks for.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include <headrace/feed.hpp>

#include "../common/link.hpp"
#include "command.hpp"
#include "process.hpp"

namespace bench::feed {

/// A worker that has not done what it should in this time fails the run.
inline constexpr std::chrono::seconds patience{10};

using Make = std::function<void(hr::feed::BatchId, hr::feed::BatchWriter&)>;

/// Worker processes that listen on loopback, each with one thread that makes batches.
struct Workers {
  Workers(const Command& command, std::size_t count, const hr::feed::WorkerOptions& options,
          const Make& make);

  std::deque<Process> processes;
  std::vector<std::string> addresses;
};

/// The command's flags override `options`. It returns once every worker has answered.
hr::feed::AnyLoader connect_loader(const Command& command, const Workers& workers,
                                   hr::feed::LoaderOptions options = {});

/// Of the bytes that the workers have delivered.
double lent_share(const hr::feed::LoaderStats& stats);

}  // namespace bench::feed
