#pragma once

#include <functional>
#include <headrace/headrace.hpp>

#include "fuzz/sink.hpp"
#include "support/internals.hpp"

// A transport with no peer: a target makes the calls that the peer's bytes would.
namespace fuzz {

class PuppetRail {
 public:
  // Oldest first.
  static inline std::vector<PuppetRail*> all;

  // Sees each frame that a rail takes.
  static inline std::function<void(in::FrameHeader, in::ConstBytes)> on_posted;

  // While this is set, new rails have direct access.
  static inline std::function<std::shared_ptr<in::DirectPort>(in::RailSink&)> make_port;

  explicit PuppetRail(in::RailSink& of_lane)
      : sink{of_lane}, port_{make_port ? make_port(of_lane) : nullptr} {
    all.push_back(this);
    sink.on_up();
  }
  PuppetRail(const PuppetRail&) = delete;
  PuppetRail& operator=(const PuppetRail&) = delete;
  ~PuppetRail() { std::erase(all, this); }

  bool post(in::FrameHeader head, in::ConstBytes body) {
    touch(body);
    if (on_posted && !full_) on_posted(head, body);
    return !full_;
  }

  std::size_t post(in::ChunkHeader /*place*/, in::Piece source) {
    require(source.size != 0, "no chunk is empty");
    if (full_ || sources_.size() >= 8) return 0;
    return sources_.emplace_back(source.data, std::min<std::size_t>(source.size, 4096)).size();
  }

  in::DirectPort* direct_port() { return port_.get(); }
  static in::RailReport report() { return {}; }

  bool deliver(in::FrameHeader head, in::ConstBytes body) {
    return !down_ && sink.on_frame(head, block_of(body));
  }

  // It keeps plain addresses, as a NIC does.
  void claim(in::ChunkHeader place, std::size_t length) {
    const in::ChunkTarget landing = down_ ? in::ChunkTarget{} : sink.claim(place, length);
    if (!landing) return;
    std::vector<in::Piece>& pieces = claims_.emplace_back();
    for (std::size_t done = 0; done < length; done += pieces.back().size)
      pieces.push_back(landing.at(done, length - done));
  }

  void place() {
    if (down_ || claims_.empty()) return;
    for (const in::Piece& piece : claims_.front())
      std::memset(piece.data, std::to_integer<int>(filler), piece.size);
    claims_.pop_front();
    sink.on_placed();
  }

  void release() {
    if (down_ || sources_.empty()) return;
    touch(sources_.front());
    sources_.pop_front();
    sink.on_released();
    sink.on_writable();
  }

  void set_full(bool full) {
    if (std::exchange(full_, full) && !down_) sink.on_writable();
  }

  void cut() {
    if (!std::exchange(down_, true)) sink.on_down({hr::Errc::peer_lost, "it was cut"});
  }

  in::RailSink& sink;

 private:
  std::shared_ptr<in::DirectPort> port_;
  std::deque<in::ConstBytes> sources_;
  std::deque<std::vector<in::Piece>> claims_;
  bool full_ = false;
  bool down_ = false;
};

struct PuppetDriver {
  using Rail = PuppetRail;

  // Runs in each poll, for code that has a loop of its own.
  static inline std::function<void()> on_poll;

  explicit PuppetDriver(in::DriverContext /*context*/) {}
  static std::unique_ptr<Rail> offer(in::RailSink& sink, const in::RailParams& /*plan*/,
                                     std::string& /*offer*/) {
    return std::make_unique<Rail>(sink);
  }
  static std::unique_ptr<Rail> dial(in::RailSink& sink, const in::RailParams& /*plan*/) {
    return std::make_unique<Rail>(sink);
  }
  static void flush() {}
  static bool poll() {
    if (on_poll) on_poll();
    return true;
  }
  static bool arm() { return false; }
  static std::string describe() { return "puppet"; }
};

// Named "a", a CPU rail that takes extra connections; "b", an offload rail; and "c", an exclusive one.
template <std::size_t number>
struct Puppet : in::TransportName {
  static constexpr in::Capabilities capabilities{.name = std::string_view{"abc"}.substr(number, 1),
                                                 .eager_limit = 128,
                                                 .offload = number == 1,
                                                 .exclusive = number == 2,
                                                 .parallel_connections = number == 0};
  template <class Sink>
  using Driver = PuppetDriver;
};

// It is named "a" too, and its peer is taken to be on this host.
struct LocalPuppet : in::TransportName {
  static constexpr in::Capabilities capabilities{.name = "a", .eager_limit = 128, .maps_buffers = true};
  template <class Sink>
  using Driver = PuppetDriver;
};

}  // namespace fuzz
