#pragma once

#include "headrace/channel/progress/op.hpp"

namespace headrace::detail {

/// Lets an engine move part of a large message on other channels. The message is matched as usual, and its
/// `grant` says in how many parts it is to come. The splitter then shortens the op's `size` to the first
/// part, which is all that this channel moves, and moves the others itself. The node calls it from inside
/// its own calls, so it must not call the node.
class MessageSplitter {
 public:
  /// A receive has matched an announced message. It gives the number of parts, at most 255.
  virtual unsigned on_matched(Op& transfer) noexcept = 0;

  /// The peer has granted a send in more than one part. It gives false if there cannot be so many.
  virtual bool on_granted(Op& transfer, unsigned count) = 0;

  /// The peer has withdrawn the message that a receive had matched, and sends none of its parts.
  virtual void on_withdrawn(Op& transfer) noexcept = 0;

 protected:
  ~MessageSplitter() = default;
};

}  // namespace headrace::detail
