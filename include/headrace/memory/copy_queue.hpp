#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/memory/device.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

/// Runs batches of copies on the GPUs' copy engines. They end in the order that they were started. One
/// batch may touch several devices. The calls throw when a GPU fails; the destructor waits for all copies.
class CopyQueue {
 public:
  /// Fills `to`, from `offset` on. `from` is host memory, unless all of `to` is device memory.
  void scatter(const Segments& to, std::uint64_t offset, ConstBytes from) {
    for (std::size_t done = 0; done < from.size();) {
      const Piece piece = to.at(offset + done, from.size() - done);
      if (Device* const device = piece.device()) {
        stream_of(*device).copy(piece.data, &from[done], piece.size);
      } else {
        copy_bytes(piece.data, &from[done], piece.size);
      }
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
      CopyStream* const stream = marks_.front();
      if (stream == nullptr) {
        marks_.pop();
        return true;
      }
      if (!stream->take_mark()) return false;
      marks_.pop();
    }
    return false;
  }

  void wait() {
    for (const DeviceStream& entry : streams_) entry.stream->wait();
  }

 private:
  struct DeviceStream {
    std::shared_ptr<Device> device;
    std::unique_ptr<CopyStream> stream;
    /// The batch that is being started has copies in this stream.
    bool in_batch = false;
  };

  CopyStream& stream_of(Device& device) {
    auto found = std::find_if(streams_.begin(), streams_.end(),
                              [&](const DeviceStream& entry) { return entry.device.get() == &device; });
    if (found == streams_.end())
      found = streams_.insert(found, {device.shared_from_this(), device.open_stream(), false});
    found->in_batch = true;
    return *found->stream;
  }

  void end_batch() {
    for (DeviceStream& entry : streams_) {
      if (!entry.in_batch) continue;
      entry.in_batch = false;
      entry.stream->mark();
      marks_.push(entry.stream.get());
    }
    marks_.push(nullptr);
  }

  std::vector<DeviceStream> streams_;
  /// This lists the streams whose marks are awaited, with a null after each batch.
  Fifo<CopyStream*> marks_;
};

/// Copies to or from a piece, and returns when the bytes are there.
inline void copy_now(const Piece& piece, std::byte* to, const std::byte* from) {
  if (Device* const device = piece.device()) {
    device->copy_now(to, from, piece.size);
  } else {
    copy_bytes(to, from, piece.size);
  }
}

/// These two serve payload that is too short for a pipeline. They return when the bytes are there, or throw.
inline void scatter_now(const Segments& to, ConstBytes from) {
  for (std::size_t done = 0; done < from.size();) {
    const Piece piece = to.at(done, from.size() - done);
    copy_now(piece, piece.data, &from[done]);
    done += piece.size;
  }
}

inline void gather_now(const Segments& from, std::byte* to) {
  for (std::size_t done = 0; done < from.size();) {
    const Piece piece = from.at(done, from.size());
    copy_now(piece, to + done, piece.data);
    done += piece.size;
  }
}

}  // namespace headrace::detail
