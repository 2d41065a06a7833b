#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/bytes.hpp"
#include "support/expect.hpp"

namespace test {

// Holds the pattern for a seed, in pages that cannot be written.
class ReadOnlyMemory {
 public:
  ReadOnlyMemory(std::size_t size, std::uint64_t seed) {
    void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(start != MAP_FAILED);
    bytes_ = {static_cast<std::byte*>(start), size};
    fill(bytes_, seed);
    checked(::mprotect(start, size, PROT_READ), "mprotect");
  }
  ReadOnlyMemory(const ReadOnlyMemory&) = delete;
  ReadOnlyMemory& operator=(const ReadOnlyMemory&) = delete;
  ~ReadOnlyMemory() { ::munmap(bytes_.data(), bytes_.size()); }

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace test
