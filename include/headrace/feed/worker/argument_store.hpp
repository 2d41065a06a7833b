#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/feed/protocol/messages.hpp"

namespace headrace::detail::feed {

/// Copies the arguments of one trainer's jobs, and bounds the memory that they take together. It belongs to
/// the progress thread. A copy may be dropped on any thread, and after the store has gone.
class ArgumentStore {
 public:
  using Copy = std::shared_ptr<const std::vector<std::byte>>;

  /// A loader asks for far less than the default at once, but a job that it has dropped may still be running.
  explicit ArgumentStore(std::size_t capacity = 16 * max_arguments) : capacity_{capacity} {}

  /// Gives null if there is no room.
  [[nodiscard]] Copy keep(ConstBytes arguments) {
    if (*used_ + arguments.size() > capacity_) return nullptr;
    const auto entry = std::make_shared<const Entry>(arguments, used_);
    return {entry, &entry->bytes};
  }

 private:
  using Counter = std::shared_ptr<std::atomic<std::size_t>>;

  struct Entry {
    Entry(ConstBytes arguments, Counter counter)
        : bytes{arguments.begin(), arguments.end()}, used{std::move(counter)} {
      *used += bytes.size();
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { *used -= bytes.size(); }

    const std::vector<std::byte> bytes;
    const Counter used;
  };

  const std::size_t capacity_;
  const Counter used_ = std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace headrace::detail::feed
