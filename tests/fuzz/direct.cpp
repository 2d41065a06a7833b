// The frames about direct windows, into a channel whose rails have direct access, while its owner uses both
// its own windows and the peer's.
#include <list>

#include "fuzz/stage.hpp"

namespace fuzz {
namespace {

enum class DirectMove : std::uint8_t {
  // The peer's and the rails'.
  give_keys,
  other_frame,
  signal,
  finish_batch,
  cut_rail,
  fence,
  // The owner's.
  open_window,
  revoke_window,
  transfer,
  cancel_transfer,
  shape,
  flush_or_close,
};

// It keeps plain addresses, as a NIC does, and uses them as late as it may.
class PuppetPort final : public in::DirectPort {
 public:
  explicit PuppetPort(in::RailSink& sink) : sink_{sink} {}

  in::RemoteSegment open(std::uint64_t window, const in::Piece& piece, hr::GpuRoute /*route*/,
                         bool /*writable*/) override {
    opened_.emplace(window, in::ConstBytes{piece.data, piece.size});
    return {};
  }

  void close(std::uint64_t window) noexcept override { opened_.erase(window); }
  void signal_withdrawal(std::uint32_t /*number*/) override {}
  std::optional<std::uint32_t> latest_withdrawal() override { return signalled; }
  [[nodiscard]] std::uint64_t bytes_in_flight() const noexcept override { return batches_.size(); }

  // A key of 255 stands for a piece that the NIC cannot take.
  std::string_view post(in::DirectVerb verb, in::DirectCursor& cursor,
                        std::span<const in::RemoteSegment> window, in::DirectBatch& batch) override {
    if (batches_.size() == 3) return {};
    const in::DirectPiece piece = cursor.next(window);
    require(piece.local.size != 0, "no piece is empty");
    if (piece.key == 255) return "it is refused";
    const in::Bytes taken{piece.local.data, std::min<std::size_t>(piece.local.size, 100)};
    batches_.push_back({&batch, verb, taken});
    cursor.advance(taken.size());
    return {};
  }

  void finish(std::size_t number) {
    if (batches_.empty()) return;
    const auto chosen = batches_.begin() + static_cast<long>(number % batches_.size());
    const Posted posted = *chosen;
    batches_.erase(chosen);
    if (posted.verb == in::DirectVerb::read) std::ranges::fill(posted.memory, filler);
    sink_.on_batch_done(*posted.batch);
  }

  void touch_all() const {
    for (const auto& [window, memory] : opened_) touch(memory);
    for (const Posted& posted : batches_) touch(posted.memory);
  }

  std::optional<std::uint32_t> signalled;

 private:
  struct Posted {
    in::DirectBatch* batch;
    in::DirectVerb verb;
    in::Bytes memory;
  };

  in::RailSink& sink_;
  std::multimap<std::uint64_t, in::ConstBytes> opened_;
  std::deque<Posted> batches_;
};

class DirectPlay {
 public:
  DirectPlay(Input& input, bool striped)
      : input_{input}, peer_{striped, ",+resume,+lists"}, stage_{hr::Options{}} {
    PuppetRail::make_port = [](in::RailSink& sink) { return std::make_shared<PuppetPort>(sink); };
    listener_ = stage_.node.listen("127.0.0.1:0");
    peer_.dial(stage_, listener_);
    channel_ = listener_.accept();
  }

  DirectPlay(const DirectPlay&) = delete;
  DirectPlay& operator=(const DirectPlay&) = delete;
  ~DirectPlay() { PuppetRail::make_port = nullptr; }

  void run() {
    for (int count = 0; count < 200 && !input_.empty() && !PuppetRail::all.empty(); ++count) {
      const std::uint8_t flags = input_.byte();
      play(input_.choice(DirectMove::flush_or_close), *PuppetRail::all[flags % 2 % PuppetRail::all.size()]);
      if ((flags & 4) == 0) stage_.node.poll();
      collect();
      for (PuppetRail* const rail : PuppetRail::all) port_of(*rail).touch_all();
    }
    require_reasons(channel_.stats());
    channel_ = {};
    collect();
    require(transfers_.empty() && PuppetRail::all.empty(), "requests and rails end with their channel");
  }

 private:
  // The memory of each of these is freed the moment that it ends.
  struct Transfer {
    Block memory;
    bool reads = false;
    hr::Request request;
  };

  struct Exposed {
    Block memory;
    hr::Window window;
  };

  static PuppetPort& port_of(PuppetRail& rail) { return static_cast<PuppetPort&>(*rail.direct_port()); }

  void play(DirectMove move, PuppetRail& rail) {
    const std::uint8_t number = input_.byte();
    switch (move) {
      case DirectMove::give_keys: return give_keys(rail, number % 2);
      case DirectMove::other_frame: return other_frame(rail, number);
      case DirectMove::signal: port_of(rail).signalled = number; return;
      case DirectMove::finish_batch: return port_of(rail).finish(number);
      case DirectMove::cut_rail: return rail.cut();
      case DirectMove::fence:
        return deliver(rail, in::FrameType::control, 0,
                       note_text({.type = in::ControlMessage::Type::fence, .serial = number % 3U}));
      case DirectMove::open_window: return open_window(number);
      case DirectMove::revoke_window:
        exposed_.at(number % 2).window.revoke();
        exposed_.at(number % 2).memory = Block{};
        return;
      case DirectMove::transfer: return start(number);
      case DirectMove::cancel_transfer:
        if (!transfers_.empty())
          std::next(transfers_.begin(), static_cast<long>(number % transfers_.size()))->request.cancel();
        return;
      case DirectMove::shape: return channel_.set_flow({.weight = 1.0 + number % 2});
      case DirectMove::flush_or_close:
        transfers_.push_back({{}, false, number % 2 == 0 ? channel_.flush() : channel_.close()});
    }
  }

  void deliver(PuppetRail& rail, in::FrameType type, std::uint64_t word, const std::string& body) {
    const in::FrameHeader head = in::with_sequence(in::frame_header(type, word), frames_);
    if (rail.deliver(head, std::as_bytes(std::span{body}))) ++frames_;
  }

  void give_keys(PuppetRail& rail, std::uint64_t window) {
    std::string body = wire_text(in::DirectKeys{
        input_.number(), input_.number(), {}, input_.byte(), static_cast<in::DirectWrites>(input_.byte())});
    for (int count = input_.byte() % 5; count > 0; --count)
      body += wire_text(in::RemoteSegment{input_.number(), 0, input_.byte(), 0});
    deliver(rail, in::FrameType::direct_keys, window, body);
  }

  // The frames that an owner gets name this end's windows, and the rest the peer's.
  void other_frame(PuppetRail& rail, std::uint8_t number) {
    using enum in::FrameType;
    constexpr std::array types{direct_withdraw, direct_counted, direct_withdrawn,
                               direct_written,  direct_report,  direct_keys,
                               direct_settled,  closing,        drained};
    const in::FrameType type = types.at(number % types.size());
    const std::uint8_t index = input_.byte() % 2;
    const bool own = type == direct_withdrawn || type == direct_written;
    deliver(rail, type, own ? keys_.at(index) : index, std::string{text_of(input_.bytes(input_.byte()))});
  }

  void open_window(std::uint8_t number) {
    Exposed& exposed = exposed_.at(number % 2);
    exposed.window.revoke();
    exposed.memory = Block(50);
    const std::span memory{exposed.memory};
    const std::array slices{memory.subspan(20), memory.first(20)};
    exposed.window = (number & 2) != 0
                         ? stage_.node.expose(slices, hr::Access::read, hr::Exposure::direct)
                         : channel_.expose(slices, hr::Access::read_write, hr::Exposure::direct);
    keys_.at(number % 2) = in::load<std::uint64_t>(exposed.window.token().to_bytes().data());
  }

  // The bits of `shape` choose the window, a read, a notice and the priority.
  void start(std::uint8_t shape) {
    Transfer& transfer =
        transfers_.emplace_back(Transfer{Block(input_.number() % 1000), (shape & 2) != 0, {}});
    const std::span memory{transfer.memory};
    const std::size_t cut = memory.size() / 3;
    const hr::PieceList list{{memory.first(cut), input_.number()}, {memory.subspan(cut), input_.number()}};
    const auto window = in::Internals::make<hr::WindowToken>(shape % 2U, ~std::uint64_t{0});
    const hr::Priority priority = (shape & 8) != 0 ? hr::Priority::urgent : hr::Priority::bulk;
    if (transfer.reads) {
      transfer.request = channel_.read(window, list, priority);
    } else if ((shape & 4) != 0) {
      transfer.request = channel_.write(window, list, {hr::Tag{1}}, priority);
    } else {
      transfer.request = channel_.write(window, list, priority);
    }
  }

  void collect() {
    transfers_.remove_if([](Transfer& transfer) {
      if (!transfer.request.done()) return false;
      const bool has_landed = !transfer.request.cancel().error && transfer.reads;
      require(!has_landed || is_filled(transfer.memory), "what has landed has no hole");
      return true;
    });
  }

  Input& input_;
  Understudy peer_;
  Understudy::PuppetStage stage_;
  hr::Listener listener_;
  std::array<Exposed, 2> exposed_;
  std::array<std::uint64_t, 2> keys_{};
  std::list<Transfer> transfers_;
  hr::Channel channel_;
  std::uint32_t frames_ = 0;
};

void fuzz_direct(Input input) {
  const bool striped = input.byte() % 2 != 0;
  DirectPlay{input, striped}.run();
}

// NOLINTBEGIN(performance-inefficient-string-concatenation)
std::vector<std::string> direct_seeds() {
  using enum DirectMove;
  const auto keys = [](int rail, int last_key) {
    return script(0, give_keys, 0, 250, 0, rail, 1, 2, 100, 1, 250, last_key);
  };
  const std::string reading = script(0, transfer, 2, 240, 170, 0);
  const std::string writing = script(0, transfer, 4, 240, 0, 90);
  const std::string withdrawn = script(0, other_frame, 0, 0, 0);
  std::string finished;
  for (int count = 0; count < 5; ++count) finished += script(0, finish_batch, count, 1, finish_batch, 0);
  std::vector<std::string> seeds;
  for (const int striped : {0, 1}) {
    const std::string start = script(striped) + keys(1, 2) + keys(2, 2);
    for (const std::string& moves :
         {reading + writing + finished + script(0, other_frame, 1, 0, 0, 0, flush_or_close, 0),
          reading + withdrawn + writing + finished + keys(1, 255) + reading + finished,
          script(0, signal, 1) + writing + withdrawn + script(0, flush_or_close, 1),
          reading + writing + script(0, cancel_transfer, 1, 0, cancel_transfer, 0),
          writing + script(1, cut_rail, 0, 0, fence, 2) + finished,
          script(0, open_window, 0, 0, open_window, 3, 0, shape, 1, 0, other_frame, 2, 0, 0, 0, shape, 0, 0,
                 other_frame, 3, 1, 0, 0, other_frame, 4, 0, 24) +
              std::string(24, '\1') + script(0, revoke_window, 0, 0, other_frame, 2, 0, 0)})
      seeds.push_back(start + moves);
  }
  return seeds;
}
// NOLINTEND(performance-inefficient-string-concatenation)

const bool has_direct = enrol("direct", {fuzz_direct, direct_seeds});

}  // namespace
}  // namespace fuzz
