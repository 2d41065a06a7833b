// The measurements of `./dev bench transfer` that `throughput` cannot make. Both ends are in this process.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "../common/link.hpp"
#include "../common/settings.hpp"

namespace bench::transfer {

struct Trial {
  std::string transport;
  /// Which form of the trial to run. Each trial lists its own.
  std::string variant;
  std::size_t count;
  Seconds duration;

  hr::AnyNode make_node(const hr::Options& options = {}) const {
    Settings settings;
    settings.transport = transport;
    settings.options = options;
    return bench::make_node(settings);
  }

  /// Throws unless `variant` is one of these.
  void require_variant(std::initializer_list<std::string_view> known) const {
    if (std::ranges::find(known, variant) == known.end())
      throw std::invalid_argument("this trial has no variant " + variant);
  }
};

using Figures = std::vector<std::pair<std::string, double>>;

/// CPU time and peak memory for each piece, in lists of `count` pieces that `write` or `read`.
Figures measure_pieces(const Trial& trial);

/// CPU time for each completion among `count` outstanding receives, of which the `oldest`, the `newest`
/// or a `random` one ends next, with 8 B. In `empty` the oldest ends, with no bytes.
Figures measure_completions(const Trial& trial);

/// The rate at which `count` threads send 64 KiB, through an `engine` or a node behind a `mutex`.
Figures measure_posters(const Trial& trial);

/// The CPU time and the bytes of each of `count` progress threads at each end, which `write` or `read`.
Figures measure_shares(const Trial& trial);

inline void require_success(const hr::Result& result) {
  if (result.error) throw std::system_error{result.error};
}

/// Untouched pages would fault inside the measurement.
hr::Buffer touched_buffer(auto& host, std::size_t size) {
  hr::Buffer buffer = host.allocate(size);
  std::ranges::fill(buffer.bytes(), std::byte{0x5a});
  return buffer;
}

}  // namespace bench::transfer
