#pragma once

#include <cstdint>

#include "headrace/channel/progress/op.hpp"
#include "headrace/core/id_map.hpp"

namespace headrace::detail {

struct DirectGrant;

/// Describes memory that is open to one channel's peer, or to all of a node's. Its `Window` owns it. A
/// direct window of a node sits in that node's list, for the channels that open later.
struct WindowImpl : Hook<> {
  /// It is random, so that a token of another channel, or of an earlier process, finds nothing.
  std::uint64_t key = 0;
  Segments memory;
  bool readable = false;
  bool writable = false;
  /// Peers find the window in this table, of a channel or of the node. It is null once access has ended.
  IdMap<WindowImpl>* table = nullptr;
  /// This holds the ops that are serving reads and writes.
  List<Op, Tracked> users;
  /// A direct window has one of these for each channel whose peer may use it.
  List<DirectGrant> grants;

  void open_in(IdMap<WindowImpl>& windows) {
    windows.insert(key, this);
    table = &windows;
  }

  /// Reads and writes that come to be served find the window stale. Those in progress go on.
  void close() noexcept {
    if (table != nullptr) table->erase(key);
    table = nullptr;
    unlink();
  }

  /// It is null if the outcome of every read and write is known.
  [[nodiscard]] Op* running_user() const noexcept {
    Op* user = users.front();
    while (user != nullptr && user->settled()) user = users.next(*user);
    return user;
  }
};

}  // namespace headrace::detail
