// Latency: one message goes back and forth.
#include <chrono>
#include <cstdint>
#include <memory>

#include "common/histogram.hpp"
#include "common/messages.hpp"
#include "common/tool.hpp"

namespace bench {
namespace {

/// Either end. It sends one message for each that it receives.
class RoundTrips final : public Traffic {
 public:
  RoundTrips(const Setup& setup, Histogram& times_ns)
      : end_{setup.end}, out_{setup, in_flight}, in_{setup, in_flight}, times_ns_{&times_ns} {}

  void open() override { in_.open(); }
  void close() override { in_.close(); }
  std::uint64_t arrivals() const override { return in_.received(); }

  void run(Seconds duration, Progress& /*progress*/) override {
    if (end_ == End::connector) {
      time_round_trips(duration);
    } else {
      echo();
    }
  }

 private:
  // The next receive is posted already, so nothing stands between an arrival and the reply.
  static constexpr std::size_t in_flight = 2;

  void time_round_trips(Seconds duration) {
    times_ns_->clear();
    out_.send();
    auto before = Clock::now();
    const auto end = before + std::chrono::duration_cast<Clock::duration>(duration);
    do {
      take_reply();
      out_.send();
      // The rest overlaps the message's flight. From one send to the next is one round trip.
      const auto now = Clock::now();
      in_.repost();
      times_ns_->add(static_cast<std::uint64_t>(std::chrono::nanoseconds{now - before}.count()));
      before = now;
    } while (before < end);
    take_reply();
  }

  void echo() {
    while (in_.take()) {
      out_.send();
      in_.repost();
    }
  }

  void take_reply() {
    if (!in_.take()) throw std::runtime_error("the listening end sent something other than a reply");
  }

  End end_;
  Outbox<hr::Channel> out_;
  Inbox<hr::Channel> in_;
  Histogram* times_ns_;
};

class Pingpong final : public Tool {
 public:
  Identity identity() const override {
    return {"pingpong", "Measures latency: half the round trip of one message.", "8,64K,1M"};
  }

  std::unique_ptr<Traffic> make_traffic(const Setup& setup) override {
    return std::make_unique<RoundTrips>(setup, round_trips_ns_);
  }

  std::vector<Figure> figures(Link& /*link*/, const Traffic& /*traffic*/,
                              const Outcome& /*outcome*/) override {
    const auto one_way_us = [this](double share) {
      return static_cast<double>(round_trips_ns_.percentile(share)) / 2000;
    };
    return {{"p50_us", "p50 us", one_way_us(0.5), 3},
            {"p99_us", "p99 us", one_way_us(0.99), 3},
            {"p999_us", "p99.9 us", one_way_us(0.999), 3}};
  }

 private:
  Histogram round_trips_ns_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Pingpong tool;
  return bench::run_tool(tool, argc, argv);
}
