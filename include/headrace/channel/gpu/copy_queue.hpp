#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/channel/gpu/gpu_access.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// Runs copies on the GPUs' copy engines. Each `scatter` or `gather` is one entry, which may touch several
/// devices, and entries end in order. They start in batches, so that many small ones share a driver call and
/// an event. The calls throw when a GPU fails; the destructor waits for the copies that have started.
class CopyQueue {
 public:
  /// A batch starts once it has `batch_bytes`, or else at the next `take`.
  CopyQueue(GpuAccess& gpu, std::size_t batch_bytes) noexcept : gpu_{gpu}, batch_bytes_{batch_bytes} {}

  /// Fills `to`, from `offset` on. `from` is host memory, unless all of `to` is device memory. `allocation`
  /// tells apart the allocations that sources lie in, if there are several.
  void scatter(const Segments& to, std::uint64_t offset, ConstBytes from, const void* allocation = nullptr) {
    for (std::size_t done = 0; done < from.size();) {
      const Piece piece = to.at(offset + done, from.size() - done);
      add(piece, piece.data, &from[done], allocation);
      done += piece.size;
    }
    end_entry(from.size());
  }

  /// Fills host memory with `from`, from `offset` on.
  void gather(const Segments& from, std::uint64_t offset, Bytes to) {
    for (std::size_t done = 0; done < to.size();) {
      const Piece piece = from.at(offset + done, to.size() - done);
      add(piece, &to[done], piece.data, nullptr);
      done += piece.size;
    }
    end_entry(to.size());
  }

  /// Takes the oldest entry, if it has ended.
  bool take() {
    start_batch();
    while (ended_entries_ == 0) {
      if (running_.empty()) return false;
      if (running_.front().stream != nullptr && !running_.front().stream->take_batch()) return false;
      ended_entries_ = running_.pop().entries;
    }
    --ended_entries_;
    return true;
  }

  /// Blocks until every entry can be taken.
  void wait() {
    start_batch();
    for (const DeviceStream& entry : streams_) entry.stream->wait();
  }

 private:
  struct DeviceStream {
    std::shared_ptr<Device> device;
    std::unique_ptr<CopyStream> stream;
    /// These copies belong to the next batch. The last is between these two allocations.
    std::vector<Copy> copies;
    std::pair<const Region*, const void*> allocations;
  };

  /// A batch has one of these for each of its streams, and then one with no stream that counts its entries.
  struct Running {
    CopyStream* stream = nullptr;
    std::size_t entries = 0;
  };

  /// One side of the copy is `piece`, and the other lies in `allocation`.
  void add(const Piece& piece, std::byte* to, const std::byte* from, const void* allocation) {
    if (piece.device() == nullptr) return copy_bytes(to, from, piece.size);
    DeviceStream& entry = stream_of(*piece.device());
    const std::pair<const Region*, const void*> allocations{piece.region(), allocation};
    entry.copies.push_back({to, from, piece.size, allocations == entry.allocations});
    entry.allocations = allocations;
  }

  DeviceStream& stream_of(Device& device) {
    const auto found = std::find_if(streams_.begin(), streams_.end(),
                                    [&](const DeviceStream& entry) { return entry.device.get() == &device; });
    if (found != streams_.end()) return *found;
    streams_.push_back({device.shared_from_this(), device.open_stream(), {}, {}});
    return streams_.back();
  }

  void end_entry(std::size_t bytes) {
    ++unstarted_entries_;
    unstarted_bytes_ += bytes;
    if (unstarted_bytes_ >= batch_bytes_) start_batch();
  }

  void start_batch() {
    if (unstarted_entries_ == 0) return;
    for (DeviceStream& entry : streams_) {
      if (entry.copies.empty()) continue;
      entry.stream->start_batch(entry.copies);
      running_.push({entry.stream.get(), 0});
      if (entry.copies.size() > 1 && !entry.stream->why_unbatched().empty())
        gpu_.record_fallback("cuda batch", entry.stream->why_unbatched());
      entry.copies.clear();
    }
    running_.push({nullptr, unstarted_entries_});
    unstarted_entries_ = 0;
    unstarted_bytes_ = 0;
  }

  GpuAccess& gpu_;
  std::size_t batch_bytes_;
  std::vector<DeviceStream> streams_;
  Fifo<Running> running_;
  std::size_t unstarted_entries_ = 0;
  std::size_t unstarted_bytes_ = 0;
  std::size_t ended_entries_ = 0;
};

}  // namespace headrace::detail
