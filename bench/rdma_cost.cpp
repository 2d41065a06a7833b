// What Rdma costs the CPU, on a software NIC that completes work at once and moves no payload. Two nodes take
// turns on one thread, and each is charged for its own turns, the NIC's calls included. Prints Markdown
// tables, and exits with 1 if a target is missed. Further arguments are words that a case's name must have.
//   HEADRACE_VERBS=instant soft_verbs rdma_cost [WORD...]
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>
#include <headrace/transport/rdma.hpp>

#include "common/layout.hpp"
#include "verbs/control.hpp"

namespace {

namespace hr = headrace;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t piece_size = 16 << 10;
constexpr std::size_t pieces_in_list = 1024;
constexpr std::size_t message_bytes = 1 << 20;
constexpr std::size_t samples = 21;
constexpr Clock::duration sample_time = 10ms;

soft_verbs::Control& nics() {
  if (soft_verbs::control() == nullptr)
    throw std::runtime_error{"run it as HEADRACE_VERBS=instant soft_verbs rdma_cost"};
  return *soft_verbs::control();
}

enum class Work { send, write, read };
enum class Peers { untrusted, trusted };

struct CostCase {
  std::string name;
  Work work = Work::send;
  hr::Exposure exposure = hr::Exposure::served;
  Peers peers = Peers::untrusted;
  std::string nic = "instant";
  std::size_t in_flight = 1;
  double target_ns = 0;  // zero for none

  [[nodiscard]] bool may_register() const {
    return peers == Peers::untrusted && exposure == hr::Exposure::served;
  }
};

struct CostEnd {
  explicit CostEnd(Peers peers) : node{{.rdma = {.trusted_peers = peers == Peers::trusted}}} {}

  // Makes the calls, and then polls until the node has nothing more to do.
  template <class Calls>
  void take_turn(Calls calls) {
    const Clock::time_point start = Clock::now();
    calls();
    while (node.poll()) {
    }
    spent += Clock::now() - start;
  }

  [[nodiscard]] bool done() const { return std::ranges::all_of(requests, &hr::Request::done); }

  void collect() {
    for (hr::Request& request : requests) {
      if (const hr::Result result = request.wait(); result.error) throw std::system_error{result.error};
    }
    requests.clear();
  }

  hr::Node<hr::Rdma> node;
  hr::Channel channel;
  hr::Buffer memory;
  std::vector<hr::Request> requests;
  Clock::duration spent{};
};

// The initiator sends, writes or reads. The target receives, or owns the window.
class CostRig {
 public:
  explicit CostRig(const CostCase& chosen) : case_{chosen}, initiator_{chosen.peers}, target_{chosen.peers} {
    hr::Listener listener = target_.node.listen("127.0.0.1:0");
    initiator_.channel = initiator_.node.connect(listener.address());
    initiator_.requests.push_back(initiator_.channel.ready());
    run_to_end();
    target_.channel = listener.try_accept(10s).value();
    initiator_.memory = initiator_.node.allocate(bytes_in_round());
    target_.memory = target_.node.allocate(bytes_in_round());
    if (case_.work != Work::send) prepare_list();
  }

  [[nodiscard]] std::size_t units_in_round() const {
    return case_.work == Work::send ? case_.in_flight : pieces_in_list;
  }

  // Gives the nanoseconds for each piece or message, at the initiator and at the target.
  std::array<double, 2> sample() {
    initiator_.spent = target_.spent = {};
    const std::size_t first = rounds_;
    const std::size_t bytes_before = bytes_posted();
    while (initiator_.spent + target_.spent < sample_time) round();
    if (bytes_posted() - bytes_before < (rounds_ - first) * bytes_in_round() ||
        initiator_.channel.stats().bytes_staged + target_.channel.stats().bytes_staged != 0) {
      throw std::runtime_error{case_.name + ": the NIC was not given all the payload in place"};
    }
    const std::chrono::duration<double, std::nano> units{(rounds_ - first) * units_in_round()};
    return {initiator_.spent / units, target_.spent / units};
  }

  [[nodiscard]] std::size_t rounds() const { return rounds_; }

 private:
  static std::size_t bytes_posted() {
    std::size_t bytes = 0;
    for (const soft_verbs::QueuePairCounters& queue_pair : nics().queue_pairs()) bytes += queue_pair.bytes;
    return bytes;
  }

  [[nodiscard]] std::size_t bytes_in_round() const {
    return units_in_round() * (case_.work == Work::send ? message_bytes : piece_size);
  }

  // The pieces are shuffled at both ends, so that few can be merged.
  void prepare_list() {
    window_ = target_.channel.expose(target_.memory, hr::Access::read_write, case_.exposure);
    // A first round that overtook the keys would be served, and could be all of the warm-up.
    target_.requests.push_back(target_.channel.flush());
    run_to_end();
    const bench::Layout local{bytes_in_round(), piece_size, bench::Side::source};
    const bench::Layout remote{bytes_in_round(), piece_size, bench::Side::destination};
    std::vector<hr::ListPiece> pieces;
    pieces.reserve(pieces_in_list);
    for (std::size_t index = 0; index < pieces_in_list; ++index)
      pieces.emplace_back(initiator_.memory.slice(local[index].in_memory, piece_size),
                          remote[index].in_memory);
    list_ = pieces;
  }

  void round() {
    if (case_.work == Work::send) {
      target_.take_turn([&] {
        for (std::size_t slot = 0; slot < case_.in_flight; ++slot)
          target_.requests.push_back(target_.channel.recv(hr::Tag{1}, message_in(target_, slot)));
      });
    }
    initiator_.take_turn([&] {
      for (std::size_t slot = 0; slot < case_.in_flight; ++slot) initiator_.requests.push_back(start(slot));
    });
    run_to_end();
    ++rounds_;
  }

  static hr::Slice message_in(CostEnd& end, std::size_t slot) {
    return end.memory.slice(slot * message_bytes, message_bytes);
  }

  hr::Request start(std::size_t slot) {
    hr::Channel& channel = initiator_.channel;
    if (case_.work == Work::send) return channel.send(hr::Tag{1}, message_in(initiator_, slot));
    return case_.work == Work::write ? channel.write(window_.token(), list_)
                                     : channel.read(window_.token(), list_);
  }

  void run_to_end() {
    const Clock::time_point deadline = Clock::now() + 10s;
    do {
      if (Clock::now() > deadline) throw std::runtime_error{case_.name + ": a request does not end"};
      for (CostEnd* const end : {&target_, &initiator_}) {
        end->take_turn([] {});
        if (!end->requests.empty() && end->done()) end->take_turn([&] { end->collect(); });
      }
    } while (!initiator_.requests.empty() || !target_.requests.empty());
  }

  CostCase case_;
  CostEnd initiator_;
  CostEnd target_;
  hr::Window window_;
  hr::PieceList list_;
  std::size_t rounds_ = 0;
};

// Prints a row, and gives whether its targets are met.
bool measure_cost(const CostCase& chosen) {
  nics().use_nics(chosen.nic);
  CostRig rig{chosen};
  rig.sample();
  const std::size_t first_round = rig.rounds();
  const std::size_t registered = nics().counters().registrations;
  std::array<std::vector<double>, 2> costs;
  for (std::size_t count = 0; count < samples; ++count) {
    const std::array<double, 2> sample = rig.sample();
    costs[0].push_back(sample[0]);
    costs[1].push_back(sample[1]);
  }
  const std::size_t registrations = nics().counters().registrations - registered;
  const std::size_t units = (rig.rounds() - first_round) * rig.units_in_round();

  bool fast = true;
  std::cout << "| " << chosen.name << std::fixed << std::setprecision(0);
  for (std::vector<double>& cost : costs) {
    std::ranges::sort(cost);
    fast = fast && (chosen.target_ns == 0 || cost[samples / 2] <= chosen.target_ns);
    std::cout << " | " << cost[samples / 2] << " (" << cost.front() << "-" << cost.back() << ")";
  }
  std::cout << " | ";
  if (chosen.target_ns != 0) std::cout << "≤ " << chosen.target_ns << (fast ? "" : ": **missed**");
  const bool frugal = chosen.may_register() || registrations == 0;
  std::cout << " | " << registrations << " in " << units << (frugal ? "" : ": **missed**") << " |\n"
            << std::flush;
  return fast && frugal;
}

std::vector<CostCase> cost_cases() {
  constexpr double piece_target = 150;
  constexpr double message_target = 2000;
  const std::string no_windows = "instant,windows=0";
  constexpr hr::Exposure served = hr::Exposure::served;
  std::vector<CostCase> cases;
  for (const Work work : {Work::write, Work::read}) {
    const std::string name = work == Work::write ? "16 KiB piece, write, " : "16 KiB piece, read, ";
    cases.push_back(
        {.name = name + "direct", .work = work, .exposure = hr::Exposure::direct, .target_ns = piece_target});
    cases.push_back({name + "served", work});
    cases.push_back({name + "served, trusted", work, served, Peers::trusted});
    cases.push_back({name + "served, trusted, no windows", work, served, Peers::trusted, no_windows});
  }
  const std::string name = "1 MiB message, ";
  cases.push_back({.name = name + "one at a time", .target_ns = message_target});
  cases.push_back({.name = name + "8 at a time", .in_flight = 8, .target_ns = message_target});
  cases.push_back({.name = name + "trusted", .peers = Peers::trusted, .target_ns = message_target});
  cases.push_back({.name = name + "trusted, no windows",
                   .peers = Peers::trusted,
                   .nic = no_windows,
                   .target_ns = message_target});
  return cases;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    nics();
    std::vector<CostCase> cases = cost_cases();
    for (const char* const word : std::span{argv + 1, argv + argc})
      std::erase_if(cases, [&](const CostCase& one) { return one.name.find(word) == std::string::npos; });
    if (cases.empty()) throw std::invalid_argument{"no case has all those words in its name"};
    std::cout << "CPU cost on a NIC that only pretends, in ns: the median of " << samples
              << " samples, and their range. These are not speeds.\n\n"
                 "| for each | initiator or sender | owner or receiver | target | registrations |\n"
                 "| --- | --- | --- | --- | --- |\n";
    bool met = true;
    for (const CostCase& one : cases) met = measure_cost(one) && met;
    return met ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "rdma_cost: " << error.what() << '\n';
    return 2;
  }
}
