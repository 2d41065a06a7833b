// What engines add to the wire: their terms, the further channels of a group, and messages in parts. A plain
// node plays the peer of an engine of two threads. The threads are real, so a replay may differ in timing.
#include <headrace/engine.hpp>
#include <headrace/transport/tcp.hpp>
#include <list>

#include "fuzz/stage.hpp"

namespace fuzz {
namespace {

enum class EngineMove : std::uint8_t {
  // The peer's, each on one of its channels.
  join,
  ask_for_parts,
  peer_sends,
  peer_receives,
  peer_cancels,
  peer_closes,
  peer_drops,
  // The engine's.
  send,
  recv,
  write,
  read,
  flush,
  close,
  cancel,
};

// Has the peer grant messages in any number of parts, and move only the first part itself.
struct ForgedSplitter final : in::MessageSplitter {
  unsigned on_matched(in::Op& transfer) noexcept override {
    keep_first_part(transfer, parts);
    return parts;
  }

  bool on_granted(in::Op& transfer, unsigned count) override {
    keep_first_part(transfer, count);
    return true;
  }

  void on_withdrawn(in::Op& /*transfer*/) noexcept override {}

  static void keep_first_part(in::Op& transfer, unsigned count) {
    if (const std::uint64_t length = in::part_range(transfer.size, count, 0).length) transfer.size = length;
  }

  unsigned parts = 2;
};

// An input's first byte is a sum of these.
constexpr unsigned engine_dials = 1;
constexpr unsigned forged_terms = 2;

class EnginePlay {
 public:
  EnginePlay(Input& input, unsigned setting) : input_{input} {
    std::string terms = in::format_feature(in::threads_feature, {2, {7, 7}});
    if ((setting & forged_terms) != 0) terms = std::string{in::threads_feature}.append(forged_text());
    in::offer_features(peer_, terms);
    if ((setting & engine_dials) != 0) {
      door_ = peer_.listen("127.0.0.1:0");
      channel_ = engine_.connect(door_.address());
      peers_channels_.push_back(door_.accept());
    } else {
      listener_ = engine_.listen("127.0.0.1:0");
      // The engine would wait a while for a further channel that did not come.
      for (const unsigned member : {0U, 1U})
        dial(in::format_feature(in::member_feature, {member, group}), member);
      std::optional<hr::EngineChannel> accepted;
      while (!(accepted = listener_.try_accept(std::chrono::microseconds{100}))) peer_.poll();
      channel_ = std::move(*accepted);
    }
    in::split_messages_by(peers_channels_.front(), splitter_);
  }

  void run() {
    for (int count = 0; count < 24 && !input_.empty(); ++count) {
      const std::uint8_t flags = input_.byte();
      const EngineMove move = input_.choice(EngineMove::cancel);
      if (move >= EngineMove::send) {
        act(move);
      } else {
        play(move, peers_channels_[flags % 4 % peers_channels_.size()]);
      }
      if ((flags & 4) == 0) settle();
      collect();
    }
    require_reasons(channel_.stats());
    channel_ = {};
    collect();
    require(jobs_.empty(), "requests end with their channel");
  }

 private:
  // Its memory is freed the moment that it ends.
  struct Job {
    Block memory;
    bool lands = false;
    hr::EngineRequest request;
  };

  static constexpr in::Secret group{5, 5};
  static constexpr std::size_t largest = 3 * in::min_part_size + 255;

  static hr::Options options() { return Stage<hr::Tcp>::hasty({.max_spin = {}}); }

  // The peer sends from this and receives into it, and all payload is the same.
  static std::span<std::byte> payload() {
    static Block bytes(largest, filler);
    return bytes;
  }

  // It is one item of the terms, so that the handshake still ends in a channel to accept.
  std::string forged_text() {
    std::string text{text_of(input_.bytes(input_.byte() % 48))};
    std::erase(text, ',');
    return text;
  }

  std::size_t pick_size() {
    const std::size_t parts = input_.byte() % 4U;
    return parts * in::min_part_size + input_.byte();
  }

  void dial(const std::string& place, unsigned thread) {
    peers_channels_.push_back(in::dial(
        peer_, {in::resolve_targets(listener_.address(), ""), in::make_secret_for(thread, 2), place}));
  }

  // Asking for the stats gives each of the engine's threads a turn.
  void settle() {
    for (int quiet = 0, rounds = 0; quiet < 3 && rounds < 200; ++rounds) {
      static_cast<void>(channel_.stats());
      in::Internals::of(peer_)->poller().request_dispatch();
      quiet = peer_.poll() ? 0 : quiet + 1;
    }
  }

  void join() {
    if (!door_.address().empty()) {
      if (std::optional<hr::Channel> further = door_.try_accept(std::chrono::milliseconds{1}))
        peers_channels_.push_back(std::move(*further));
      return;
    }
    const unsigned thread = input_.byte() % 2U;
    dial(std::string{in::member_feature}.append(forged_text()), thread);
  }

  void play(EngineMove move, hr::Channel& channel) {
    switch (move) {
      case EngineMove::join: return join();
      case EngineMove::ask_for_parts: splitter_.parts = input_.byte() + 1U; return;
      case EngineMove::peer_sends: {
        const hr::Tag tag{input_.number()};
        return peers_requests_.push_back(channel.send(tag, payload().first(pick_size())));
      }
      case EngineMove::peer_receives: return peers_requests_.push_back(channel.recv(hr::any_tag, payload()));
      case EngineMove::peer_cancels:
        if (!peers_requests_.empty()) peers_requests_[input_.byte() % peers_requests_.size()].cancel();
        return;
      case EngineMove::peer_closes: return peers_requests_.push_back(channel.close());
      default: channel = {};
    }
  }

  void act(EngineMove move) {
    if (move == EngineMove::cancel) {
      if (!jobs_.empty()) std::next(jobs_.begin(), input_.byte() % std::ssize(jobs_))->request.cancel();
      return;
    }
    const bool lands = move == EngineMove::recv || move == EngineMove::read;
    Job& job = jobs_.emplace_back(Job{Block(pick_size(), lands ? std::byte{} : filler), lands, {}});
    const std::span memory{job.memory};
    switch (move) {
      case EngineMove::send: job.request = channel_.send(hr::Tag{1}, memory); break;
      case EngineMove::recv: job.request = channel_.recv(hr::any_tag, memory); break;
      case EngineMove::write:
        job.request =
            channel_.write(window_.token(), {{memory, 0}}, {hr::Tag{2}, payload().first(pick_size())});
        break;
      case EngineMove::read: job.request = channel_.read(window_.token(), 0, memory); break;
      case EngineMove::flush: job.request = channel_.flush(); break;
      default: job.request = channel_.close();
    }
  }

  void collect() {
    jobs_.remove_if([](Job& job) {
      if (!job.request.done()) return false;
      const hr::Result result = job.request.wait();
      if (result.error || !job.lands) return true;
      require(result.size <= job.memory.size(), "what has landed fits its buffer");
      require(is_filled(std::span{job.memory}.first(result.size)), "what has landed has no hole");
      return true;
    });
  }

  Input& input_;
  ForgedSplitter splitter_;
  hr::AnyNode peer_ = hr::Node<hr::Tcp>{options()};
  hr::Window window_ = peer_.expose(payload());
  hr::Listener door_;
  std::vector<hr::Request> peers_requests_;
  // The first is the main channel.
  std::deque<hr::Channel> peers_channels_;
  hr::Engine<hr::Tcp> engine_{options(), {.threads = 2}};
  hr::EngineListener listener_;
  std::list<Job> jobs_;
  hr::EngineChannel channel_;
};

void fuzz_engine(Input input) { EnginePlay{input, input.byte()}.run(); }

// NOLINTBEGIN(performance-inefficient-string-concatenation)
std::vector<std::string> engine_seeds() {
  using enum EngineMove;
  std::vector<std::string> seeds;
  for (const unsigned setting : {0U, engine_dials}) {
    // A part's tag is the number of its message's transfer.
    const int theirs = setting == engine_dials ? 2 : 1;
    const std::string start = setting == engine_dials ? script(setting, 0, join, 1, peer_sends, 0, 0, 0)
                                                      : script(setting, 1, peer_receives);
    const std::string matched = script(0, recv, 2, 9, 0, peer_sends, 1, 2, 9);
    const std::string granted = script(0, send, 2, 9, 0, peer_receives);
    for (const std::string& moves :
         {matched + script(1, peer_sends, theirs, 1, 9), matched + script(1, peer_sends, theirs, 1, 8),
          matched + script(0, cancel, 0), matched + script(1, peer_drops), matched + script(0, peer_closes),
          script(0, peer_sends, 1, 2, 9, 4, recv, 2, 9, 0, peer_cancels, 1),
          granted + script(0, flush, 0, 0, 1, peer_receives, 0, close, 0, 0),
          script(0, ask_for_parts, 2) + granted,
          script(0, write, 3, 0, 2, 0, 0, peer_receives, 1, peer_receives, 0, read, 2, 5)})
      seeds.push_back(start + moves);
  }
  seeds.push_back(script(0, 0, join, 1, 5) + "1:5:5" + script(0, join, 0, 5) + "2:5:6");
  // The channel is destroyed just as its further member opens.
  seeds.push_back(script(engine_dials, 0, ask_for_parts));
  seeds.push_back(script(forged_terms | engine_dials, 6) + "64:1:2" + script(0, join, 0, send, 2, 0));
  return seeds;
}
// NOLINTEND(performance-inefficient-string-concatenation)

const bool has_engine = enrol("engine", {fuzz_engine, engine_seeds});

}  // namespace
}  // namespace fuzz
