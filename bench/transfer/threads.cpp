// What threads cost: those that post to an engine, and the engine's own.
#include <pthread.h>

#include <array>
#include <ctime>
#include <future>
#include <mutex>

#include "../common/layout.hpp"
#include "trials.hpp"

namespace bench::transfer {
namespace {

constexpr std::size_t posted_size = std::size_t{64} << 10;

/// Receives on a node of its own until the channel closes. Gives the messages a second, after a warm-up.
double receive_until_closed(const Trial& trial, const std::string& address) {
  hr::AnyNode node = trial.make_node();
  hr::Channel channel = node.connect(address);
  hr::Buffer destination = touched_buffer(node, posted_size);
  std::array<hr::Request, 128> receives;
  for (hr::Request& receive : receives) receive = channel.recv(data_tag, destination);
  require_success(channel.ready().wait());

  const auto counted_from = Clock::now() + trial.duration / 5;
  double counted = 0;
  for (std::size_t oldest = 0;; oldest = (oldest + 1) % receives.size()) {
    const hr::Result got = receives[oldest].wait();
    if (got.error == hr::Errc::closed) break;
    require_success(got);
    receives[oldest] = channel.recv(data_tag, destination);
    if (Clock::now() >= counted_from) ++counted;
  }
  const Seconds elapsed = Clock::now() - counted_from;
  require_success(channel.close().wait());
  return counted / elapsed.count();
}

/// Keeps 8 sends in flight until `end`. It makes every call inside `guarded`.
template <class Channel>
void post_until(std::chrono::time_point<Clock, Seconds> end, Channel& channel, hr::ConstSlice source,
                const auto& guarded) {
  std::array<RequestOf<Channel>, 8> sends;
  std::error_code failure;
  // A node's requests must be gone before the guard is left for good, so nothing throws until then.
  const auto settle = [&](RequestOf<Channel>& send) {
    const std::error_code error = send ? send.wait().error : std::error_code{};
    if (error) failure = error;
    send = {};
  };
  for (std::size_t oldest = 0; !failure && Clock::now() < end; oldest = (oldest + 1) % sends.size()) {
    guarded([&] {
      settle(sends[oldest]);
      sends[oldest] = channel.send(data_tag, source);
    });
  }
  guarded([&] { std::ranges::for_each(sends, settle); });
  if (failure) throw std::system_error{failure};
}

double rate_of_posters(const Trial& trial, auto host, const auto& guarded) {
  auto listener = host.listen("127.0.0.1:0");
  auto rate = std::async(std::launch::async, receive_until_closed, trial, listener.address());
  auto channel = listener.try_accept(hr::Options{}.handshake_timeout).value();
  const hr::Buffer source = touched_buffer(host, posted_size);
  const auto end = Clock::now() + trial.duration * 1.2;
  std::vector<std::future<void>> posters(trial.count);
  for (std::future<void>& poster : posters)
    poster = std::async(std::launch::async, [&] { post_until(end, channel, source, guarded); });
  for (std::future<void>& poster : posters) poster.get();
  require_success(channel.close().wait());
  return rate.get();
}

/// An engine, and the CPU clock of each of its threads.
class TimedEngine {
 public:
  explicit TimedEngine(const Trial& trial)
      : engine_{[&](const hr::Options& options) {
                  pthread_getcpuclockid(pthread_self(), &clocks_.emplace_back());
                  return trial.make_node(options);
                },
                // Threads that spin would be charged for the time that they wait for a core.
                hr::Options{.max_spin = {}},
                hr::EngineOptions{.threads = static_cast<unsigned>(trial.count)}} {}

  hr::AnyEngine& engine() { return engine_; }

  struct Share {
    double cpu_seconds;
    double bytes;
  };

  /// Since the engine started.
  std::vector<Share> shares(const hr::EngineChannel& channel) const {
    std::vector<Share> all;
    for (const hr::ChannelStats& stats : channel.stats_by_thread()) {
      timespec time{};
      clock_gettime(clocks_.at(all.size()), &time);
      all.push_back({static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9),
                     static_cast<double>(stats.bytes_sent + stats.bytes_received)});
    }
    return all;
  }

 private:
  std::vector<clockid_t> clocks_;
  hr::AnyEngine engine_;
};

void add_shares(Figures& figures, const std::string& end, const std::vector<TimedEngine::Share>& before,
                const std::vector<TimedEngine::Share>& after) {
  for (std::size_t thread = 0; thread < after.size(); ++thread) {
    const std::string name = end + '_' + std::to_string(thread);
    figures.emplace_back(name + "_cpu_s", after[thread].cpu_seconds - before[thread].cpu_seconds);
    figures.emplace_back(name + "_gb", (after[thread].bytes - before[thread].bytes) / 1e9);
  }
}

hr::PieceList shuffled_list(hr::Buffer& local, std::size_t piece) {
  const Layout here{local.size(), piece, Side::source};
  const Layout there{local.size(), piece, Side::destination};
  std::vector<hr::ListPiece> pieces;
  pieces.reserve(here.pieces());
  for (std::size_t index = 0; index < here.pieces(); ++index)
    pieces.emplace_back(local.slice(here[index].in_memory, piece), there[index].in_memory);
  return pieces;
}

}  // namespace

Figures measure_posters(const Trial& trial) {
  trial.require_variant({"engine", "mutex"});
  double rate = 0;
  if (trial.variant == "engine") {
    const auto make_node = [&](const hr::Options& options) { return trial.make_node(options); };
    rate = rate_of_posters(trial, hr::AnyEngine{make_node}, [](const auto& calls) { calls(); });
  } else {
    std::mutex mutex;
    rate = rate_of_posters(trial, trial.make_node(), [&](const auto& calls) {
      const std::scoped_lock lock{mutex};
      calls();
    });
  }
  return {{"gbit_per_s", rate * posted_size * 8e-9}};
}

Figures measure_shares(const Trial& trial) {
  constexpr std::size_t size = std::size_t{256} << 20;
  trial.require_variant({"write", "read"});
  const bool writes = trial.variant == "write";
  TimedEngine initiator{trial};
  TimedEngine owner{trial};
  hr::EngineListener listener = owner.engine().listen("127.0.0.1:0");
  hr::EngineChannel dialled = initiator.engine().connect(listener.address());
  require_success(dialled.ready().wait());
  const hr::EngineChannel accepted = listener.accept();
  hr::Buffer local = touched_buffer(initiator.engine(), size);
  hr::Buffer remote = touched_buffer(owner.engine(), size);
  const hr::EngineWindow window = owner.engine().expose(remote);
  const hr::PieceList list = shuffled_list(local, std::size_t{16} << 10);
  const auto transfer_for = [&](Seconds duration) {
    const auto end = Clock::now() + duration;
    do {
      require_success(
          (writes ? dialled.write(window.token(), list) : dialled.read(window.token(), list)).wait());
    } while (Clock::now() < end);
  };

  transfer_for(trial.duration / 5);
  const auto initiator_before = initiator.shares(dialled);
  const auto owner_before = owner.shares(accepted);
  const auto start = Clock::now();
  transfer_for(trial.duration);
  Figures figures{{"seconds", Seconds{Clock::now() - start}.count()}};
  add_shares(figures, "initiator", initiator_before, initiator.shares(dialled));
  add_shares(figures, "owner", owner_before, owner.shares(accepted));
  return figures;
}

}  // namespace bench::transfer
