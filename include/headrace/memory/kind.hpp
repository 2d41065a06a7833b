#pragma once

#include <cstdint>
#include <optional>

namespace headrace {

/// Where a buffer lives.
class Memory {
 public:
  /// Ordinary memory.
  static const Memory host;
  /// Locked in RAM. It counts against `ulimit -l`.
  static const Memory pinned;

  /// The same kind, bound to one NUMA node.
  [[nodiscard]] constexpr Memory on_numa_node(int node) const noexcept { return {kind_, node}; }

  [[nodiscard]] constexpr bool is_pinned() const noexcept { return kind_ == Kind::pinned; }
  [[nodiscard]] constexpr std::optional<int> numa_node() const noexcept { return numa_node_; }

  friend constexpr bool operator==(const Memory&, const Memory&) noexcept = default;

 private:
  enum class Kind : std::uint8_t { host, pinned };

  constexpr Memory(Kind kind, std::optional<int> numa_node) noexcept : kind_{kind}, numa_node_{numa_node} {}

  Kind kind_;
  std::optional<int> numa_node_;
};

inline constexpr Memory Memory::host{Kind::host, std::nullopt};
inline constexpr Memory Memory::pinned{Kind::pinned, std::nullopt};

}  // namespace headrace
