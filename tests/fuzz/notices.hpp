#pragma once

#include <headrace/channel/wire/frames.hpp>
#include <map>
#include <set>

#include "fuzz/target.hpp"

namespace fuzz {

// Checks that no notice leaves before the peer has said `done` for its write. Each write that has a notice
// goes to a window key of its own, which is also the notice's tag.
class NoticeCheck {
 public:
  std::uint64_t next_key() { return ++last_key_; }

  void on_posted(in::FrameHeader head, in::ConstBytes body) {
    using enum in::FrameType;
    const in::FrameType type = in::type_of(head);
    if (type == write || type == write_inline || type == write_list) {
      key_of_transfer_[head.word] = in::load<std::uint64_t>(body.data());
    } else if (type == message || type == announce) {
      const std::uint64_t tag = type == message ? head.word : in::load<std::uint64_t>(body.data());
      require(tag <= first_key || is_done(tag), "a notice follows its write's `done`");
    }
  }

  // A striped channel may keep the frame until later, so it counts even before the write is posted.
  void on_delivered(in::FrameHeader head) {
    if (in::type_of(head) == in::FrameType::done && in::code_of(head) == hr::Errc{}) done_.insert(head.word);
  }

 private:
  // The tags of other messages are lower.
  static constexpr std::uint64_t first_key = 1000;

  [[nodiscard]] bool is_done(std::uint64_t key) const {
    return std::ranges::any_of(key_of_transfer_, [&](const auto& write) {
      return write.second == key && done_.contains(write.first);
    });
  }

  std::uint64_t last_key_ = first_key;
  std::map<std::uint64_t, std::uint64_t> key_of_transfer_;
  std::set<std::uint64_t> done_;
};

}  // namespace fuzz
