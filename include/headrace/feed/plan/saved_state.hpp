#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail::feed {

/// FNV-1a. Saved states depend on it.
inline std::uint64_t fingerprint(std::string_view text) noexcept {
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return hash;
}

struct Dataset {
  std::uint64_t name = 0;  // its fingerprint
  /// Zero while it is not known.
  std::uint64_t batches = 0;

  friend bool operator==(const Dataset&, const Dataset&) noexcept = default;
};

/// How one rank's steps map to batches.
struct Shard {
  std::uint64_t seed = 0;
  std::uint64_t rank = 0;
  std::uint64_t world_size = 1;
  bool pad = false;

  /// The same on every rank.
  [[nodiscard]] std::uint64_t steps(std::uint64_t batches) const noexcept {
    return batches / world_size + (pad && batches % world_size != 0 ? 1 : 0);
  }

  [[nodiscard]] std::uint64_t index(std::uint64_t step, std::uint64_t batches) const noexcept {
    return (step * world_size + rank) % batches;
  }
};

/// The steps of an epoch that have been consumed.
struct Cursor {
  /// No step is asked for further than this past `next`, which keeps the state small.
  static constexpr std::uint64_t max_ahead = 8192;

  std::uint64_t epoch = 0;
  /// All before it, and those in `ahead`.
  std::uint64_t next = 0;
  std::set<std::uint64_t> ahead;
  /// It says nothing of where other ranks are, since they may have skipped or reordered other steps.
  bool own = false;

  void consume(std::uint64_t step) {
    if (step != next) return static_cast<void>(ahead.insert(step));
    for (++next; ahead.erase(next) != 0;) ++next;
  }
};

/// A loader's saved state. Version 1 is one line of text, with its fields in this order:
///
///     headrace-loader/1 dataset=N batches=N seed=N rank=N world_size=N pad=N epoch=N next=N own=N
///     ahead=N,N-N check=N
///
/// A range includes both its ends. `check` is the fingerprint of all that comes before its space.
struct SavedState {
  Dataset dataset;
  Shard share;
  Cursor cursor;

  [[nodiscard]] std::string encode() const {
    std::string text{heading};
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

  /// Blanks around it are ignored. Throws `Errc::bad_state`.
  static SavedState decode(std::string_view saved) {
    const std::string_view text = trim(saved.starts_with("\xEF\xBB\xBF") ? saved.substr(3) : saved);
    if (!text.starts_with(heading))
      throw Error{Errc::bad_state, "this is not a loader's state: " + in_quotes(text.substr(0, 40))};
    std::string_view rest = text.substr(heading.size());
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
    if (state.encode() != text || !state.sensible())
      throw Error{Errc::bad_state, "the loader's state is cut short or damaged"};
    return state;
  }

 private:
  static constexpr std::string_view heading = "headrace-loader/";

  template <class Visit>
  void for_each_number(Visit visit) {
    visit("dataset", dataset.name);
    visit("batches", dataset.batches);
    visit("seed", share.seed);
    visit("rank", share.rank);
    visit("world_size", share.world_size);
    visit("pad", share.pad);
    visit("epoch", cursor.epoch);
    visit("next", cursor.next);
    visit("own", cursor.own);
  }

  [[nodiscard]] bool sensible() const noexcept {
    if (share.rank >= share.world_size || (!cursor.own && !cursor.ahead.empty())) return false;
    const std::uint64_t steps = share.steps(dataset.batches);
    return cursor.next <= steps &&
           (cursor.ahead.empty() || (*cursor.ahead.begin() > cursor.next && *cursor.ahead.rbegin() < steps));
  }
};

/// Where a loader with this share goes on from a saved state. Throws `Errc::bad_state` where it cannot.
inline Cursor resume_from(const SavedState& saved, const Shard& share) {
  const auto refuse = [](const char* what, std::uint64_t was, std::uint64_t is, const char* why) {
    return Error{Errc::bad_state, std::string{"the state was saved with "} + what + " " +
                                      std::to_string(was) + ", and this loader has " + std::to_string(is) +
                                      why};
  };
  const Shard& before = saved.share;
  Cursor cursor = saved.cursor;
  if (before.seed != share.seed) throw refuse("seed", before.seed, share.seed, "");
  if (before.pad != share.pad) throw refuse("pad", before.pad ? 1 : 0, share.pad ? 1 : 0, "");
  if (before.rank == share.rank && before.world_size == share.world_size) return cursor;

  const std::uint64_t batches = saved.dataset.batches;
  if (cursor.next == before.steps(batches)) return {cursor.epoch, share.steps(batches), {}};
  if (cursor.own) {
    const char* const why =
        ": within an epoch of Order::first_ready or OnError::skip, each rank needs its own";
    throw before.rank != share.rank ? refuse("rank", before.rank, share.rank, why)
                                    : refuse("world_size", before.world_size, share.world_size, why);
  }
  // Otherwise ranks keep in step, so any rank's state serves for all.
  const std::uint64_t consumed = cursor.next * before.world_size;
  if (consumed % share.world_size != 0)
    throw refuse("world_size", before.world_size, share.world_size,
                 ", which does not divide the batches consumed in that epoch");
  cursor.next = consumed / share.world_size;
  return cursor;
}

}  // namespace headrace::detail::feed
