// Two simulated transports for hr::Node. They take every liberty that seam/rail.hpp allows.
#pragma once

#include <memory>
#include <optional>

#include "sim/harness/network.hpp"

namespace test::sim {

class Rail;

// What a node's drivers share. Its clock runs ahead of the world's while its core is busy.
struct Machine {
  Network* network = nullptr;
  Instant now;
  Duration cpu_used{};
  Duration host_timeout{};
  std::vector<Rail*> rails;
  // These belong to the offload transport. A dialled address leads to the first.
  std::vector<hr::detail::Nic> nics;

  // A driver's constructor takes no argument of the test's, so it finds its machine here.
  static inline Machine* being_built = nullptr;
};

class Rail {
 public:
  Rail(Machine& machine, hr::detail::RailSink& sink, Connection& connection, std::size_t side,
       std::string nic);
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;
  ~Rail();

  bool post(hr::detail::FrameHeader head, hr::detail::ConstBytes body);
  std::size_t post(hr::detail::ChunkHeader place, hr::detail::Piece source);
  [[nodiscard]] hr::detail::RailReport report() const {
    return {nic_.empty() ? "simulated" : nic_, 0, 0, {}};
  }
  [[nodiscard]] std::string_view nic() const { return nic_; }
  [[nodiscard]] std::optional<hr::detail::PathSample> sample_path() const;

  [[nodiscard]] bool offload() const { return sink_.lane().capabilities.offload; }
  bool transmit();
  bool poll();
  // When a poll will next have work.
  [[nodiscard]] Instant next_work() const;

 private:
  struct Posted {
    hr::detail::ChunkHeader place;
    hr::detail::Piece source;
    std::size_t sent = 0;
  };

  [[nodiscard]] bool flawed(Flaw flaw) const { return network_.flaw == flaw; }
  [[nodiscard]] bool can_transmit() const;
  [[nodiscard]] Instant heard(Instant time) const;
  [[nodiscard]] Instant next_arrival() const;
  [[nodiscard]] Instant next_release() const;
  [[nodiscard]] Instant gives_up_at() const;
  void send(Packet packet);
  void send_signal(Packet::Kind kind);
  void send_payload();
  bool receive(const Packet& packet);
  bool place(const Packet& packet);
  void charge(const Packet& packet);
  void fail(hr::detail::Failure why);

  Machine& machine_;
  Network& network_;
  hr::detail::RailSink& sink_;
  Connection& connection_;
  const CableSpec& spec_;
  std::size_t side_;
  std::string nic_;
  Pipe& out_;
  Pipe& in_;
  std::deque<Packet> frames_;
  std::deque<Posted> chunks_;
  // Plain addresses, as a NIC holds them: they stay good for writing whatever becomes of the request.
  std::vector<hr::detail::Piece> claimed_;
  bool refused_ = false;
  bool down_ = false;
};

template <bool offload>
struct Transport : hr::detail::TransportName {
  static constexpr hr::detail::Capabilities capabilities{.name = offload ? "offload" : "cpu",
                                                         .eager_limit = offload ? 4 * kib : 8 * kib,
                                                         .offload = offload,
                                                         .parallel_connections = !offload};

  template <class Sink>
  class Driver {
   public:
    using Rail = sim::Rail;

    explicit Driver(hr::detail::DriverContext /*context*/) : machine_{*Machine::being_built} {}

    std::unique_ptr<Rail> offer(Sink& sink, const hr::detail::RailParams& plan, std::string& offer) {
      Network& network = *machine_.network;
      offer = std::to_string(network.connections.size());
      Connection& connection = network.connections.emplace_back();
      const auto& chosen = sink.lane().chosen_nics;
      connection.cable = chosen ? &network.cable_between(chosen->peers, chosen->own)
                                : &network.cables.at(plan.local.host() + std::string{capabilities.name});
      connection.extra = sink.lane().extra();
      if (connection.cable->broken || (connection.extra && connection.cable->refuses_extra_connections))
        connection.fails_at.fill(machine_.now + 1ms);
      return std::make_unique<Rail>(machine_, sink, connection, acceptor, nic_for(plan));
    }

    std::unique_ptr<Rail> dial(Sink& sink, const hr::detail::RailParams& plan) {
      Connection& connection = machine_.network->connections.at(std::stoul(plan.offer));
      return std::make_unique<Rail>(machine_, sink, connection, dialler, nic_for(plan));
    }

    void flush() { for_own_rails(&Rail::transmit); }
    bool poll() { return for_own_rails(&Rail::poll); }
    static bool arm() { return false; }  // nothing would move the clock while it slept
    [[nodiscard]] static std::string describe() { return "simulated"; }
    [[nodiscard]] std::vector<hr::detail::Nic> nics() const {
      return offload ? machine_.nics : std::vector<hr::detail::Nic>{};
    }

   private:
    [[nodiscard]] std::string nic_for(const hr::detail::RailParams& plan) const {
      return plan.nic.empty() && !nics().empty() ? nics().front().name : plan.nic;
    }

    bool for_own_rails(bool (Rail::*work)()) {
      bool worked = false;
      for (Rail* const rail : machine_.rails) {
        if (rail->offload() == offload) worked |= (rail->*work)();
      }
      return worked;
    }

    Machine& machine_;
  };
};

using Cpu = Transport<false>;
using Offload = Transport<true>;

}  // namespace test::sim
