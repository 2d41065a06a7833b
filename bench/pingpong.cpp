// Latency: one message goes back and forth.
#include <chrono>
#include <cstdint>

#include "common/histogram.hpp"
#include "common/tool.hpp"

namespace bench {
namespace {

class Pingpong final : public Tool {
 public:
  Identity identity() const override {
    return {"pingpong", "Measures latency: half the round trip of one message.", "8,64K,1M"};
  }

  bool replies() const override { return true; }

  // The next receive is posted already, so nothing stands between an arrival and the reply.
  std::size_t in_flight(std::size_t /*size*/) const override { return 2; }

  void lead(Traffic& traffic, Seconds duration) override {
    round_trips_ns_.clear();
    traffic.out.send();
    auto before = Clock::now();
    const auto end = before + std::chrono::duration_cast<Clock::duration>(duration);
    do {
      take_reply(traffic.in);
      traffic.out.send();
      // The rest overlaps the message's flight. From one send to the next is one round trip.
      const auto now = Clock::now();
      traffic.in.repost();
      round_trips_ns_.add(static_cast<std::uint64_t>(std::chrono::nanoseconds{now - before}.count()));
      before = now;
    } while (before < end);
    take_reply(traffic.in);
  }

  void follow(Traffic& traffic) override {
    while (traffic.in.take()) {
      traffic.out.send();
      traffic.in.repost();
    }
  }

  std::vector<Figure> figures(Link& /*link*/, const Outcome& /*outcome*/) override {
    const auto one_way_us = [this](double share) {
      return static_cast<double>(round_trips_ns_.percentile(share)) / 2000;
    };
    return {{"p50_us", "p50 us", one_way_us(0.5), 3},
            {"p99_us", "p99 us", one_way_us(0.99), 3},
            {"p999_us", "p99.9 us", one_way_us(0.999), 3}};
  }

 private:
  static void take_reply(Inbox& inbox) {
    if (!inbox.take()) throw std::runtime_error("the listening end sent something other than a reply");
  }

  Histogram round_trips_ns_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Pingpong tool;
  return bench::run_tool(tool, argc, argv);
}
