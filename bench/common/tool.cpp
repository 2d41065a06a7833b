// The sweep over sizes. A phase is fenced by empty signals, and values cross only outside them, so the
// difference of two readings of a channel's stats counts that phase's payload and nothing else:
//
//   listener                       connector
//   start meter, signal   ---->    start meter
//   run                   <====>   run
//   stop meter            <----    signal
//   signal                ---->    stop meter
//                         <----    signal
//   usage, GPU routes     ---->
#include "tool.hpp"

#include <cstdlib>
#include <ctime>
#include <string>

#include "ends.hpp"
#include "gpu.hpp"
#include "greeting.hpp"

namespace bench {
namespace {

/// A channel that waits for a message which never comes.
struct Bystander {
  explicit Bystander(const Opener& open)
      : link{open()}, receive{link.visit([](auto& channel) {
          return AnyRequest{channel.recv(hr::any_tag, std::span<std::byte>{})};
        })} {}

  Link link;
  AnyRequest receive;
};

std::vector<Bystander> open_bystanders(const Opener& open, std::uint64_t count) {
  std::vector<Bystander> bystanders;
  while (bystanders.size() < count) bystanders.emplace_back(open);
  return bystanders;
}

class Meter {
 public:
  Meter(Link& link, const Traffic& traffic)
      : link_{&link}, traffic_{&traffic}, stats_{link.stats()}, arrivals_{traffic.arrivals()} {}

  Usage usage() const {
    return {.seconds = Seconds{Clock::now() - start_}.count(),
            .cpu_seconds = process_cpu_seconds() - cpu_seconds_,
            .arrivals = traffic_->arrivals() - arrivals_,
            .bytes_copied = link_->stats().bytes_copied - stats_.bytes_copied};
  }

  /// Counts each byte once: what this end sent, and what it received.
  std::vector<RailShare> rails() const { return rail_shares(stats_, link_->stats()); }

  /// Those that carried anything.
  std::vector<RouteShare> gpu_routes() const {
    std::vector<RouteShare> shares;
    for (const hr::GpuRouteStats& now : link_->stats().gpu_routes) {
      RouteShare share{.route = now.route, .bytes = now.bytes_sent + now.bytes_received};
      for (const hr::GpuRouteStats& before : stats_.gpu_routes) {
        if (before.route == now.route && before.reason == now.reason)
          share.bytes -= before.bytes_sent + before.bytes_received;
      }
      now.reason.copy(share.reason.data(), share.reason.size());
      if (share.bytes != 0) shares.push_back(share);
    }
    return shares;
  }

 private:
  Link* link_;
  const Traffic* traffic_;
  hr::ChannelStats stats_;
  std::uint64_t arrivals_;
  double cpu_seconds_ = process_cpu_seconds();
  Clock::time_point start_ = Clock::now();
};

struct Phase {
  Usage connector;
  std::vector<RailShare> rails;
  std::vector<RouteShare> gpu_routes;
  Usage listener;
};

Setup with_memories(Setup setup, const Settings& settings) {
  if (setup.plan.memory == MemoryKind::pinned) setup.destination = hr::Memory::pinned;
  if (setup.plan.memory == MemoryKind::cuda) {
    setup.source = open_gpu(setup.link.host(), settings.device);
    setup.destination = setup.source;
  }
  return setup;
}

Phase lead_phase(Tool& tool, Link& link, Traffic& traffic, Seconds duration, Progress progress) {
  link.await_signal();
  const Meter meter{link, traffic};
  traffic.open();
  tool.run(traffic, duration, progress);
  traffic.close();
  link.signal();
  link.await_signal();
  Phase phase{meter.usage(), meter.rails(), meter.gpu_routes(), {}};
  link.signal();
  phase.listener = link.receive_value<Usage>();
  for (auto left = link.receive_value<std::uint64_t>(); left != 0; --left)
    phase.gpu_routes.emplace_back(link.receive_value<RouteShare>()).at_listener = true;
  return phase;
}

void follow_phase(Tool& tool, Link& link, Traffic& traffic) {
  traffic.open();
  const Meter meter{link, traffic};
  link.signal();
  Progress unshown;
  tool.run(traffic, {}, unshown);
  const Usage usage = meter.usage();
  traffic.close();
  link.signal();
  link.await_signal();
  link.send_value(usage);
  const std::vector<RouteShare> routes = meter.gpu_routes();
  link.send_value(std::uint64_t{routes.size()});
  for (const RouteShare& route : routes) link.send_value(route);
}

Row lead_size(Tool& tool, Link& link, const Plan& plan, const Settings& settings) {
  const Seconds duration{settings.seconds};
  const auto traffic =
      tool.make_traffic(with_memories({link, End::connector, plan, settings.shape}, settings));
  link.send_value(plan);
  traffic->introduce();
  lead_phase(tool, link, *traffic, warm_up_for(duration), {});
  const Phase phase = lead_phase(tool, link, *traffic, duration, {settings, link, plan.size});

  Row row{.size = plan.size,
          .figures = tool.figures(link, *traffic,
                                  {plan.size, settings.shape.operation, phase.connector, phase.listener}),
          .messages = phase.connector.arrivals + phase.listener.arrivals,
          .bytes_copied = phase.connector.bytes_copied + phase.listener.bytes_copied,
          .rails = phase.rails,
          .gpu_routes = phase.gpu_routes,
          .fallbacks = {}};
  for (const auto& fallback : link.stats().fallbacks) row.fallbacks[fallback.what] = fallback.reason;
  return row;
}

void lead_run(Tool& tool, Link& link, const Opener& open, const Settings& settings) {
  greet(link, tool.identity().name, settings);
  const auto bystanders = open_bystanders(open, settings.idle_channels);
  Report report{settings};
  for (const std::size_t size : settings.sizes) {
    const Plan plan{size, settings.working_set, settings.memory, settings.verify ? 1U : 0U};
    report.add(lead_size(tool, link, plan, settings));
  }
  report.finish();
}

void follow_run(Tool& tool, Link& link, const Opener& open, const Settings& settings) {
  const Greeting greeting = take_greeting(link, tool.identity().name, settings);
  const auto bystanders = open_bystanders(open, greeting.idle_channels);
  for (std::uint64_t i = 0; i < greeting.sizes; ++i) {
    auto plan = link.receive_value<Plan>();
    // This end's flags can ask for more than the plan does, and must not be dropped in silence.
    if (settings.memory != MemoryKind::host) plan.memory = settings.memory;
    if (settings.verify && plan.verify == 0)
      throw std::runtime_error("--verify is needed at the connecting end");

    const auto traffic =
        tool.make_traffic(with_memories({link, End::listener, plan, greeting.shape}, settings));
    traffic->introduce();
    follow_phase(tool, link, *traffic);
    follow_phase(tool, link, *traffic);
    tool.tell(link, *traffic);
  }
}

}  // namespace

int run_tool(Tool& tool, int argc, char** argv) {
  const Identity identity = tool.identity();
  return run_reporting_failure(identity.name, [&] {
    const std::optional<Settings> parsed = parse_settings(identity, argc, argv);
    if (!parsed) return EXIT_SUCCESS;
    const Settings& settings = *parsed;
    return run_ends(
        identity.name, settings,
        {.connector = [&](Link& link, const Opener& open) { lead_run(tool, link, open, settings); },
         .listener = [&](Link& link, const Opener& open) { follow_run(tool, link, open, settings); }});
  });
}

double process_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

}  // namespace bench
