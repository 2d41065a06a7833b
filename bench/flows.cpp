// Flows that compete: urgent messages beside bulk, and two weighted channels. Both ends spin. The listening
// end times the run, and the bulk goes on until it has reported, so that all of it is under load.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <iterator>
#include <limits>

#include "common/ends.hpp"
#include "common/histogram.hpp"
#include "common/stepwise.hpp"
#include "common/traffic.hpp"

namespace bench {
namespace {

constexpr hr::Tag probe_tag{4};
constexpr hr::Tag tally_tag{5};
constexpr double heavy_weight = 3;
// Not a round figure, so that probes do not keep step with a timer.
constexpr std::chrono::microseconds probe_interval{997};

enum class Case : std::uint64_t { urgent, weights, receive_weights };

/// What the connecting end asks for.
struct Order {
  Case which = Case::urgent;
  Seconds duration{};
  std::uint64_t sizes = 0;
  std::uint64_t working_set = 0;
  MemoryKind memory = MemoryKind::host;

  Plan plan(std::uint64_t size) const { return {size, working_set, memory, 1}; }
};

/// Each channel's messages.
struct Tally {
  std::array<std::uint64_t, 2> messages{};
  Seconds time{};
};

/// It is timed from when it was due, so a sender that the library holds up cannot hide the wait.
struct Probe {
  Clock::time_point due;
  Clock::time_point arrived;
  std::array<std::byte, 48> padding{};
};
static_assert(sizeof(Probe) == 64);

/// Sends probes on a fixed schedule, whether or not the earlier ones are back.
class Prober {
 public:
  Prober(Link& link, Seconds warm_up)
      : mailbox_{link, probe_tag},
        counted_from_{due_ + std::chrono::duration_cast<Clock::duration>(warm_up)} {}

  void send_due() {
    for (const auto now = Clock::now(); due_ <= now; due_ += probe_interval, ++outstanding_) {
      mailbox_.send({.due = due_, .arrived = {}}, hr::Priority::urgent);
    }
  }

  /// True when none is left to come.
  bool take_echoes() {
    while (const std::optional<Probe> echo = mailbox_.take()) {
      const auto now = Clock::now();
      --outstanding_;
      if (echo->due < counted_from_) continue;
      ++samples_;
      one_clock_ = one_clock_ && echo->due <= echo->arrived && echo->arrived <= now;
      one_way_ns_.add(nanoseconds(echo->arrived - echo->due));
      round_trip_ns_.add(nanoseconds(now - echo->due));
    }
    return outstanding_ == 0;
  }

  std::vector<Figure> figures() const {
    const auto us = [this](const Histogram& times, double share, bool known = true) {
      return known && samples_ != 0 ? static_cast<double>(times.percentile(share)) / 1000
                                    : std::numeric_limits<double>::quiet_NaN();
    };
    return {{"probes", "probes", static_cast<double>(samples_), 0},
            {"one_way_p50_us", "one way p50 us", us(one_way_ns_, 0.5, one_clock_), 0},
            {"one_way_p99_us", "p99 us", us(one_way_ns_, 0.99, one_clock_), 0},
            {"round_trip_p50_us", "round trip p50 us", us(round_trip_ns_, 0.5), 0},
            {"round_trip_p99_us", "p99 us", us(round_trip_ns_, 0.99), 0}};
  }

 private:
  static std::uint64_t nanoseconds(std::chrono::nanoseconds time) {
    return static_cast<std::uint64_t>(time.count());
  }

  Mailbox<Probe> mailbox_;
  Histogram one_way_ns_;
  Histogram round_trip_ns_;
  Clock::time_point due_ = Clock::now();
  Clock::time_point counted_from_;
  std::uint64_t outstanding_ = 0;
  std::uint64_t samples_ = 0;
  /// On two hosts there is no one-way time.
  bool one_clock_ = true;
};

using Links = std::vector<Link*>;

std::uint64_t bytes_copied(const Links& links) {
  std::uint64_t bytes = 0;
  for (Link* link : links) bytes += link->stats().bytes_copied;
  return bytes;
}

std::vector<Figure> rates(const Tally& tally, std::size_t size, Case which) {
  const double gbit_each = static_cast<double>(size) * 8e-9 / tally.time.count();
  const double heavy = static_cast<double>(tally.messages[0]) * gbit_each;
  const double light = static_cast<double>(tally.messages[1]) * gbit_each;
  if (which == Case::urgent) return {{"gbit_per_s", "bulk Gbit/s", heavy, 3}};
  return {{"gbit_per_s", "Gbit/s", heavy + light, 3},
          {"heavy_gbit_per_s", "weight 3", heavy, 3},
          {"light_gbit_per_s", "weight 1", light, 3},
          {"ratio", "ratio", heavy / light, 2}};
}

/// The row's figures leave out the warm-up. Its counts of messages and bytes do not.
Row lead_bytes(const Links& links, const Order& order, std::size_t size) {
  Link& link = *links.front();
  link.send_value(std::uint64_t{size});
  std::deque<Source> sources;
  std::vector<hr::ChannelStats> before;
  before.reserve(links.size());
  for (Link* each : links) {
    sources.emplace_back(*each, order.plan(size));
    before.push_back(each->stats());
  }
  const std::uint64_t copied = bytes_copied(links);
  link.await_signal();

  Prober prober{link, warm_up_for(order.duration)};
  Mailbox<Tally> tallies{link, tally_tag};
  std::optional<Tally> measured;
  for (; !measured; measured = tallies.take()) {
    if (order.which == Case::urgent) {
      prober.send_due();
      prober.take_echoes();
    }
    for (Source& source : sources) source.step();
  }
  // Probes that fell due during a last stall would otherwise go uncounted.
  if (order.which == Case::urgent) prober.send_due();
  while (!prober.take_echoes()) continue;

  Row row;
  Tally sent;
  for (std::size_t i = 0; i < links.size(); ++i) {
    while (!sources[i].drained()) continue;
    sent.messages.at(i) = sources[i].sent();
    row.messages += sources[i].sent();
    const auto rails = rail_shares(before[i], links[i]->stats());
    row.rails.insert(row.rails.end(), rails.begin(), rails.end());
  }
  tallies.send(sent);
  row.size = size;
  row.bytes_copied = link.receive_value<std::uint64_t>();
  row.bytes_copied += bytes_copied(links) - copied;
  row.figures = rates(*measured, size, order.which);
  if (order.which == Case::urgent) std::ranges::copy(prober.figures(), std::back_inserter(row.figures));
  return row;
}

/// Returns once every message that was sent has been checked.
void follow_size(const Links& links, const Order& order, std::size_t size) {
  Link& link = *links.front();
  std::deque<Sink> sinks;
  for (Link* each : links) sinks.emplace_back(*each, order.plan(size));
  Mailbox<Probe> probes{link, probe_tag};
  Mailbox<Tally> tallies{link, tally_tag};
  const auto start = Clock::now();
  Tally total;
  const auto step = [&] {
    while (std::optional<Probe> probe = probes.take()) {
      probe->arrived = Clock::now();
      probes.send(*probe, hr::Priority::urgent);
    }
    for (std::size_t i = 0; i < sinks.size(); ++i) {
      sinks[i].step();
      total.messages.at(i) = sinks[i].received();
    }
    total.time = Clock::now() - start;
  };

  link.signal();
  while (total.time < warm_up_for(order.duration)) step();
  const Tally warm = total;
  while (total.time < warm.time + order.duration) step();
  tallies.send(
      {{total.messages[0] - warm.messages[0], total.messages[1] - warm.messages[1]}, total.time - warm.time});

  std::optional<Tally> sent;
  for (; !sent; sent = tallies.take()) step();
  while (total.messages[0] < sent->messages[0] || total.messages[1] < sent->messages[1]) step();
  if (total.messages != sent->messages) throw std::runtime_error("more messages arrived than were sent");
}

/// The run's channels. `second` keeps the light one, where the case has two.
Links open_links(Link& first, std::optional<Link>& second, const Opener& open, Case which) {
  if (which == Case::urgent) return {&first};
  return {&first, &second.emplace(open())};
}

void lead(Link& link, const Opener& open, const Settings& settings) {
  const Order order{static_cast<Case>(settings.chosen_case), Seconds{settings.seconds}, settings.sizes.size(),
                    settings.working_set, settings.memory};
  link.send_value(order);
  std::optional<Link> second;
  const Links links = open_links(link, second, open, order.which);
  if (order.which == Case::weights) link.channel().set_flow({.weight = heavy_weight});
  Report report{settings};
  for (const std::size_t size : settings.sizes) report.add(lead_bytes(links, order, size));
  report.finish();
  link.signal();
}

void follow(Link& link, const Opener& open, const Settings& settings) {
  auto order = link.receive_value<Order>();
  if (settings.memory != MemoryKind::host) order.memory = settings.memory;
  std::optional<Link> second;
  const Links links = open_links(link, second, open, order.which);
  if (order.which == Case::receive_weights) link.channel().set_flow({.weight = heavy_weight});
  for (std::uint64_t i = 0; i < order.sizes; ++i) {
    const auto size = link.receive_value<std::uint64_t>();
    const std::uint64_t copied = bytes_copied(links);
    follow_size(links, order, size);
    link.send_value(bytes_copied(links) - copied);
  }
  // The other end reads the second channel's stats until then.
  link.await_signal();
}

int run(int argc, char** argv) {
  const Identity identity{
      .name = "flows",
      .summary =
          "Measures flows that compete. The bulk is always verified.\n"
          "  urgent           a 64 B urgent message every millisecond, beside bulk on the same channel\n"
          "  weights          two channels that the sender weights 3:1\n"
          "  receive-weights  two channels that the receiver weights 3:1",
      .default_sizes = "4M",
      .cases = {"urgent", "weights", "receive-weights"}};  // in the order of `Case`
  std::optional<Settings> parsed = parse_settings(identity, argc, argv);
  if (!parsed) return EXIT_SUCCESS;
  Settings& settings = *parsed;
  if (settings.memory == MemoryKind::cuda)
    throw std::invalid_argument("--memory cuda is for pingpong and throughput; use host or pinned");
  settings.verify = true;
  return run_ends(identity.name, settings,
                  {.connector = [&](Link& link, const Opener& open) { lead(link, open, settings); },
                   .listener = [&](Link& link, const Opener& open) { follow(link, open, settings); }});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_reporting_failure("flows", [&] { return bench::run(argc, argv); });
}
