#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

namespace headrace::detail::feed {

/// This is the FNV-1a hash. It must never change, because saved states hold it.
inline std::uint64_t fingerprint(std::string_view text) noexcept {
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return hash;
}

/// Identifies a dataset, as far as a saved state can.
struct Dataset {
  std::uint64_t name_hash = 0;
  std::uint64_t batches = 0;

  [[nodiscard]] bool known() const noexcept { return batches != 0; }

  friend auto operator<=>(const Dataset&, const Dataset&) noexcept = default;
};

}  // namespace headrace::detail::feed
