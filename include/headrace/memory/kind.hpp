#pragma once

#include <cstdint>
#include <optional>

namespace headrace {

/// Says where a buffer lives. It is a plain value: `allocate` and `adopt` throw for one that cannot be had.
class Memory {
 public:
  /// This is ordinary memory.
  static const Memory host;
  /// This is locked in RAM, and registered with CUDA if the process uses that. It counts against `ulimit -l`.
  static const Memory pinned;
  /// This is on a GPU. Some file of the program must include <headrace/cuda.hpp>.
  [[nodiscard]] static constexpr Memory cuda(int device = 0) noexcept {
    return {Kind::cuda, std::nullopt, device};
  }

  /// Returns the same kind of host memory, bound to one NUMA node.
  [[nodiscard]] constexpr Memory on_numa_node(int node) const noexcept { return {kind_, node, device_}; }

  [[nodiscard]] constexpr bool is_pinned() const noexcept { return kind_ == Kind::pinned; }
  /// Returns nothing unless it is bound to one.
  [[nodiscard]] constexpr std::optional<int> numa_node() const noexcept { return numa_node_; }
  /// Returns nothing for host memory.
  [[nodiscard]] constexpr std::optional<int> cuda_device() const noexcept {
    return kind_ == Kind::cuda ? std::optional{device_} : std::nullopt;
  }

  friend constexpr bool operator==(const Memory&, const Memory&) noexcept = default;

 private:
  enum class Kind : std::uint8_t { host, pinned, cuda };

  constexpr Memory(Kind kind, std::optional<int> numa_node, int device = 0) noexcept
      : kind_{kind}, numa_node_{numa_node}, device_{device} {}

  Kind kind_;
  std::optional<int> numa_node_;
  int device_;
};

inline constexpr Memory Memory::host{Kind::host, std::nullopt};
inline constexpr Memory Memory::pinned{Kind::pinned, std::nullopt};

}  // namespace headrace
