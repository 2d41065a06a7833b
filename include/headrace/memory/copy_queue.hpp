#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/memory/device.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

/// Batches of copies that run on the GPUs' copy engines, and end in the order that they were started. One
/// batch may touch several devices. The calls throw when a GPU fails; the destructor waits for all copies.
class CopyQueue {
 public:
  /// Fills `to`, from `offset` on. `from` is host memory, unless all of `to` is device memory.
  void scatter(const Segments& to, std::uint64_t offset, ConstBytes from) {
    for (std::size_t done = 0; done < from.size();) {
      const Piece piece = to.at(offset + done, from.size() - done);
      piece.device() != nullptr ? stream_of(*piece.device()).copy(piece.data, &from[done], piece.size)
                                : copy_bytes(piece.data, &from[done], piece.size);
      done += piece.size;
    }
    end_batch();
  }

  /// Fills host memory from one piece.
  void gather(const Piece& from, std::byte* to) {
    stream_of(*from.device()).copy(to, from.data, from.size);
    end_batch();
  }

  /// Takes the oldest batch, if it has ended.
  bool take() {
    while (!marks_.empty()) {
      if (marks_.front() != nullptr && !marks_.front()->take_mark()) return false;
      if (marks_.pop() == nullptr) return true;
    }
    return false;
  }

  void wait() {
    for (const OnDevice& entry : streams_) entry.stream->wait();
  }

 private:
  struct OnDevice {
    std::shared_ptr<Device> device;
    std::unique_ptr<CopyStream> stream;
    /// By the batch that is being started.
    bool used = false;
  };

  CopyStream& stream_of(Device& device) {
    auto found = std::find_if(streams_.begin(), streams_.end(),
                              [&](const OnDevice& entry) { return entry.device.get() == &device; });
    if (found == streams_.end())
      found = streams_.insert(found, {device.shared_from_this(), device.open_stream(), false});
    found->used = true;
    return *found->stream;
  }

  void end_batch() {
    for (OnDevice& entry : streams_) {
      if (!std::exchange(entry.used, false)) continue;
      entry.stream->mark();
      marks_.push(entry.stream.get());
    }
    marks_.push(nullptr);
  }

  std::vector<OnDevice> streams_;
  /// The streams whose marks are awaited, with a null after each batch.
  Fifo<CopyStream*> marks_;
};

/// For payload too short to be worth a pipeline: these return when the bytes are there, or throw.
inline void scatter_now(const Segments& to, ConstBytes from) {
  for (std::size_t done = 0; done < from.size();) {
    const Piece piece = to.at(done, from.size() - done);
    piece.device() != nullptr ? piece.device()->copy_now(piece.data, &from[done], piece.size)
                              : copy_bytes(piece.data, &from[done], piece.size);
    done += piece.size;
  }
}

inline void gather_now(const Segments& from, std::byte* to) {
  for (std::size_t done = 0; done < from.size();) {
    const Piece piece = from.at(done, from.size());
    piece.device() != nullptr ? piece.device()->copy_now(to + done, piece.data, piece.size)
                              : copy_bytes(to + done, piece.data, piece.size);
    done += piece.size;
  }
}

}  // namespace headrace::detail
