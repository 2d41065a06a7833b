// Batches in which every word depends on the index, and a count of their arrivals at any process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include <headrace/feed.hpp>

#include "../common/link.hpp"
#include "process.hpp"

namespace bench::feed {

/// Make it before the processes that use it.
class Ledger {
 public:
  Ledger(std::uint64_t batches, std::size_t batch_bytes)
      : words_{batch_bytes / sizeof(std::uint64_t)}, arrivals_{batches} {}

  void write(hr::feed::BatchId id, hr::feed::BatchWriter& out) const {
    const std::span words = out.add<std::uint64_t>("words", {words_});
    for (std::size_t at = 0; at < words.size(); ++at) words[at] = word(id.index, at);
  }

  /// Throws unless every word is right.
  void enter(const hr::feed::Batch& batch) {
    const std::uint64_t index = batch.id().index;
    const std::span words = batch["words"].as<std::uint64_t>();
    std::uint64_t wrong_bits = 0;
    for (std::size_t at = 0; at < words.size(); ++at) wrong_bits |= words[at] ^ word(index, at);
    if (index >= arrivals_.size() || words.size() != words_ || wrong_bits != 0)
      throw std::runtime_error("batch " + std::to_string(index) + " is not what its worker was to send");
    ++arrivals_[index];
  }

  void require_each_once() const {
    for (std::size_t index = 0; index < arrivals_.size(); ++index) {
      if (const std::uint32_t times = arrivals_[index]; times != 1)
        throw std::runtime_error("batch " + std::to_string(index) + " came " + std::to_string(times) +
                                 " times");
    }
  }

 private:
  std::uint64_t word(std::uint64_t index, std::size_t at) const {
    return (index * words_ + at + 1) * 0x9e3779b97f4a7c15U;
  }

  std::size_t words_;
  SharedCounters arrivals_;
};

}  // namespace bench::feed
