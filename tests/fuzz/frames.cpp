// Frames and chunks into an open channel, lone or striped, while its owner goes on using it.
#include <list>

#include "fuzz/notices.hpp"
#include "fuzz/records.hpp"
#include "fuzz/stage.hpp"

namespace fuzz {
namespace {

enum class Move : std::uint8_t {
  // The peer's and the rails'.
  frame,
  ack,
  note,
  claim,
  place,
  release,
  fill_up,
  cut,
  wait,
  // The owner's.
  recv,
  recv_pooled,
  send,
  read,
  write,
  read_pieces,
  write_pieces,
  flush,
  close,
  cancel,
  revoke,
  limit,
};

// An input's first byte is a setting, plus this many times a sum of variants.
constexpr unsigned setting_count = 14;
constexpr unsigned old_peer = 1;
constexpr unsigned waits_at_limit = 2;
constexpr unsigned extra_connections = 4;

// The oddities of a frame.
constexpr std::uint8_t with_code = 1;
constexpr std::uint8_t with_any_length = 2;
constexpr std::uint8_t out_of_sequence = 4;
constexpr std::uint8_t with_piece = 8;

// The shapes of the owner's list.
constexpr std::uint8_t with_notice = 1;
constexpr std::uint8_t urgent_list = 2;
constexpr std::uint8_t adjoining = 4;

class FramePlay {
 public:
  FramePlay(Input& input, unsigned setting, unsigned variants)
      : input_{input},
        peer_{(setting & 1) != 0, features_for(setting, variants)},
        stage_{options_for(setting, variants)} {
    PuppetRail::on_posted = [this](in::FrameHeader head, in::ConstBytes body) {
      notices_.on_posted(head, body);
    };
    if ((setting & 2) != 0) {
      channel_ = stage_.node.connect(peer_.address());
      peer_.answer(stage_, link());
    } else {
      listener_ = stage_.node.listen("127.0.0.1:0");
      peer_.dial(stage_, listener_);
      channel_ = listener_.accept();
    }
    last_id_ = (setting & 2) != 0 ? 0 : ~std::uint64_t{0};
    windows_[0] = channel_.expose(std::span{writable_});
    windows_[1] = channel_.expose(std::span{readable_}, hr::Access::read);
    windows_[2] = stage_.node.expose({std::span{layers_[0]}, std::span{layers_[1]}, std::span{layers_[2]}});
    keys_ = {key_of(windows_[0]), key_of(windows_[1]), key_of(windows_[2]), 0};
  }

  FramePlay(const FramePlay&) = delete;
  FramePlay& operator=(const FramePlay&) = delete;
  ~FramePlay() { PuppetRail::on_posted = nullptr; }

  void run() {
    for (int count = 0; count < 200 && !input_.empty() && !link().has_ended(); ++count) {
      const std::uint8_t flags = input_.byte();
      const Move move = input_.choice(Move::limit);
      if (move >= Move::recv) {
        act(move);
      } else if (!PuppetRail::all.empty()) {
        play(move, *PuppetRail::all[flags % 4 % PuppetRail::all.size()]);
      }
      if ((flags & 4) == 0) stage_.node.poll();
      collect();
    }
    stage_.poll();
    require_reasons(channel_.stats());
    channel_ = {};
    collect();
    require(jobs_.empty() && PuppetRail::all.empty(), "requests and rails end with their channel");
    require(readable_ == Block(readable_.size()), "a read-only window is not written");
  }

 private:
  // Its memory is freed the moment that it ends.
  struct Job {
    std::vector<Block> pieces;
    bool lands = false;
    hr::Request request;
  };

  static std::string features_for(unsigned setting, unsigned variants) {
    if ((variants & extra_connections) != 0) return ",+resume,+lists,+connections=0";
    return std::string{setting >= 4 ? ",+resume" : ""} + ((variants & old_peer) != 0 ? "" : ",+lists");
  }

  static hr::Options options_for(unsigned setting, unsigned variants) {
    hr::Options options;
    options.wait_at_max_announcements = (variants & waits_at_limit) != 0;
    options.max_unread_bytes = 2048;
    options.max_announcements = 8;
    options.schedule.mode = static_cast<hr::ScheduleMode>(setting / 4 % 3);
    return options;
  }

  static std::uint64_t key_of(const hr::Window& window) {
    return in::load<std::uint64_t>(window.token().to_bytes().data());
  }

  in::ChannelImpl& link() { return *in::Internals::of(channel_).get(); }

  // Zero stands for the next transfer that the peer may start.
  std::uint64_t transfer() {
    const std::uint64_t id = input_.number();
    return id != 0 ? id : last_id_ += 2;
  }

  void deliver(PuppetRail& rail, in::FrameHeader head, const std::string& body, std::uint8_t behind = 0) {
    const auto sequence = frames_ - static_cast<std::uint32_t>(static_cast<std::int8_t>(behind));
    notices_.on_delivered(head);
    const bool taken = rail.deliver(in::with_sequence(head, sequence), std::as_bytes(std::span{body}));
    if (taken && behind == 0 && !in::is_rail_frame(in::type_of(head))) ++frames_;
  }

  static std::string filling(std::uint64_t size) {
    return std::string(size % 70'000, static_cast<char>(filler));
  }

  void play_frame(PuppetRail& rail) {
    using enum in::FrameType;
    const auto type = static_cast<in::FrameType>(input_.byte());
    const std::uint8_t oddities = input_.byte();
    in::FrameHeader head =
        in::frame_header(type, type == message || type == ranges ? input_.number() : transfer());
    if ((oddities & with_code) != 0) head.control |= std::uint64_t{input_.raw<std::uint16_t>()} << 8;
    std::string body;
    if (type == message || type == payload) {
      body = filling(input_.number());
    } else if (type == announce) {
      body = wire_text(in::Announcement{input_.number(), input_.number()});
    } else if (type == write || type == write_inline || type == read) {
      const in::WindowRange range{keys_[input_.byte() % keys_.size()], input_.number(), input_.number()};
      body = wire_text(range) + filling(type == write_inline ? range.size : 0);
    } else if (type == ranges) {
      for (int count = input_.byte() % 12; count > 0; --count)
        body += wire_text(in::ListRange{input_.number(), input_.number()});
    } else if (type == write_list || type == read_list) {
      body = wire_text(in::WindowList{keys_[input_.byte() % keys_.size()], input_.number()});
    } else if (type == pace || (oddities & with_piece) != 0) {
      body = wire_text(input_.number());
    }
    if ((oddities & with_any_length) != 0) body.resize(input_.byte(), static_cast<char>(filler));
    deliver(rail, head, body, (oddities & out_of_sequence) != 0 ? input_.byte() : 0);
  }

  void play(Move move, PuppetRail& rail) {
    switch (move) {
      case Move::frame: return play_frame(rail);
      case Move::ack: {
        // As distances from all that was sent.
        const in::Lane& lane = rail.sink.lane();
        const in::FrameHeader head =
            in::frame_header(in::FrameType::ack, lane.schedule.estimate.sent() - input_.number());
        const in::Acknowledgement ack{lane.chunks_posted() - input_.number(), input_.number()};
        rail.deliver(in::with_sequence(head, static_cast<std::uint32_t>(input_.number())), in::bytes_of(ack));
        return;
      }
      case Move::note:
        if (input_.byte() % 2 == 0)
          return deliver(rail, in::frame_header(in::FrameType::control, notes_++), read_note(input_));
        send_text(peer_.socket, read_note(input_));
        return stage_.poll();
      case Move::claim: {
        const in::ChunkHeader place{input_.number(), input_.number()};
        return rail.claim(place, input_.number());
      }
      case Move::place: return rail.place();
      case Move::release: return rail.release();
      case Move::fill_up: return rail.set_full(input_.byte() % 2 != 0);
      case Move::cut: return rail.cut();
      default: return stage_.wait(input_.number());
    }
  }

  void act(Move move) {
    const std::uint64_t number = input_.number();
    if (move == Move::cancel) {
      if (!jobs_.empty())
        std::next(jobs_.begin(), static_cast<long>(number % jobs_.size()))->request.cancel();
    } else if (move == Move::revoke) {
      windows_[number % 3].revoke();
      if (number % 3 == 0) writable_ = Block{};
      if (number % 3 == 2) layers_ = {};
    } else if (move == Move::read_pieces || move == Move::write_pieces) {
      start_list(move == Move::read_pieces, number % 40);
    } else if (move == Move::limit) {
      channel_.set_flow({1, number, input_.number()});
    } else {
      start(move, number % 70'000);
    }
  }

  void start(Move move, std::size_t size) {
    const std::uint8_t tag = input_.byte();
    const std::size_t cut = tag % 8 < 4 ? size : size / 3;
    Job& job = jobs_.emplace_back(
        Job{{Block(cut), Block(size - cut)}, move == Move::recv || move == Move::read, {}});
    const std::array list{std::span{job.pieces[0]}, std::span{job.pieces[1]}};
    const auto filter = tag % 4 == 3 ? in::TagFilter{hr::any_tag} : in::TagFilter{hr::Tag{tag % 4U}};
    const hr::Priority priority = tag < 128 ? hr::Priority::bulk : hr::Priority::urgent;
    switch (move) {
      case Move::recv: job.request = channel_.recv(filter, list); break;
      case Move::recv_pooled:
        if (!pool_) pool_.emplace(stage_.node.adopt(pool_memory_));
        job.request = channel_.recv(filter, *pool_);
        break;
      case Move::send: job.request = channel_.send(hr::Tag{tag}, list, priority); break;
      case Move::read: job.request = channel_.read({}, 0, list, priority); break;
      case Move::write: job.request = channel_.write({}, 0, list, priority); break;
      case Move::flush: job.request = channel_.flush(); break;
      default: job.request = channel_.close();
    }
  }

  // Eight ranges fill a frame. Every third piece is shorter than the rest, and may be empty.
  void start_list(bool reads, std::size_t count) {
    const std::uint8_t shape = input_.byte();
    const std::size_t size = input_.number() % 3000;
    const std::uint64_t gap = (shape & adjoining) != 0 ? 0 : input_.number();
    Job& job = jobs_.emplace_back(Job{std::vector<Block>(count), reads, {}});
    std::vector<hr::ListPiece> pieces;
    std::uint64_t offset = 0;
    for (Block& piece : job.pieces) {
      piece.resize(pieces.size() % 3 == 2 ? size / 4 : size);
      pieces.emplace_back(std::span{piece}, offset);
      offset += piece.size() + gap;
    }
    const std::uint64_t key = notices_.next_key();
    const auto window = in::Internals::make<hr::WindowToken>(key, std::uint64_t{1} << 20);
    const hr::Priority priority = (shape & urgent_list) != 0 ? hr::Priority::urgent : hr::Priority::bulk;
    if (reads) {
      job.request = channel_.read(window, pieces, priority);
    } else if ((shape & with_notice) != 0) {
      job.request = channel_.write(window, pieces, {hr::Tag{key}, Block(input_.number() % 5000)}, priority);
    } else {
      job.request = channel_.write(window, pieces, priority);
    }
  }

  static void check_result(const Job& job, const hr::Result& result) {
    Block joined;
    for (const Block& piece : job.pieces) joined.insert(joined.end(), piece.begin(), piece.end());
    if (result.error == hr::Errc::out_of_range || result.error == hr::Errc::stale_window ||
        result.error == hr::Errc::access_denied) {
      require(result.piece() == 0 || result.piece() < job.pieces.size(), "the piece at fault is in the list");
      require(joined == Block(joined.size()), "a refused read moves no byte");
    }
    if (result.error || !job.lands) return;
    require(result.size <= joined.size(), "what has landed fits its buffer");
    require(is_filled(std::span{joined}.first(result.size)), "what has landed has no hole");
  }

  void collect() {
    jobs_.remove_if([](Job& job) {
      if (!job.request.done()) return false;
      check_result(job, job.request.cancel());
      return true;
    });
  }

  Input& input_;
  Block writable_ = Block(300);
  Block readable_ = Block(9000);
  std::array<Block, 3> layers_{Block(100), Block(1), Block(5000)};
  NoticeCheck notices_;
  Block pool_memory_ = Block(1024);
  Understudy peer_;
  Understudy::PuppetStage stage_;
  std::optional<hr::Pool> pool_;
  hr::Listener listener_;
  std::list<Job> jobs_;
  std::array<hr::Window, 3> windows_;
  std::array<std::uint64_t, 4> keys_{};
  hr::Channel channel_;
  std::uint64_t last_id_ = 0;
  std::uint32_t frames_ = 0;
  std::uint64_t notes_ = 0;
};

constexpr unsigned tcp_setting = 12;
constexpr unsigned shm_setting = 13;

void fuzz_frames(Input input) {
  const unsigned first = input.byte();
  const unsigned setting = first % setting_count;
  if (setting == tcp_setting) return fuzz_tcp_records(input);
  if (setting == shm_setting) return fuzz_shm_records(input);
  FramePlay{input, setting, first / setting_count}.run();
}

// NOLINTBEGIN(performance-inefficient-string-concatenation)
// `ours` is the number of the owner's first transfer.
std::vector<std::string> list_moves(int ours, const std::string& released) {
  using enum Move;
  using Type = in::FrameType;
  const int theirs = 3 - ours;
  // The second of these three ranges crosses all the slices of the node's window.
  const std::string listed =
      script(0, frame, Type::ranges, 0, 0, 2, 200, 50, 90, 100, 0, frame, Type::ranges, 0, 2, 1, 0, 50);
  const std::string asked_to_write = listed + script(0, frame, Type::write_list, 0, 0, 2, 3);
  const std::string landed = script(0, claim, theirs, 0, 120, 0, place, 1, claim, theirs, 120, 80, 1, place);
  const std::string written = script(0, frame, Type::grant, 0, ours) + released + released +
                              script(0, frame, Type::done, 0, ours) + released;
  std::string past_limit;
  for (int count = 0; count < 9; ++count) past_limit += script(4, write_pieces, 2, with_notice, 9, 1, 0);
  return {
      // The peer's lists.
      asked_to_write + landed,
      asked_to_write + script(0, claim, theirs, 0, 120, 0, revoke, 2),
      asked_to_write + script(0, frame, Type::withdraw, 0, theirs),
      listed + listed + script(0, frame, Type::read_list, 0, 0, 2, 3) + released,
      listed + script(0, frame, Type::write_list, 0, 0, 1, 3),
      script(0, frame, Type::ranges, 0, 0, 2, 0, 9, 253, 0, 9, 0, frame, Type::read_list, 0, 0, 0, 2),
      // The owner's.
      script(0, write_pieces, 10, with_notice, 12, 3, 8) + written,
      script(0, write_pieces, 2, with_notice, 70, 3, 200, 0, flush, 0, 0) + written +
          script(0, frame, Type::grant, 0, ours + 2) + released,
      script(0, write_pieces, 2, with_notice | adjoining, 20, 200, 0, frame, Type::done, 0, ours, 0, cancel,
             0),
      script(0, write_pieces, 2, with_notice, 70, 3, 8, 0, frame, Type::stopped_receiving, 0, 1) + written,
      script(0, write_pieces, 20, 0, 9, 3, 0, frame, Type::done, with_code | with_piece, ours,
             hr::Errc::out_of_range, 0, 17),
      script(0, fill_up, 1, 0, write_pieces, 30, 0, 9, 3, 0, cancel, 0, 0, fill_up, 0),
      script(0, read_pieces, 2, 0, 100, 7, 0, claim, ours, 0, 150, 0, place, 1, claim, ours, 150, 50, 1,
             place),
      script(0, read_pieces, 3, 0, 8, 7, 0, frame, Type::payload, 0, ours, 18),
      past_limit + script(0, close, 0, 0, 0, frame, Type::closing, 0, 1),
  };
}

// The extra connection is the last rail, and its serial is one more than its index.
std::vector<std::string> connection_moves(int ours, int extra) {
  using enum Move;
  using Type = in::FrameType;
  using Note = in::ControlMessage::Type;
  const bool dials = ours == 1;
  const int theirs = 3 - ours;
  const auto about_extra = [&](Note type, int word) {
    return script(0, note, 0, type, 0, extra + 1, word, 0, 0);
  };
  const std::string opened =
      (dials ? about_extra(Note::connections, 2) + about_extra(Note::offer, 0) + about_extra(Note::rail_up, 0)
             : script(0, note, 0, Note::dial, 0, extra + 1, 0, 1, 1, 'a') + about_extra(Note::use, 0)) +
      script(extra, ack, 0, 0, 0, 0, 0, ack, 0, 0, 0, 0);
  const std::string landing =
      script(0, recv, 200, 5, 0, frame, Type::announce, 0, 0, 1, 200, extra, claim, theirs, 0, 100);
  const std::string pushed = script(0, send, 252, 0, 250, 4, 0, frame, Type::grant, 0, ours);
  const std::string released = script(extra, release, extra, ack, 0, 0, 0, 0, 0, release, 0, ack, 0, 0, 0, 0);
  const std::string retired = dials ? about_extra(Note::connections, 1) : about_extra(Note::retire, 0);
  return {
      opened + script(0, frame, Type::request_acks, 0, 9) + landing +
          script(extra, place, 0, claim, theirs, 100, 100, 0, place),
      opened + landing + script(extra, cut) + about_extra(Note::fence, 0) +
          script(0, claim, theirs, 0, 200, 0, place),
      opened + pushed + released + retired + released + about_extra(Note::fence, 0),
      opened + pushed + script(extra, cut) + about_extra(Note::fence, 0) + released + script(0, wait, 250),
      opened + script(0, note, 1, Note::copy, 0, 0, dials ? 3 : 2, 1, 0, 0, note, 1, Note::retire, 0,
                      extra + 1, 0, 0, 0),
  };
}

std::vector<std::string> frame_seeds() {
  using enum Move;
  using Type = in::FrameType;
  using ControlMessage = in::ControlMessage::Type;
  std::vector<std::string> seeds;
  for (const int setting : {0, 1, 2, 3, 5}) {
    const int ours = (setting & 2) != 0 ? 1 : 2;
    const int theirs = 3 - ours;
    const std::string start =
        script(setting, 0, ack, 0, 0, 0, 0, 1, ack, 0, 0, 0, 0).substr(0, setting % 2 != 0 ? 13 : 1);
    const std::string granted = script(0, recv, 200, 5, 0, frame, Type::announce, 0, 0, 1, 200);
    const std::string pushed = script(0, send, 252, 0, 40, 4, 0, frame, Type::grant, 0, ours);
    const std::string halves =
        script(0, claim, theirs, 0, 100, 0, place, 1, claim, theirs, 100, 100, 1, place);
    const std::string fenced = script(1, cut, 0, note, 0, ControlMessage::fence, 0, 2, 0, 0, 0);
    const std::string released =
        script(0, release, 1, release, 0, release, 0, ack, 0, 0, 0, 1, 1, ack, 0, 0, 0, 1);
    for (const std::string& moves :
         {script(0, frame, Type::message, 0, 1, 50, 0, recv, 60, 1, 0, recv_pooled, 0, 3, 0, frame,
                 Type::message, 0, 2, 9),
          granted + halves, granted + script(0, frame, Type::withdraw, 0, theirs), pushed + released,
          pushed + fenced + released + script(0, wait, 250, 0, wait, 250),
          granted + script(1, claim, theirs, 0, 100) + fenced +
              script(0, note, 0, ControlMessage::dial, 0, 3, 0, 0, 1, 'b') + halves,
          script(0, frame, Type::write, 0, 0, 0, 10, 200) + halves + script(0, revoke, 0, 0),
          script(0, frame, Type::read, 0, 0, 1, 0, 252, 0, 30, 0, frame, Type::write_inline, 0, 0, 0, 5, 9) +
              released,
          script(0, read, 20, 0, 0, frame, Type::payload, 0, ours, 20, 0, write, 9, 0, 0, frame, Type::done,
                 0, ours + 2),
          script(0, frame, Type::pace, 0, 200, 100, 0, frame, Type::request_acks, 0, 1) + pushed + released,
          script(0, flush, 0, 0, 0, frame, Type::done, 0, ours, 0, close, 0, 0, 0, frame, Type::drained, 0,
                 1),
          script(0, frame, Type::closing, 0, 1, 0, note, 1, ControlMessage::bye, hr::Errc::closed, 0, 0, 0, 0,
                 0, wait, 251),
          script(0, Move::cut, 1, Move::cut, 0, note, 1, ControlMessage::copy, 0, 0, 0, 0, 0, 0, note, 1,
                 ControlMessage::fence, 0, 1, 0, 0, 0, 0, wait, 251)})
      seeds.push_back(start + moves);
    const std::vector<std::string> lists = list_moves(ours, released);
    for (const std::string& moves : lists) seeds.push_back(start + moves);
    const auto start_with = [&](unsigned variant) {
      return script(setting + static_cast<int>(variant * setting_count)) + start.substr(1);
    };
    for (const unsigned variant : {old_peer, waits_at_limit})
      seeds.push_back(start_with(variant) + lists.back());
    for (const std::string& moves : connection_moves(ours, 1 + setting % 2))
      seeds.push_back(start_with(extra_connections) + moves);
  }
  const std::string head(16, '\1');
  seeds.push_back(script(tcp_setting, 24, 4, 0, 0, 0) + head + "body" + script(20, 0x30, 0x23, 0, 0x80) +
                  head + script(255, 255));
  using Kind = in::shm::RecordKind;
  seeds.push_back(script(shm_setting, RingStep::record, Kind::frame, 9, 1, 2, 3, 4, RingStep::message, 2, 7,
                         0, RingStep::record, Kind::mapped_chunk, 24, 1, 7, 0, 100, RingStep::record,
                         Kind::unmap, 0, 7, 0, 0, 0));
  seeds.push_back(script(shm_setting, RingStep::record, Kind::long_frame, 50, 1, 2, 3, 4, RingStep::record,
                         Kind::staged_chunk, 50, 1, 0, 0, 0, RingStep::record, Kind::long_frame, 39, 1, 2, 3,
                         4));
  seeds.push_back(script(shm_setting, RingStep::record, Kind::staged_chunk, 39, 1, 0, 0, 0));
  return seeds;
}
// NOLINTEND(performance-inefficient-string-concatenation)

const bool has_frames = enrol("frames", {fuzz_frames, frame_seeds});

}  // namespace
}  // namespace fuzz
