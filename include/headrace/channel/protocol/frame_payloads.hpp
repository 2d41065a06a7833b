#pragma once

#include <cstddef>

#include "headrace/channel/gpu/frame_downloads.hpp"
#include "headrace/channel/protocol/transfers.hpp"

namespace headrace::detail {

/// Gathers the payload of a small send or write, from wherever it lies, into the body of its frame.
class FramePayloads {
 public:
  FramePayloads(ChannelTasks& tasks, Transfers& transfers, GpuAccess& gpu) noexcept
      : transfers_{transfers}, downloads_{tasks, gpu} {}

  /// It gives false while the op, which is the first in its list, waits for a GPU to copy its payload. The
  /// rest is as for `FrameDownloads::fetch`.
  bool is_ready(const Op& op, const List<Op, Queued>& backlog, const Op* end, std::size_t limit) {
    return !FrameDownloads::is_needed(op, limit) || downloads_.fetch(backlog, end, limit);
  }

  /// Gives the op's payload as one run of host memory, behind `prefix`.
  ConstBytes pack(const Op& op, ConstBytes prefix) {
    if (op.size == 0) return prefix;
    const Piece first = op.memory.at(0, op.size);
    const ConstBytes start =
        op.memory.on_device() ? downloads_.payload_of(op) : ConstBytes{first.data, first.size};
    if (prefix.empty() && start.size() == op.size) return start;
    std::byte* const run = scratch_.reserve(prefix.size() + op.size);
    copy_bytes(run, prefix.data(), prefix.size());
    if (start.size() == op.size) {
      copy_bytes(run + prefix.size(), start.data(), op.size);
    } else {
      op.memory.gather(run + prefix.size());
    }
    return {run, prefix.size() + op.size};
  }

  /// Counts a payload once its frame has gone, however often a full rail had it packed.
  void count(const Op& op, ConstBytes body) {
    if (op.size != 0 && body.data() != op.memory.at(0, op.size).data) transfers_.bytes_staged += op.size;
    transfers_.count_framed(op);
  }

  // These two do as those of `FrameDownloads`.

  void release(const Op& op) { downloads_.release(op); }
  void close() noexcept { downloads_.close(); }

 private:
  Transfers& transfers_;
  FrameDownloads downloads_;
  ByteQueue scratch_;
};

}  // namespace headrace::detail
