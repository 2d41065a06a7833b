#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/feed/plan/saved_state.hpp"

// These say where a loader goes on from saved states, which may be of another rank or world size.
namespace headrace::detail::feed {

inline Error saved_with(const char* what, std::uint64_t was, std::uint64_t is, const char* why = "") {
  return Error{Errc::bad_state, std::string{"the state was saved with "} + what + " " + std::to_string(was) +
                                    ", and this loader has " + std::to_string(is) + why};
}

inline void require_same_run(const Shard& before, const Shard& shard) {
  if (before.seed != shard.seed) throw saved_with("seed", before.seed, shard.seed);
  if (before.pad != shard.pad) throw saved_with("pad", before.pad ? 1 : 0, shard.pad ? 1 : 0);
  if (before.uneven != shard.uneven) throw saved_with("uneven", before.uneven ? 1 : 0, shard.uneven ? 1 : 0);
}

inline Cursor end_of_epoch(std::uint64_t epoch, const Shard& shard, std::uint64_t batches) {
  return {epoch, shard.steps(batches), {}};
}

/// Shares out what an epoch has left: the batches in `behind`, and those of `before` from `position` on.
inline Cursor share_out(std::uint64_t epoch, std::vector<std::uint64_t> behind, const Remainder& before,
                        std::uint64_t position, const Shard& shard) {
  for (; position < before.behind.size(); ++position) behind.push_back(before.at(position));
  const std::uint64_t from = before.at(position);
  if (!behind.empty()) return {epoch, 0, {}, false, {from, std::move(behind)}};
  // Whole steps count as taken, so the state stays of version 1 where the world size divides them.
  return {epoch, from / shard.world_size, {}, false, {from % shard.world_size, {}}};
}

/// Takes one rank's state to stand for all. Throws `Errc::bad_state` if it cannot.
inline Cursor resume_from(const SavedState& saved, const Shard& shard) {
  const auto& [dataset, before, cursor] = saved;
  require_same_run(before, shard);
  if (before.rank == shard.rank && before.world_size == shard.world_size) return cursor;

  const auto refuse = [&](const char* why) {
    return saved.shard.rank != shard.rank
               ? saved_with("rank", saved.shard.rank, shard.rank, why)
               : saved_with("world_size", saved.shard.world_size, shard.world_size, why);
  };
  if (saved.at_end()) {
    Shard first_rank = before;
    first_rank.rank = 0;
    if (first_rank.steps(dataset.batches, cursor.remainder) == cursor.next)
      return end_of_epoch(cursor.epoch, shard, dataset.batches);
    throw refuse(": its rank had ended a step before others; give it rank 0's, or all to restore_all");
  }
  if (cursor.rank_specific) {
    throw refuse(
        ": within an epoch of Order::first_ready or OnError::skip, each rank needs its own, "
        "or give those of all ranks to restore_all");
  }
  // Otherwise ranks keep in step, so any rank's state serves for all.
  if (before.world_size == shard.world_size) return cursor;
  return share_out(cursor.epoch, {}, cursor.remainder, cursor.next * before.world_size, shard);
}

/// Puts the states in order of rank, and gives each the dataset, which one that had no worker yet lacks.
/// Throws `Errc::bad_state` unless they are one for each rank of one epoch.
inline std::vector<SavedState> one_for_each_rank(std::vector<SavedState> states) {
  const auto refuse = [](const std::string& why) {
    return Error{Errc::bad_state, "restore_all needs one state for each rank of a run, but " + why};
  };
  if (states.empty()) throw refuse("has none");
  std::ranges::sort(states, {}, [](const SavedState& state) { return state.shard.rank; });
  const Dataset dataset = std::ranges::max_element(states, {}, &SavedState::dataset)->dataset;
  const std::uint64_t epoch = states.front().cursor.epoch;
  for (std::size_t rank = 0; rank < states.size(); ++rank) {
    SavedState& state = states[rank];
    if (state.shard.world_size != states.size()) {
      throw refuse("has " + std::to_string(states.size()) + " for world_size " +
                   std::to_string(state.shard.world_size));
    }
    if (state.shard.rank != rank)
      throw refuse(state.shard.rank < rank ? "has two of rank " + std::to_string(state.shard.rank)
                                           : "has none of rank " + std::to_string(rank));
    if (state.cursor.epoch != epoch)
      throw refuse("they are of epochs " + std::to_string(epoch) + " and " +
                   std::to_string(state.cursor.epoch));
    if (state.dataset.known() && state.dataset != dataset) throw refuse("they are of different datasets");
    state.dataset = dataset;
  }
  return states;
}

/// Takes what `one_for_each_rank` gave. The ranks need not have kept in step. Throws `Errc::bad_state`.
inline Cursor resume_from_all(const std::vector<SavedState>& states, const Shard& shard) {
  for (const SavedState& state : states) require_same_run(state.shard, shard);
  if (states.size() == shard.world_size) return states[shard.rank].cursor;

  const std::uint64_t epoch = states.front().cursor.epoch;
  const std::uint64_t batches = states.front().dataset.batches;
  const auto unfinished = std::ranges::find_if_not(states, &SavedState::at_end);
  if (unfinished == states.end()) return end_of_epoch(epoch, shard, batches);
  // A rank that has ended does not save its remainder.
  const Remainder& remainder = unfinished->cursor.remainder;
  const auto next_step = [&](const SavedState& state) {
    return state.at_end() ? state.shard.steps(batches, remainder) : state.cursor.next;
  };

  // No position from this one on is consumed.
  std::uint64_t untouched = 0;
  for (const SavedState& state : states) {
    if (!state.at_end() && state.cursor.remainder != remainder)
      throw Error{Errc::bad_state, "the states are of runs that resumed the epoch at different places"};
    const std::uint64_t reached =
        state.cursor.ahead.empty() ? next_step(state) : *state.cursor.ahead.rbegin() + 1;
    if (reached != 0) untouched = std::max(untouched, state.shard.position(reached - 1) + 1);
  }
  untouched = std::min(untouched, remainder.size(batches));

  std::vector<std::uint64_t> behind;
  const std::uint64_t carried =
      remainder.behind.size() - std::min<std::uint64_t>(untouched, remainder.behind.size());
  for (const SavedState& state : states) {
    for (std::uint64_t step = next_step(state); state.shard.position(step) < untouched; ++step) {
      if (!state.cursor.ahead.contains(step)) behind.push_back(remainder.at(state.shard.position(step)));
      if (behind.size() + carried > Remainder::max_behind) {
        throw Error{Errc::bad_state, "the ranks were more than " + std::to_string(Remainder::max_behind) +
                                         " batches apart in all; resume with the same world_size"};
      }
    }
  }
  std::ranges::sort(behind);
  return share_out(epoch, std::move(behind), remainder, untouched, shard);
}

}  // namespace headrace::detail::feed
