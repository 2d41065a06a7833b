#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "headrace/core/random.hpp"
#include "headrace/core/text.hpp"

// Engines of several threads find each other by these features in the text of `terms`.
namespace headrace::detail {

/// Each end names this. The number counts its threads, and the secret tells it from other engines.
inline constexpr std::string_view threads_feature = "+threads=";
/// The dialler names this. The number is the channel's index in its group, and the secret is the group's.
inline constexpr std::string_view member_feature = "+member=";

struct FeatureValue {
  unsigned number = 0;
  Secret secret{};
};

inline std::string format_feature(std::string_view name, const FeatureValue& value) {
  return std::string{name} + std::to_string(value.number) + ':' + std::to_string(value.secret[0]) + ':' +
         std::to_string(value.secret[1]);
}

/// Gives nothing if the feature is absent or malformed.
inline std::optional<FeatureValue> find_feature(std::string_view terms, std::string_view name) {
  for (std::string_view item : split_list(terms)) {
    if (!item.starts_with(name)) continue;
    item.remove_prefix(name.size());
    const std::size_t first = item.find(':');
    const std::size_t last = item.rfind(':');
    if (first == last) return std::nullopt;
    const auto number = parse_number<unsigned>(item.substr(0, first));
    const auto low = parse_number<std::uint64_t>(item.substr(first + 1, last - first - 1));
    const auto high = parse_number<std::uint64_t>(item.substr(last + 1));
    if (number && low && high) return FeatureValue{*number, {*low, *high}};
  }
  return std::nullopt;
}

/// Says which thread of the accepting engine gets the connections of the channel with this secret.
inline unsigned thread_for(const Secret& channel, unsigned threads) noexcept {
  return static_cast<unsigned>(channel[1] % threads);
}

/// Makes the secret of a channel that the accepting engine will give to this thread.
inline Secret make_secret_for(unsigned thread, unsigned threads) {
  Secret secret = make_secret();
  while (thread_for(secret, threads) != thread) secret = make_secret();
  return secret;
}

}  // namespace headrace::detail
