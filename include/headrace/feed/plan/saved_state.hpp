#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"
#include "headrace/feed/plan/cursor.hpp"
#include "headrace/feed/plan/dataset.hpp"

namespace headrace::detail::feed {

/// Holds a loader's saved state. Version 1 is one line of text, with its fields in this order:
///
///     headrace-loader/1 dataset=N batches=N seed=N rank=N world_size=N pad=N epoch=N next=N own=N
///     ahead=N,N-N check=N
///
/// Version 2 has `uneven=N from=N behind=N,N-N` before `ahead`. It is written only where version 1 cannot
/// hold the state. A range includes both its ends. `check` is the fingerprint of all that comes before its
/// space.
struct SavedState {
  Dataset dataset;
  Shard shard;
  Cursor cursor;

  [[nodiscard]] std::uint64_t steps() const noexcept {
    return shard.steps(dataset.batches, cursor.remainder);
  }
  [[nodiscard]] bool at_end() const noexcept { return cursor.next == steps(); }

  [[nodiscard]] std::string encode() const {
    const bool extended = shard.uneven || cursor.remainder != Remainder{};
    std::string text{prefix};
    text += extended ? "2" : "1";
    const auto put = [&](const char* name, const std::string& value) {
      text += std::string{" "} + name + "=" + value;
    };
    for_each_number(*this, extended,
                    [&](const char* name, std::uint64_t value) { put(name, std::to_string(value)); });
    if (extended) put("behind", write_ranges(cursor.remainder.behind));
    put("ahead", write_ranges(cursor.ahead));
    put("check", std::to_string(fingerprint(text)));
    return text;
  }

  /// Ignores blanks around the text. Throws `Errc::bad_state`.
  static SavedState decode(std::string_view saved) {
    const std::string_view text = trim(saved.starts_with("\xEF\xBB\xBF") ? saved.substr(3) : saved);
    if (!text.starts_with(prefix))
      throw Error{Errc::bad_state, "this is not a loader's state: " + in_quotes(text.substr(0, 40))};
    std::string_view rest = text.substr(prefix.size());
    const auto word = [&] {
      const std::string_view taken = rest.substr(0, rest.find(' '));
      rest.remove_prefix(std::min(taken.size() + 1, rest.size()));
      return taken;
    };
    const std::string_view version = word();
    if (version != "1" && version != "2") {
      throw Error{Errc::bad_state, "the loader's state is of version " + in_quotes(version.substr(0, 20)) +
                                       ", and this release of headrace reads versions 1 and 2; upgrade it"};
    }
    const auto value = [&](const char* name) {
      const std::string_view field = word();
      const std::string start = std::string{name} + "=";
      return field.starts_with(start) ? field.substr(start.size()) : "missing";
    };

    SavedState state;
    const bool extended = version == "2";
    for_each_number(state, extended, [&]<class Field>(const char* name, Field& field) {
      field = static_cast<Field>(read_number(value(name)));
    });
    if (extended) state.cursor.remainder.behind = read_ranges(value("behind"), Remainder::max_behind);
    for (const std::uint64_t step : read_ranges(value("ahead"), Cursor::max_ahead))
      state.cursor.ahead.insert(step);
    // Whatever was skipped or misread above shows here.
    if (state.encode() != text || !state.consistent())
      throw Error{Errc::bad_state, "the loader's state is cut short or damaged"};
    return state;
  }

 private:
  static constexpr std::string_view prefix = "headrace-loader/";

  template <class State, class Visit>
  static void for_each_number(State& state, bool extended, Visit visit) {
    visit("dataset", state.dataset.name_hash);
    visit("batches", state.dataset.batches);
    visit("seed", state.shard.seed);
    visit("rank", state.shard.rank);
    visit("world_size", state.shard.world_size);
    visit("pad", state.shard.pad);
    visit("epoch", state.cursor.epoch);
    visit("next", state.cursor.next);
    visit("own", state.cursor.rank_specific);
    if (!extended) return;
    visit("uneven", state.shard.uneven);
    visit("from", state.cursor.remainder.from);
  }

  static std::uint64_t read_number(std::string_view digits) noexcept {
    return parse_number<std::uint64_t>(digits).value_or(0);
  }

  template <class Numbers>
  static std::string write_ranges(const Numbers& numbers) {
    std::string text;
    for (auto at = numbers.begin(); at != numbers.end();) {
      const std::uint64_t first = *at;
      std::uint64_t last = first;
      for (++at; at != numbers.end() && *at == last + 1; ++at) ++last;
      append_item(text, std::to_string(first) + (last != first ? "-" + std::to_string(last) : ""), ",");
    }
    return text;
  }

  /// Gives numbers in rising order. It stops at one that is out of order, or after `most`.
  static std::vector<std::uint64_t> read_ranges(std::string_view text, std::uint64_t most) {
    std::vector<std::uint64_t> numbers;
    if (text.empty()) return numbers;
    for (const std::string_view range : split_list(text)) {
      const std::size_t dash = range.find('-');
      const std::uint64_t last = read_number(range.substr(dash + 1));
      for (std::uint64_t number = read_number(range.substr(0, dash)); number <= last; ++number) {
        if (numbers.size() == most || (!numbers.empty() && number <= numbers.back())) return numbers;
        numbers.push_back(number);
      }
    }
    return numbers;
  }

  [[nodiscard]] bool consistent() const noexcept {
    const auto& [from, behind] = cursor.remainder;
    if (shard.rank >= shard.world_size || (shard.pad && shard.uneven)) return false;
    if (from > dataset.batches || (!behind.empty() && behind.back() >= from)) return false;
    if (cursor.ahead.empty()) return cursor.next <= steps();
    return cursor.rank_specific && *cursor.ahead.begin() > cursor.next && *cursor.ahead.rbegin() < steps();
  }
};

}  // namespace headrace::detail::feed
