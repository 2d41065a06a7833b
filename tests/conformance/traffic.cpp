// Seeded random traffic in both directions at once, with every byte checked.
#include <deque>
#include <random>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

constexpr std::size_t tag_count = 4;
constexpr std::size_t largest = 512 * kib;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_{seed} {}

  std::size_t below(std::size_t limit) { return engine_() % limit; }

  // Every order of magnitude is as likely as any other.
  std::size_t size() { return below(largest >> below(20)); }

 private:
  std::mt19937_64 engine_;
};

struct Message {
  std::size_t size;
  std::uint64_t seed;
};

// The traffic in one direction, with a model of what each receive must get.
class Flow {
 public:
  Flow(hr::AnyNode& tx_node, hr::Channel& tx, hr::AnyNode& rx_node, hr::Channel& rx, std::uint64_t seed)
      : tx_{&tx},
        rx_{&rx},
        dice_{seed},
        tx_pool_{allocate(tx_node, 4 * depth * largest)},
        rx_pool_{allocate(rx_node, 4 * depth * largest)},
        next_seed_{seed << 32U} {}

  void step() {
    if (dice_.below(2) == 0 && planned_ - checked_ < depth) plan();
    Lane& lane = lanes_.at(dice_.below(tag_count));
    const hr::Tag lane_tag{static_cast<std::uint64_t>(&lane - lanes_.data())};
    if (dice_.below(2) == 0 && !lane.unsent.empty()) send(lane_tag, take(lane.unsent));
    if (dice_.below(2) == 0 && !lane.unposted.empty()) receive(lane_tag, take(lane.unposted));
    reap();
  }

  [[nodiscard]] std::size_t checked() const { return checked_; }

 private:
  static constexpr std::size_t depth = 24;

  // The messages of one tag. Each is sent and awaited in this order, but either may come first.
  struct Lane {
    std::deque<Message> unsent;
    std::deque<Message> unposted;
  };

  struct Transfer {
    Message message{};
    hr::Buffer memory;
    hr::Request request;
    bool pooled = false;
  };

  static Message take(std::deque<Message>& queue) {
    const Message message = queue.front();
    queue.pop_front();
    return message;
  }

  void plan() {
    const Message message{.size = dice_.size(), .seed = next_seed_++};
    Lane& lane = lanes_.at(dice_.below(tag_count));
    lane.unsent.push_back(message);
    lane.unposted.push_back(message);
    ++planned_;
  }

  // Cuts the memory at random, into slices of the buffer and, on the host, raw spans.
  std::vector<hr::Slice> cut(hr::Buffer& memory) {
    std::vector<hr::Slice> pieces;
    for (std::size_t offset = 0; offset < memory.size();) {
      const std::size_t left = memory.size() - offset;
      const hr::Slice piece = memory.slice(offset, dice_.below(2) == 0 ? left : dice_.below(left + 1));
      const bool raw = dice_.below(3) == 0 && piece.device_data() == nullptr;
      pieces.push_back(raw ? hr::Slice{piece.bytes()} : piece);
      offset += piece.size();
    }
    return pieces;
  }

  void send(hr::Tag lane, Message message) {
    Transfer& transfer = sends_.emplace_back();
    transfer.memory = tx_pool_.acquire(message.size);
    fill(transfer.memory, message.seed);
    transfer.request = tx_->send(lane, cut(transfer.memory));
  }

  void receive(hr::Tag lane, Message message) {
    Transfer& transfer = receives_.emplace_back();
    transfer.message = message;
    transfer.pooled = dice_.below(3) == 0;
    if (!transfer.pooled) transfer.memory = rx_pool_.acquire(message.size + dice_.below(100));
    transfer.request = transfer.pooled ? rx_->recv(lane, rx_pool_) : rx_->recv(lane, cut(transfer.memory));
  }

  // Each test polls a node, so the two nodes also run at random paces.
  void reap() {
    if (std::optional<Transfer> sent = take_if_ended(sends_)) {
      EXPECT_OK(sent->request.wait());
      zero(sent->memory);
    }
    if (std::optional<Transfer> received = take_if_ended(receives_)) {
      const hr::Result got = received->request.wait();
      EXPECT_OK(got);
      EXPECT(got.size == received->message.size);
      const hr::Buffer& memory = received->pooled ? got.buffer : received->memory;
      EXPECT(matches(memory.slice(0, got.size), received->message.seed));
      ++checked_;
    }
  }

  std::optional<Transfer> take_if_ended(std::vector<Transfer>& transfers) {
    if (transfers.empty()) return std::nullopt;
    std::swap(transfers[dice_.below(transfers.size())], transfers.back());
    if (!transfers.back().request.test()) return std::nullopt;
    std::optional<Transfer> ended{std::move(transfers.back())};
    transfers.pop_back();
    return ended;
  }

  hr::Channel* tx_;
  hr::Channel* rx_;
  Dice dice_;
  hr::Pool tx_pool_;
  hr::Pool rx_pool_;
  std::array<Lane, tag_count> lanes_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::uint64_t next_seed_;
  std::size_t planned_ = 0;
  std::size_t checked_ = 0;
};

TEST_CASE("random traffic arrives whole and in order", "[brief]") {
  const std::uint64_t seed = GENERATE(1U, 2U, 3U, 4U);
  CAPTURE(seed);
  Backend chosen = backend();
  chosen.options.cancel_grace = 0ms;                              // the test ends with transfers under way
  if (seed % 2 == 0) chosen.options.max_unread_bytes = 64 * kib;  // so that credit keeps running out
  Link link{chosen};
  Flow there{link.tx_node, link.tx, link.rx_node, link.rx, 2 * seed};
  Flow back{link.rx_node, link.rx, link.tx_node, link.tx, 2 * seed + 1};
  Dice dice{seed};
  const std::size_t enough = 2000 / chosen.shrink;
  CHECK_NOTHROW(repeat_until([&] {
    there.step();
    back.step();
    if (dice.below(16) == 0) link.poll();
    return there.checked() >= enough && back.checked() >= enough;
  }));
}

}  // namespace
}  // namespace test
