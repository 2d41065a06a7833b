// The sweep over sizes. A phase is fenced by empty signals, and values cross only outside them, so the
// difference of two readings of a channel's stats counts that phase's payload and nothing else:
//
//   listener                       connector
//   start meter, signal   ---->    start meter
//   follow                <====>   lead
//   stop meter            <----    signal
//   signal                ---->    stop meter
//                         <----    signal
//   usage, GPU routes     ---->
#include "tool.hpp"

#include <array>
#include <cstdlib>
#include <ctime>
#include <string>

#include "ends.hpp"
#include "gpu.hpp"

namespace bench {
namespace {

/// The first message of a run.
struct Greeting {
  std::array<char, 16> tool{};
  std::uint64_t sizes = 0;
  std::uint64_t idle_channels = 0;
};

Greeting greeting_of(const Tool& tool, const Settings& settings) {
  Greeting greeting{.sizes = settings.sizes.size(), .idle_channels = settings.idle_channels};
  tool.identity().name.copy(greeting.tool.data(), greeting.tool.size());
  return greeting;
}

/// A channel that waits for a message which never comes.
struct Bystander {
  explicit Bystander(const Opener& open)
      : link{open()}, receive{link.channel().recv(hr::any_tag, std::span<std::byte>{})} {}

  Link link;
  hr::Request receive;
};

std::vector<Bystander> open_bystanders(const Opener& open, std::uint64_t count) {
  std::vector<Bystander> bystanders;
  while (bystanders.size() < count) bystanders.emplace_back(open);
  return bystanders;
}

class Meter {
 public:
  Meter(Link& link, const Inbox& inbox)
      : link_{&link}, inbox_{&inbox}, stats_{link.channel().stats()}, received_{inbox.received()} {}

  Usage usage() const {
    return {.seconds = Seconds{Clock::now() - start_}.count(),
            .cpu_seconds = process_cpu_seconds() - cpu_seconds_,
            .messages_received = inbox_->received() - received_,
            .bytes_copied = link_->channel().stats().bytes_copied - stats_.bytes_copied};
  }

  /// Counts each byte once: what this end sent, and what it received.
  std::vector<RailShare> rails() const { return rail_shares(stats_, link_->channel().stats()); }

  /// Those that carried anything.
  std::vector<RouteShare> gpu_routes() const {
    std::vector<RouteShare> shares;
    for (const hr::GpuRouteStats& now : link_->channel().stats().gpu_routes) {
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
  const Inbox* inbox_;
  hr::ChannelStats stats_;
  std::uint64_t received_;
  double cpu_seconds_ = process_cpu_seconds();
  Clock::time_point start_ = Clock::now();
};

struct Phase {
  Usage connector;
  std::vector<RailShare> rails;
  std::vector<RouteShare> gpu_routes;
  Usage listener;
};

struct Memories {
  hr::Memory source = hr::Memory::host;
  hr::Memory destination = hr::Memory::host;
};

Memories memories_of(Link& link, const Plan& plan, const Settings& settings) {
  if (plan.memory == MemoryKind::pinned) return {.destination = hr::Memory::pinned};
  if (plan.memory != MemoryKind::cuda) return {};
  const hr::Memory gpu = open_gpu(link.node(), settings.device);
  return {gpu, gpu};
}

Phase lead_phase(Tool& tool, Link& link, Traffic& traffic, Seconds duration) {
  link.await_signal();
  const Meter meter{link, traffic.in};
  traffic.in.open();
  tool.lead(traffic, duration);
  traffic.in.close();
  link.signal();
  link.await_signal();
  Phase phase{meter.usage(), meter.rails(), meter.gpu_routes(), {}};
  link.signal();
  phase.listener = link.receive<Usage>();
  for (auto left = link.receive<std::uint64_t>(); left != 0; --left)
    phase.gpu_routes.emplace_back(link.receive<RouteShare>()).at_listener = true;
  return phase;
}

void follow_phase(Tool& tool, Link& link, Traffic& traffic) {
  traffic.in.open();
  const Meter meter{link, traffic.in};
  link.signal();
  tool.follow(traffic);
  const Usage usage = meter.usage();
  traffic.in.close();
  link.signal();
  link.await_signal();
  link.send(usage);
  const std::vector<RouteShare> routes = meter.gpu_routes();
  link.send(std::uint64_t{routes.size()});
  for (const RouteShare& route : routes) link.send(route);
}

Row lead_size(Tool& tool, Link& link, const Plan& plan, const Settings& settings) {
  const Seconds duration{settings.seconds};
  const std::size_t in_flight = tool.in_flight(plan.size);
  const Memories memories = memories_of(link, plan, settings);
  Traffic traffic{{link, plan, in_flight, memories.source},
                  tool.replies() ? Inbox{link, plan, in_flight, memories.destination} : Inbox{}};
  link.send(plan);
  lead_phase(tool, link, traffic, warm_up_for(duration));
  traffic.out.watch({settings, link.channel(), plan.size});
  const Phase phase = lead_phase(tool, link, traffic, duration);

  Row row{.size = plan.size,
          .figures = tool.figures(link, {plan.size, phase.connector, phase.listener}),
          .messages = phase.connector.messages_received + phase.listener.messages_received,
          .bytes_copied = phase.connector.bytes_copied + phase.listener.bytes_copied,
          .rails = phase.rails,
          .gpu_routes = phase.gpu_routes,
          .fallbacks = {}};
  for (const auto& fallback : link.channel().stats().fallbacks)
    row.fallbacks[fallback.what] = fallback.reason;
  return row;
}

void lead_run(Tool& tool, Link& link, const Opener& open, const Settings& settings) {
  link.send(greeting_of(tool, settings));
  const auto bystanders = open_bystanders(open, settings.idle_channels);
  Report report{settings};
  for (const std::size_t size : settings.sizes) {
    const Plan plan{size, settings.working_set, settings.memory, settings.verify ? 1U : 0U};
    report.add(lead_size(tool, link, plan, settings));
  }
  report.finish();
}

void follow_run(Tool& tool, Link& link, const Opener& open, const Settings& settings) {
  const auto greeting = link.receive<Greeting>();
  if (greeting.tool != greeting_of(tool, settings).tool) {
    throw std::runtime_error("the connecting end is not " + tool.identity().name);
  }
  const auto bystanders = open_bystanders(open, greeting.idle_channels);
  for (std::uint64_t i = 0; i < greeting.sizes; ++i) {
    auto plan = link.receive<Plan>();
    // This end's flags can ask for more than the plan does, and must not be dropped in silence.
    if (settings.memory != MemoryKind::host) plan.memory = settings.memory;
    if (settings.verify && plan.verify == 0)
      throw std::runtime_error("--verify is needed at the connecting end");

    const std::size_t in_flight = tool.in_flight(plan.size);
    const Memories memories = memories_of(link, plan, settings);
    Traffic traffic{tool.replies() ? Outbox{link, plan, in_flight, memories.source} : Outbox{},
                    {link, plan, in_flight, memories.destination}};
    follow_phase(tool, link, traffic);
    follow_phase(tool, link, traffic);
    tool.tell(link);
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
