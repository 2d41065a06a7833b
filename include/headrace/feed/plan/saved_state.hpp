#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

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
/// A range includes both its ends. `check` is the fingerprint of all that comes before its space.
struct SavedState {
  Dataset dataset;
  Shard shard;
  Cursor cursor;

  [[nodiscard]] std::string encode() const {
    std::string text{prefix};
    text += "1";
    const auto put = [&](const char* name, const std::string& value) {
      text += std::string{" "} + name + "=" + value;
    };
    SavedState copy = *this;
    copy.for_each_number([&](const char* name, std::uint64_t value) { put(name, std::to_string(value)); });
    std::string steps;
    for (auto at = cursor.ahead.begin(); at != cursor.ahead.end();) {
      const std::uint64_t first = *at;
      std::uint64_t last = first;
      for (++at; at != cursor.ahead.end() && *at == last + 1; ++at) ++last;
      append_item(steps, std::to_string(first) + (last != first ? "-" + std::to_string(last) : ""), ",");
    }
    put("ahead", steps);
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
    if (const std::string_view version = word(); version != "1") {
      throw Error{Errc::bad_state, "the loader's state is of version " + in_quotes(version.substr(0, 20)) +
                                       ", and this release of headrace reads version 1; upgrade it"};
    }
    const auto value = [&](const char* name) {
      const std::string_view field = word();
      const std::string start = std::string{name} + "=";
      return field.starts_with(start) ? field.substr(start.size()) : "missing";
    };

    SavedState state;
    const auto number = [](std::string_view digits) {
      return parse_number<std::uint64_t>(digits).value_or(0);
    };
    state.for_each_number([&]<class Field>(const char* name, Field& field) {
      field = static_cast<Field>(number(value(name)));
    });
    std::uint64_t step = 0;
    for (const std::string_view run : split_list(value("ahead"))) {
      const std::size_t dash = run.find('-');
      const std::uint64_t last = number(run.substr(dash + 1));
      step = std::max(step, number(run.substr(0, dash)));
      for (; step != 0 && step <= last && state.cursor.ahead.size() < Cursor::max_ahead; ++step)
        state.cursor.ahead.insert(step);
    }
    // Whatever was skipped or misread above shows here.
    if (state.encode() != text || !state.consistent())
      throw Error{Errc::bad_state, "the loader's state is cut short or damaged"};
    return state;
  }

 private:
  static constexpr std::string_view prefix = "headrace-loader/";

  template <class Visit>
  void for_each_number(Visit visit) {
    visit("dataset", dataset.name_hash);
    visit("batches", dataset.batches);
    visit("seed", shard.seed);
    visit("rank", shard.rank);
    visit("world_size", shard.world_size);
    visit("pad", shard.pad);
    visit("epoch", cursor.epoch);
    visit("next", cursor.next);
    visit("own", cursor.rank_specific);
  }

  [[nodiscard]] bool consistent() const noexcept {
    if (shard.rank >= shard.world_size || (!cursor.rank_specific && !cursor.ahead.empty())) return false;
    const std::uint64_t steps = shard.steps(dataset.batches);
    return cursor.next <= steps &&
           (cursor.ahead.empty() || (*cursor.ahead.begin() > cursor.next && *cursor.ahead.rbegin() < steps));
  }
};

/// Says where a loader with this shard goes on from a saved state. Throws `Errc::bad_state` if it cannot.
inline Cursor resume_from(const SavedState& saved, const Shard& shard) {
  const auto refuse = [](const char* what, std::uint64_t was, std::uint64_t is, const char* why) {
    return Error{Errc::bad_state, std::string{"the state was saved with "} + what + " " +
                                      std::to_string(was) + ", and this loader has " + std::to_string(is) +
                                      why};
  };
  const Shard& before = saved.shard;
  Cursor cursor = saved.cursor;
  if (before.seed != shard.seed) throw refuse("seed", before.seed, shard.seed, "");
  if (before.pad != shard.pad) throw refuse("pad", before.pad ? 1 : 0, shard.pad ? 1 : 0, "");
  if (before.rank == shard.rank && before.world_size == shard.world_size) return cursor;

  const std::uint64_t batches = saved.dataset.batches;
  if (cursor.next == before.steps(batches)) return {cursor.epoch, shard.steps(batches), {}};
  if (cursor.rank_specific) {
    const char* const why =
        ": within an epoch of Order::first_ready or OnError::skip, each rank needs its own";
    throw before.rank != shard.rank ? refuse("rank", before.rank, shard.rank, why)
                                    : refuse("world_size", before.world_size, shard.world_size, why);
  }
  // Otherwise ranks keep in step, so any rank's state serves for all.
  const std::uint64_t consumed = cursor.next * before.world_size;
  if (consumed % shard.world_size != 0)
    throw refuse("world_size", before.world_size, shard.world_size,
                 ", which does not divide the batches consumed in that epoch");
  cursor.next = consumed / shard.world_size;
  return cursor;
}

}  // namespace headrace::detail::feed
