#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "headrace/core/bytes.hpp"
#include "headrace/core/size.hpp"

namespace headrace::detail {

/// For a shorter copy, waiting for memory costs more than it saves.
inline constexpr std::size_t min_uncached_size = 3 * kib / 2;
/// Writing more than this in one run only pushes its start out of the cache.
inline constexpr std::size_t max_cached_size = 8 * mib;

#if defined(__x86_64__)

inline constexpr bool can_copy_uncached = true;

[[gnu::always_inline]] inline void stream_line(std::byte* to, const std::byte* from) noexcept {
  auto* const out = reinterpret_cast<__m128i*>(to);
  const auto* const in = reinterpret_cast<const __m128i*>(from);
  _mm_stream_si128(out, _mm_loadu_si128(in));
  _mm_stream_si128(out + 1, _mm_loadu_si128(in + 1));
  _mm_stream_si128(out + 2, _mm_loadu_si128(in + 2));
  _mm_stream_si128(out + 3, _mm_loadu_si128(in + 3));
}

/// Writes whole lines straight to memory, without first fetching them from it or from another core. As with
/// `memcpy`, no later store is seen before these.
inline void copy_uncached(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  const std::size_t first = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % cache_line);
  const std::size_t end = size - (size - first) % cache_line;
  copy_bytes(to, from, first);
  copy_bytes(to + end, from + end, size - end);
  for (std::size_t line = first; line != end; line += cache_line) {
    // The CPU's own prefetcher stops at the end of each page.
    __builtin_prefetch(from + std::min(line + 4 * kib, end));
    stream_line(to + line, from + line);
  }
  _mm_sfence();
}

/// Does the same in four streams at once. That is a fifth quicker from a source that is in no cache.
inline void copy_uncached_interleaved(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  constexpr std::size_t streams = 4;
  const std::size_t first = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % cache_line);
  const std::size_t length = (size - first) / (streams * cache_line) * cache_line;
  const std::size_t end = first + streams * length;
  copy_bytes(to, from, first);
  copy_bytes(to + end, from + end, size - end);
  for (std::size_t line = first; line != first + length; line += cache_line) {
    for (std::size_t at = line; at < end; at += length) {
      __builtin_prefetch(from + std::min(at + kib, end), 0, 2);
      stream_line(to + at, from + at);
    }
  }
  _mm_sfence();
}

/// Makes many uncached copies, eight at a time. The CPU's prefetcher starts again at each page, so one short
/// copy after another would mostly wait for memory.
class UncachedCopies {
 public:
  /// The copy may not be made before `finish`.
  void add(std::byte* to, const std::byte* from, std::size_t size) noexcept {
    const std::size_t first = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % cache_line);
    const std::size_t end = size - (size - first) % cache_line;
    copy_bytes(to, from, first);
    copy_bytes(to + end, from + end, size - end);
    runs_[count_] = {to + first, from + first, end - first};
    ++count_;
    fence_due_ = true;
    if (count_ == runs_.size()) copy_shortest();
  }

  /// As with `memcpy`, no later store is seen before these.
  void finish() noexcept {
    if (!fence_due_) return;
    while (count_ > 1) copy_shortest();
    if (count_ == 1) copy_uncached(runs_[0].to, runs_[0].from, runs_[0].size);
    count_ = 0;
    _mm_sfence();
    fence_due_ = false;
  }

 private:
  /// Holds the whole lines that are left of one copy.
  struct Run {
    std::byte* to;
    const std::byte* from;
    std::size_t size;
  };

  /// Advances all the runs until one has ended.
  void copy_shortest() noexcept {
    const std::span<const Run> runs{runs_.data(), count_};
    std::size_t length = runs.front().size;
    for (const Run& run : runs) length = std::min(length, run.size);
    for (std::size_t line = 0; line != length; line += cache_line) {
      for (const Run& run : runs) stream_line(run.to + line, run.from + line);
    }
    count_ = 0;
    for (const Run run : runs) {
      if (run.size == length) continue;
      runs_[count_] = {run.to + length, run.from + length, run.size - length};
      ++count_;
    }
  }

  std::array<Run, 8> runs_{};
  std::size_t count_ = 0;
  bool fence_due_ = false;
};

#else

inline constexpr bool can_copy_uncached = false;

class UncachedCopies {
 public:
  static void add(std::byte* to, const std::byte* from, std::size_t size) noexcept {
    copy_bytes(to, from, size);
  }
  static void finish() noexcept {}
};

inline void copy_uncached(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  copy_bytes(to, from, size);
}

inline void copy_uncached_interleaved(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  copy_bytes(to, from, size);
}

#endif

}  // namespace headrace::detail
