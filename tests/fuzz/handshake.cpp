// The handshake, into a listener and into a dialler. Two real nodes talk through a relay that the input
// works, so whatever is forged follows a genuine prefix, keys and all.
#include <headrace/auth.hpp>
#include <headrace/transport/tcp.hpp>

#include "fuzz/stage.hpp"

namespace fuzz {
namespace {

enum class Meddle : std::uint8_t {
  relay,
  hear,
  pass,
  drop,
  flip,
  insert,
  note,
  replay,
  hang_up,
  stranger,
  cut_rail,
  wait
};

class HandshakePlay {
 public:
  HandshakePlay(Input& input, unsigned setting)
      : input_{input},
        setting_{setting},
        acceptor_{options_for(setting, 0)},
        dialler_{options_for(setting, 1)} {
    const std::string door = in::local_address(door_).text();
    dialled_ = dialler_.node.connect((setting & 1) != 0 ? door + "," + door : door);
  }

  void run() {
    for (int count = 0; count < 64 && !input_.empty(); ++count) {
      meddle(input_.choice(Meddle::wait));
      while (std::optional<hr::Channel> channel = listener_.try_accept())
        accepted_.push_back(std::move(*channel));
    }
    // Twice the time limit, since a caller may be admitted at the end of its own.
    for (int count = 0; count < 3; ++count) wait(11'000);
    const hr::ChannelStats stats = dialled_.stats();
    require(stats.state != hr::ChannelState::connecting, "a handshake ends in time");
    require_reasons(stats);
    for (const hr::Channel& channel : accepted_) require_reasons(channel.stats());
    if (const std::size_t key = key_number(setting_, 0); key != key_number(setting_, 1)) {
      require(key == 0 || accepted_.empty(), "a listener with a key admits nobody without it");
      require(key_number(setting_, 1) == 0 || !in::Internals::of(dialled_).get()->has_opened(),
              "a dialler with a key trusts nobody without it");
    }
    require_plain(listener_.stats().last_refusal);
  }

 private:
  using HandshakeStage = Stage<Puppet<0>, hr::Tcp>;

  // Ends come in pairs: the dialler's, and then the listener's.
  struct End {
    in::Fd socket;
    std::string due;
    std::string sent;
  };

  // Zero is none. Mostly the two ends agree.
  static std::size_t key_number(unsigned setting, unsigned side) {
    constexpr std::array<std::array<std::size_t, 2>, 8> pairs{
        {{0, 0}, {1, 1}, {0, 0}, {1, 1}, {1, 1}, {1, 2}, {1, 0}, {0, 1}}};
    return pairs[setting / 4 % pairs.size()][side];
  }

  static hr::Options options_for(unsigned setting, unsigned side) {
    hr::Options options;
    if ((setting & 2) != 0 && side == 0) options.schedule.mode = hr::ScheduleMode::offload_first;
    if ((setting & 32) != 0) options.tcp.connections = 2 + side;
    static const std::array keys{hr::Key{}, hr::make_key("the first key, of two"),
                                 hr::make_key("the other key, of two")};
    options.key = keys[key_number(setting, side)];
    return options;
  }

  void wait(std::uint64_t milliseconds) {
    dialler_.wait(milliseconds);
    acceptor_.wait(milliseconds);
  }

  void add_pair(in::Fd caller) {
    if (ends_.size() >= 16) return;
    ends_.push_back({std::move(caller), {}, {}});
    ends_.push_back({call(listener_), {}, {}});
  }

  void hear() {
    wait(0);
    while (in::Fd caller = abrupt(in::accept_socket(door_))) add_pair(std::move(caller));
    std::array<char, 2048> bytes;
    for (std::size_t index = 0; index < ends_.size(); ++index) {
      const ssize_t count = ::recv(ends_[index].socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (count > 0) ends_[index ^ 1].due.append(bytes.data(), static_cast<std::size_t>(count));
    }
  }

  static void pass(End& end, std::size_t most) {
    const std::string part = end.due.substr(0, most);
    if (!part.empty()) send_text(end.socket, part);
    end.sent += part;
    end.due.erase(0, most);
  }

  void meddle(Meddle move) {
    const std::uint64_t number = input_.number();
    if (move == Meddle::relay) {
      for (std::uint64_t round = 0; round <= number % 16; ++round) {
        for (End& end : ends_) pass(end, std::string::npos);
        hear();
      }
    } else if (move == Meddle::hear) {
      hear();
    } else if (move == Meddle::wait) {
      wait(number);
    } else if (move == Meddle::stranger) {
      add_pair({});
    } else if (move == Meddle::cut_rail) {
      if (!PuppetRail::all.empty()) PuppetRail::all[number % PuppetRail::all.size()]->cut();
    } else if (!ends_.empty()) {
      meddle(move, ends_[number % ends_.size()]);
    }
  }

  void meddle(Meddle move, End& end) {
    switch (move) {
      case Meddle::pass: return pass(end, input_.byte());
      case Meddle::drop: end.due.erase(0, input_.byte()); return;
      case Meddle::flip:
        if (!end.due.empty()) {
          char& letter = end.due[input_.byte() % end.due.size()];
          letter = static_cast<char>(letter ^ input_.byte());
        }
        return;
      case Meddle::insert: end.due += text_of(input_.bytes(input_.byte())); return;
      case Meddle::note: end.due += read_note(input_); return;
      case Meddle::replay:
        end.due += ends_[input_.byte() % ends_.size()].sent.substr(0, input_.byte());
        return;
      default: end.socket.reset();
    }
  }

  Input& input_;
  unsigned setting_;
  in::Fd door_ = listen_on_loopback();
  std::vector<End> ends_;
  HandshakeStage acceptor_;
  HandshakeStage dialler_;
  hr::Listener listener_ = acceptor_.node.listen("127.0.0.1:0");
  hr::Channel dialled_;
  std::vector<hr::Channel> accepted_;
};

void fuzz_handshake(Input input) { HandshakePlay{input, input.byte()}.run(); }

// NOLINTBEGIN(performance-inefficient-string-concatenation)
std::vector<std::string> handshake_seeds() {
  using enum Meddle;
  using Type = in::ControlMessage::Type;
  std::vector<std::string> seeds;
  for (const int setting : {0, 3, 4, 5, 20, 24, 28, 32, 37}) {
    for (const int rounds : {2, 6, 15}) {
      const std::string start = script(setting, relay, rounds);
      const std::string finish = script(relay, 15);
      seeds.push_back(start + script(flip, 1, 12, 1) + finish);
      seeds.push_back(start + script(note, rounds % 2, Type::bye, hr::Errc::aborted, 0, 0, 0, 2, 27, 'c') +
                      finish);
      seeds.push_back(start + script(note, 1, Type::dial, 0, 9, 0, 0, 3, 't', 'c', 'p') + finish);
      seeds.push_back(start + script(stranger, 0, replay, 253, 0, 1, 255, hang_up, 0, wait, 252, 0, 4) +
                      finish);
    }
  }
  return seeds;
}
// NOLINTEND(performance-inefficient-string-concatenation)

const bool has_handshake = enrol("handshake", {fuzz_handshake, handshake_seeds});

}  // namespace
}  // namespace fuzz
