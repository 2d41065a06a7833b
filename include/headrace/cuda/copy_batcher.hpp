#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "headrace/cuda/driver.hpp"
#include "headrace/memory/device.hpp"

namespace headrace::detail::cuda {

/// Queues copies on a stream in as few driver calls as it can. One thread at a time may use it.
class CopyBatcher {
 public:
  explicit CopyBatcher(const Driver& driver) noexcept : cu_{driver} {
    if (cu_.copy_batch_async == nullptr)
      why_unbatched_ = "the driver copies in batches only from CUDA 12.8 on";
  }

  [[nodiscard]] std::string_view why_unbatched() const noexcept { return why_unbatched_; }

  /// The stream's context must be current.
  CUresult queue(std::span<const Copy> copies, CUstream stream) noexcept {
    while (!copies.empty()) {
      const bool batched = why_unbatched_.empty();
      const std::span<const Copy> next =
          copies.first(batched ? std::min(copies.size(), max_batch) : count_rows(copies));
      CUresult result = CUDA_ERROR_NOT_SUPPORTED;
      if (next.size() > 1) result = batched ? queue_batch(next, stream) : queue_rows(next, stream);
      // A call that was refused may have queued some of its copies, and repeating those does no harm.
      if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE) {
        if (batched && next.size() > 1) why_unbatched_ = "the driver refused a batch of copies";
        result = queue_each(next, stream);
      }
      if (result != CUDA_SUCCESS) return result;
      copies = copies.subspan(next.size());
    }
    return CUDA_SUCCESS;
  }

 private:
  /// Drivers have been reported to crash on a batch of tens of thousands.
  static constexpr std::size_t max_batch = 512;
  /// This is `CU_DEVICE_ATTRIBUTE_MAX_PITCH` of every GPU so far.
  static constexpr CUdeviceptr max_pitch = INT32_MAX;

  /// Counts the leading copies that are the rows of one 2-D copy: of one size, and evenly spaced on each
  /// side.
  static std::size_t count_rows(std::span<const Copy> copies) noexcept {
    if (copies.size() == 1) return 1;
    const std::size_t width = copies[0].size;
    const CUdeviceptr to_pitch = address(copies[1].to) - address(copies[0].to);
    const CUdeviceptr from_pitch = address(copies[1].from) - address(copies[0].from);
    if (std::min(to_pitch, from_pitch) < width || std::max(to_pitch, from_pitch) > max_pitch) return 1;
    const auto ends_run = [&](const Copy& before, const Copy& copy) {
      return !copy.same_allocations || copy.size != width ||
             address(copy.to) - address(before.to) != to_pitch ||
             address(copy.from) - address(before.from) != from_pitch;
    };
    const auto last = std::ranges::adjacent_find(copies, ends_run);
    return last == copies.end() ? copies.size() : static_cast<std::size_t>(last - copies.begin()) + 1;
  }

  CUresult queue_batch(std::span<const Copy> copies, CUstream stream) noexcept {
    for (std::size_t index = 0; index < copies.size(); ++index) {
      to_[index] = address(copies[index].to);
      from_[index] = address(copies[index].from);
      sizes_[index] = copies[index].size;
    }
    BatchAttributes attributes = source_in_stream_order;
    std::size_t first_copy = 0;
    std::size_t failed_index = 0;
    return cu_.copy_batch_async(to_.data(), from_.data(), sizes_.data(), copies.size(), &attributes,
                                &first_copy, 1, &failed_index, stream);
  }

  CUresult queue_rows(std::span<const Copy> rows, CUstream stream) const noexcept {
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = address(rows[0].from);
    copy.srcPitch = address(rows[1].from) - address(rows[0].from);
    copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.dstDevice = address(rows[0].to);
    copy.dstPitch = address(rows[1].to) - address(rows[0].to);
    copy.WidthInBytes = rows[0].size;
    copy.Height = rows.size();
    return cu_.copy_2d_async(&copy, stream);
  }

  CUresult queue_each(std::span<const Copy> copies, CUstream stream) const noexcept {
    for (const Copy& copy : copies) {
      const CUresult result = cu_.copy_async(address(copy.to), address(copy.from), copy.size, stream);
      if (result != CUDA_SUCCESS) return result;
    }
    return CUDA_SUCCESS;
  }

  const Driver& cu_;
  std::string_view why_unbatched_;
  std::array<CUdeviceptr, max_batch> to_{};
  std::array<CUdeviceptr, max_batch> from_{};
  std::array<std::size_t, max_batch> sizes_{};
};

}  // namespace headrace::detail::cuda
