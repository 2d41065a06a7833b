#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/channel/progress/any_driver.hpp"
#include "headrace/channel/progress/op.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// Keeps the closed rails whose sources the kernel or a device may still read, and holds the ops that own
/// those sources. Both may outlive their channel.
class DrainingRails {
 public:
  [[nodiscard]] bool empty() const noexcept { return entries_.empty(); }

  /// Tells whether an op of this channel is held.
  [[nodiscard]] bool holds_any_of(const ChannelImpl* channel) const noexcept {
    return std::any_of(entries_.begin(), entries_.end(),
                       [&](const Entry& entry) { return entry.ops.front()->channel == channel; });
  }

  /// `posted` has the rail's chunks that are not over, of which there must be some.
  void add(std::unique_ptr<AnyRail> rail, Fifo<Chunk>& posted) {
    Entry& entry = entries_.emplace_back(Entry{std::move(rail), {}});
    for (std::size_t index = 0; index < posted.size(); ++index) {
      entry.ops.push_back(posted[index].op);
      ++entry.ops.back()->holds;
    }
  }

  /// Destroys the rails that have drained, and passes to `on_free` each op that no other holds.
  template <class OnFree>
  void collect(OnFree on_free) {
    for (Entry& entry : entries_) {
      if (entry.rail->holds_sources()) continue;
      entry.rail.reset();
      for (Op* const op : entry.ops) {
        --op->holds;
        if (op->holds == 0) on_free(*op);
      }
    }
    std::erase_if(entries_, [](const Entry& entry) { return !entry.rail; });
  }

 private:
  struct Entry {
    std::unique_ptr<AnyRail> rail;
    /// An op is here once for each of its chunks.
    std::vector<Op*> ops;
  };

  std::vector<Entry> entries_;
};

}  // namespace headrace::detail
