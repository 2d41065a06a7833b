// A loader's saved state.
#include <headrace/feed/plan/resume.hpp>

#include "fuzz/target.hpp"

namespace fuzz {
namespace {

using in::feed::SavedState;

enum class StateForm : std::uint8_t { as_it_is, with_check, from_fields };

SavedState state_from_fields(Input& input) {
  SavedState state{{input.number(), input.number()},
                   {input.number(), input.number(), input.number(), input.byte() % 2 != 0},
                   {input.number(), input.number(), {}, input.byte() % 2 != 0}};
  for (int count = 0; count < 64 && !input.empty(); ++count) state.cursor.ahead.insert(input.number());
  return state;
}

bool state_reads(const std::string& text) {
  try {
    return SavedState::decode(text).encode() == text;
  } catch (const hr::Error&) {
    return false;
  }
}

void fuzz_state(Input input) {
  const StateForm form = input.choice(StateForm::from_fields);
  in::feed::Shard shard{0, 0, input.number() % 0xffffffff + 1};
  shard.rank = input.number() % shard.world_size;
  std::string text =
      form == StateForm::from_fields ? state_from_fields(input).encode() : std::string{text_of(input.rest())};
  if (form == StateForm::with_check) text += " check=" + std::to_string(in::feed::fingerprint(text));

  try {
    const SavedState state = SavedState::decode(text_of(block_of(std::as_bytes(std::span{text}))));
    require(text.find(state.encode()) != std::string::npos, "only what was written is read");
    require(state.cursor.ahead.size() <= in::feed::Cursor::max_ahead, "a state is small");
    shard.seed = state.shard.seed;
    shard.pad = state.shard.pad;
    shard.uneven = state.shard.uneven;
    in::feed::Cursor cursor = in::feed::resume_from(state, shard);
    const std::uint64_t steps = shard.steps(state.dataset.batches, cursor.remainder);
    const std::string again = SavedState{state.dataset, shard, cursor}.encode();
    require(state_reads(again), "a resumed state can be saved");
    require(cursor.next <= steps, "a cursor is within its epoch");
    if (cursor.next == steps) return;
    require(shard.index(cursor.next, state.dataset.batches, cursor.remainder) < state.dataset.batches,
            "a step has a batch");
    cursor.consume(cursor.next);
    require(cursor.next <= steps, "a cursor stays within its epoch");
  } catch (const hr::Error& error) {
    require(error.code() == hr::Errc::bad_state, "a damaged state gives bad_state");
    require_plain(error.what());
  }
}

std::vector<std::string> state_seeds() {
  const std::string text = SavedState{{5, 100}, {7, 1, 2, true}, {3, 10, {12, 13, 14, 20}, true}}.encode();
  const std::string resumed =
      SavedState{{5, 100}, {7, 1, 2, false, true}, {3, 1, {}, false, {40, {0, 1, 9, 30}}}}.encode();
  return {script(StateForm::as_it_is, 1, 1) + text,
          script(StateForm::with_check, 2, 1) + resumed.substr(0, resumed.rfind(' ')),
          script(StateForm::with_check, 1, 1) + text.substr(0, text.rfind(' ')),
          script(StateForm::from_fields, 3, 0, 5, 100, 7, 1, 2, 0, 3, 10, 0)};
}

const bool has_state = enrol("state", {fuzz_state, state_seeds});

}  // namespace
}  // namespace fuzz
