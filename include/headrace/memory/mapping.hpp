#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/size.hpp"

namespace headrace::detail {

inline constexpr std::size_t huge_page = 2 * mib;

inline std::size_t page_size() noexcept { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

/// Returns the whole pages that `bytes` touches.
inline Bytes pages_of(Bytes bytes, std::size_t page = page_size()) noexcept {
  const std::size_t head = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  return {bytes.data() - head, round_up(head + bytes.size(), page)};
}

/// Returns the whole pages that lie within `bytes`.
inline Bytes pages_within(Bytes bytes) noexcept {
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::size_t head = round_up(start, page_size()) - start;
  if (head >= bytes.size()) return {};
  return bytes.subspan(head, (bytes.size() - head) / page_size() * page_size());
}

/// Faults in the pages that `bytes` touches, for writing. Before Linux 5.14 it does nothing.
inline void populate(Bytes bytes) noexcept {
  // This is MADV_POPULATE_WRITE, which older C libraries lack.
  constexpr int populate_write = 23;
  const Bytes pages = pages_of(bytes);
  ::madvise(pages.data(), pages.size(), populate_write);
}

/// Owns mapped pages.
class Mapping {
 public:
  static constexpr std::size_t headroom_size = 7 * mib;

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : pages_{std::exchange(other.pages_, {})} {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(pages_, other.pages_);
    return *this;
  }
  ~Mapping() { unmap(pages_); }

  /// The result is empty, with `errno` set, on failure. `size` is in whole pages.
  static Mapping map(std::size_t size, int protection, int flags, int fd) noexcept {
    Mapping made;
    void* const start = ::mmap(nullptr, size, protection, flags, fd, 0);
    if (start != MAP_FAILED) made.pages_ = {static_cast<std::byte*>(start), size};
    return made;
  }

  /// Maps private memory, from reserved huge pages if they fit exactly, else from transparent ones.
  static Mapping anonymous(std::size_t size) {
    constexpr int writable = PROT_READ | PROT_WRITE;
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    if (size % huge_page == 0) {
      if (Mapping huge = map(size, writable, flags | MAP_HUGETLB | (21 << MAP_HUGE_SHIFT), -1)) return huge;
    }
    const std::size_t slack = size >= huge_page ? huge_page : 0;
    Mapping made = map(size + slack, writable, flags, -1);
    if (!made) {
      const int number = errno;
      throw mapping_failure("cannot allocate " + format_size(size), size + slack, number);
    }
    if (slack != 0) {
      // The kernel can use a huge page only where the address is aligned to one.
      const auto start = reinterpret_cast<std::uintptr_t>(made.data());
      const std::size_t head = round_up(start, huge_page) - start;
      unmap(made.pages_.first(head));
      unmap(made.pages_.subspan(head + size));
      made.pages_ = made.pages_.subspan(head, size);
      ::madvise(made.data(), size, MADV_HUGEPAGE);
    }
    return made;
  }

  /// Under `ulimit -v` or `-d`, holds back some of what is left, so that an allocation which could be done
  /// without does not take the last that the heap needs. Throws if even that much is not left.
  static Mapping headroom() {
    if (resource_limit(RLIMIT_AS) == no_limit && resource_limit(RLIMIT_DATA) == no_limit) return {};
    return anonymous(headroom_size);
  }

  /// Puts the pages in place of those at `address`, and gives them up to the owner of those.
  bool move_over(std::byte* address) noexcept {
    if (::mremap(data(), pages_.size(), pages_.size(), MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED)
      return false;
    pages_ = {};
    return true;
  }

  explicit operator bool() const noexcept { return !pages_.empty(); }
  [[nodiscard]] std::byte* data() const noexcept { return pages_.data(); }
  [[nodiscard]] Bytes bytes() const noexcept { return pages_; }

 private:
  static void unmap(Bytes pages) noexcept {
    if (!pages.empty()) ::munmap(pages.data(), pages.size());
  }

  Bytes pages_;
};

/// Says what a process may do with another's memory.
enum class PeerAccess : bool { read, write };

/// Other processes can map this memory through `file`. After the owner's mapping is made, the file is sealed
/// against resizing and, unless they are to write to it, against any new way to write.
struct SealedMemory {
  Mapping mapping;
  Fd file;
  /// The mapping can be split only between pages of this size.
  std::size_t page = 0;

  /// The result is empty, with `errno` set, on failure. `size` is in whole pages.
  static SealedMemory create(std::size_t size, PeerAccess access = PeerAccess::read) {
    if (size > file_size_limit()) {
      errno = EFBIG;
      return {};
    }
    if (size % huge_page == 0 && access == PeerAccess::read) {
      if (SealedMemory huge = create(size, access, MFD_HUGETLB | (21U << MAP_HUGE_SHIFT))) return huge;
    }
    SealedMemory made = create(size, access, 0);
    if (made && size >= huge_page) ::madvise(made.mapping.data(), size, MADV_HUGEPAGE);
    return made;
  }

  /// Returns the size of a peer's file, or zero unless it allows this access and is sealed so that using it
  /// can never raise SIGBUS.
  static std::size_t sealed_size(const Fd& file, PeerAccess access = PeerAccess::read) noexcept {
    const int seals = ::fcntl(file.get(), F_GET_SEALS);
    struct stat status{};
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0) return 0;
    // Without a seal on writing, its owner can punch a hole, and no huge page may be left to fill that.
    const bool write_sealed = (seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0;
    const bool safe = access == PeerAccess::read ? write_sealed : !write_sealed && has_ordinary_pages(file);
    return safe ? static_cast<std::size_t>(status.st_size) : 0;
  }

  /// Maps a peer's file. The result is empty, with `errno` set, on failure or if it has no `sealed_size`.
  static Mapping view(const Fd& file, PeerAccess access = PeerAccess::read) noexcept {
    const int protection = access == PeerAccess::read ? PROT_READ : PROT_READ | PROT_WRITE;
    return Mapping::map(sealed_size(file, access), protection, MAP_SHARED, file.get());
  }

  /// Makes the error for a `view` that has just failed.
  static Error view_failure(const char* doing, const Fd& file) {
    const int number = errno;
    struct stat status{};
    ::fstat(file.get(), &status);
    return mapping_failure(doing, static_cast<std::size_t>(status.st_size), number);
  }

  explicit operator bool() const noexcept { return static_cast<bool>(mapping); }

 private:
  static bool has_ordinary_pages(const Fd& file) noexcept {
    struct statfs system{};
    return ::fstatfs(file.get(), &system) == 0 && system.f_type == TMPFS_MAGIC;
  }

  static SealedMemory create(std::size_t size, PeerAccess access, unsigned flags) {
    Fd file = Fd::open([&] { return ::memfd_create("headrace", MFD_CLOEXEC | MFD_ALLOW_SEALING | flags); });
    if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0) return {};
    Mapping mapping = Mapping::map(size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
    const int seals =
        F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | (access == PeerAccess::read ? F_SEAL_FUTURE_WRITE : 0);
    if (!mapping || ::fcntl(file.get(), F_ADD_SEALS, seals) != 0) return {};
    return {std::move(mapping), std::move(file), (flags & MFD_HUGETLB) != 0 ? huge_page : page_size()};
  }
};

}  // namespace headrace::detail
