// One end's part in one round of traffic: it posts, cancels and checks, and then swaps markers with the peer.
#pragma once

#include <optional>
#include <vector>

#include "soak/stock.hpp"

namespace test::soak {

// A request has failed, which it may only if its channel has ended.
struct Broken {
  std::error_code error;
};

inline void require_success(const hr::Result& result) {
  if (result.error) throw Broken{result.error};
}

// One end of one channel.
template <class Host>
struct Line {
  Host& host;
  Stock<Host>& stock;
  std::size_t route;
  std::size_t side;  // 0 dials
  std::uint64_t generation = 0;
  // The route's count of cuts before the channel began, or before its close.
  std::uint64_t cuts_at_start = 0;
  ChannelOf<Host> channel{};
  hr::WindowToken peers_window{};
  hr::WindowToken peers_areas_window{};
  std::uint64_t peers_areas_offset = 0;
};

template <class Host>
class Round {
 public:
  Round(Line<Host>& line, std::uint64_t number)
      : line_{line},
        random_{random_for({line.route, line.generation, number, line.side, 0})},
        ours_{random_for({line.route, line.generation, number, line.side, 1}), number},
        theirs_{random_for({line.route, line.generation, number, 1 - line.side, 1}), number},
        said_{.round = number} {
    line.stock.rewind();
    // The notice may come anywhere among the messages, so its receive goes before any that takes any tag.
    notice_in_ = line.channel.recv(notice_tag(said_.round), std::span{notice_});
    add(Kind::list_write, {{}, ours_.pages.content});
    for (const Message& message : ours_.messages) add(Kind::send, message);
    if (!ours_.any_tag) add(Kind::doubtful_send, ours_.doubtful);
    add(Kind::write, {{}, ours_.written});
    const std::size_t length = pick_list_size(random_);
    add(Kind::read, {{}, readable_content().subspan(random_.below(list_area - length + 1), length)});
    first_receive_ = next_receive_ = jobs_.size();
    // One tag's receives may come first, out of send order.
    const bool reorders = !theirs_.any_tag && random_.one_in(2);
    for (const bool early : {true, false}) {
      for (const Message& message : theirs_.messages) {
        if (early == (reorders && message.tag == theirs_.messages.back().tag)) add(Kind::receive, message);
      }
    }
    requests_.resize(jobs_.size());
  }

  // Whether either end wants the channel closed after this round.
  [[nodiscard]] bool last() const { return said_.last != 0 || heard_.last != 0; }

  // True once the round is over.
  bool advance(bool may_post) {
    if (may_post) post_some();
    if (next_receive_ == jobs_.size() && !listening_) listen();
    // Before collecting, so that all that came ahead of the marker is collected.
    if (listening_ && !heard_all_ && has_ended(marker_in_)) {
      require_success(control_result(marker_in_));
      heard_all_ = true;
    }
    collect();
    if (heard_all_ && is_engine<Host> && awaits_arrivals()) return false;
    if (heard_all_ && !std::exchange(checked_, true)) check_marker();
    if (!listening_ || next_send_ < first_receive_ || any_running(0, first_receive_)) return false;
    if (!flush_) flush_ = line_.channel.flush();
    if (!has_ended(flush_)) return false;
    require_success(flush_.wait());
    if (!marker_out_) {
      said_.last = board->phase != Phase::running || (!routes[line_.route].steady && random_.one_in(300));
      marker_out_ = line_.channel.send(control_tag, bytes_of(said_));
    }
    if (!has_ended(marker_out_)) return false;
    require_success(marker_out_.wait());
    return heard_all_;
  }

 private:
  enum class Kind { send, doubtful_send, write, list_write, read, receive };

  struct Job {
    Kind kind;
    Message message;
    Place place{};
    bool ended = false;
  };

  // A destination is this much too long, and the excess must stay as it was.
  static constexpr std::size_t slack = 16;

  void add(Kind kind, const Message& message) { jobs_.push_back({kind, message}); }

  [[nodiscard]] bool any_running(std::size_t from, std::size_t to) const {
    while (from < to && jobs_[from].ended) ++from;
    return from < to;
  }

  void collect() {
    progress(line_.host, 0s);
    if (!noticed_ && !checked_ && notice_in_.done()) check_notice();
    for (std::size_t index = 0; index < jobs_.size(); ++index) {
      if (!jobs_[index].ended && requests_[index] && requests_[index].done())
        end(index, requests_[index].wait());
    }
  }

  // An engine's threads may report the marker before a message that had arrived ahead of it.
  [[nodiscard]] bool awaits_arrivals() const {
    return any_running(first_receive_, jobs_.size()) || (heard_.sent_doubtful != 0 && !doubtful_in_.done()) ||
           (heard_.sent_notice != 0 && !notice_in_.done());
  }

  // A few at a time, so that messages come both before and after their receives.
  void post_some() {
    for (std::uint64_t count = 1 + random_.below(jobs_.size()); count > 0; --count) {
      const bool sends = next_send_ < first_receive_;
      const bool receives = next_receive_ < jobs_.size();
      if (!sends && !receives) return;
      const std::size_t index = sends && (!receives || random_.one_in(2)) ? next_send_++ : next_receive_++;
      post(index);
      if (jobs_[index].kind != Kind::send && random_.one_in(jobs_[index].kind == Kind::receive ? 100 : 12))
        cancel(index);
    }
  }

  void post(std::size_t index) {
    Job& job = jobs_[index];
    ChannelOf<Host>& channel = line_.channel;
    RequestOf<Host>& request = requests_[index];
    const auto [tag, content] = job.message;
    if (job.kind == Kind::receive) {
      if (random_.one_in(4)) return receive(index);
      job.place = line_.stock.take(content.size() + slack, random_);
      copy_to(job.place.bytes.last(slack), tape().first(slack));
      return receive(index);
    }
    job.place = line_.stock.take(content.size(), random_);
    const hr::Priority priority =
        random_.one_in(2000) && !routes[line_.route].steady ? hr::Priority::urgent : hr::Priority::bulk;
    if (job.kind == Kind::read) {
      const auto offset = static_cast<std::size_t>(content.data() - readable_content().data());
      request = read(2 * window_part + offset, job.place, priority);
      return;
    }
    copy_to(job.place.bytes, content);
    if (job.kind == Kind::list_write) {
      request = write_pages(job.place, priority);
      return;
    }
    if (job.kind == Kind::write) {
      request = channel.write(line_.peers_window, ours_.write_offset, job.place.pieces, priority);
      return;
    }
    if (sabotaged(Sabotage::byte) && !content.empty()) job.place.bytes[content.size() / 2] ^= std::byte{1};
    if (sabotaged(Sabotage::repeat) && content.size() < 100) channel.send(tag, content).wait();
    job.ended = sabotaged(Sabotage::loss) && index == 0;
    if (!job.ended) request = channel.send(tag, job.place.pieces, priority);
  }

  // Half of the reads are lists, which take the same bytes in no order.
  RequestOf<Host> read(std::uint64_t offset, const Place& place, hr::Priority priority) {
    if (random_.one_in(2)) return line_.channel.read(line_.peers_window, offset, place.pieces, priority);
    std::vector<hr::ListPiece> pieces;
    for (const hr::Slice& piece : place.pieces) {
      pieces.emplace_back(piece, offset);
      std::swap(pieces.back(), pieces[random_.below(pieces.size())]);
      offset += piece.size();
    }
    return line_.channel.read(line_.peers_window, pieces, priority);
  }

  RequestOf<Host> write_pages(const Place& place, hr::Priority priority) {
    const std::uint64_t offset = line_.peers_areas_offset + said_.round % 2 * list_area;
    const hr::PieceList list = ours_.pages.list(place.pieces, offset, random_);
    if (sabotaged(Sabotage::notice)) return line_.channel.send(notice_tag(said_.round), ours_.pages.notice);
    return line_.channel.write(line_.peers_areas_window, list, {notice_tag(said_.round), ours_.pages.notice},
                               priority);
  }

  void receive(std::size_t index) {
    const Job& job = jobs_[index];
    const auto into = [&](auto& destination) {
      return theirs_.any_tag ? line_.channel.recv(hr::any_tag, destination)
                             : line_.channel.recv(job.message.tag, destination);
    };
    requests_[index] = job.place.pieces.empty() ? into(line_.stock.pool) : into(job.place.pieces);
  }

  // These follow every other receive, which `any_tag` might otherwise pass over.
  void listen() {
    listening_ = true;
    if (!theirs_.any_tag) {
      doubtful_place_ = line_.stock.take(theirs_.doubtful.content.size(), random_);
      doubtful_in_ = line_.channel.recv(theirs_.doubtful.tag, doubtful_place_.pieces);
    }
    marker_in_ = line_.channel.recv(control_tag, bytes_of(heard_));
  }

  void cancel(std::size_t index) {
    for (std::uint64_t polls = random_.below(4); polls > 0; --polls) progress(line_.host, 200us);
    RouteBoard& shared = board->route[line_.route];
    shared.cancelling[line_.side] = line_.generation;
    hr::Result result = requests_[index].cancel();
    const bool aborted = line_.channel.stats().error == hr::Errc::aborted;
    if (aborted) shared.excuse(line_.generation);
    shared.cancelling[line_.side] = 0;
    board->count(aborted ? Fault::abort : Fault::cancel);
    if (aborted) throw Broken{hr::Errc::aborted};
    if (result.error != hr::Errc::cancelled) return end(index, result);
    // It was the latest receive, so posting it again keeps the order.
    if (jobs_[index].kind == Kind::receive) return receive(index);
    release(jobs_[index]);
  }

  void end(std::size_t index, const hr::Result& result) {
    Job& job = jobs_[index];
    const auto content = job.message.content;
    if (job.kind == Kind::receive) check_envelope(result, job.message);
    require_success(result);
    if (job.kind == Kind::receive) {
      const bool pooled = job.place.pieces.empty();
      check_bytes(pooled ? result.buffer.bytes() : job.place.bytes.first(result.size), content, "a message");
      if (!pooled) check_bytes(job.place.bytes.last(slack), tape().first(slack), "what follows a message");
      tally(board->messages, content);
    } else if (job.kind == Kind::read) {
      check_bytes(job.place.bytes, content, "a read");
      tally(board->reads, content);
    }
    if (job.kind == Kind::doubtful_send) said_.sent_doubtful = 1;
    if (job.kind == Kind::write) said_.wrote = 1;
    if (job.kind == Kind::list_write) said_.sent_notice = 1;
    release(job);
  }

  // The memory is the caller's again. If the library still reads it, the peer finds wrong bytes.
  static void release(Job& job) {
    for (std::size_t at = 0; at < job.place.bytes.size(); at += 1000) job.place.bytes[at] ^= std::byte{0xFF};
    job.place = {};
    job.ended = true;
  }

  static void tally(Count& count, std::span<const std::byte> content) {
    ++count;
    board->bytes += content.size();
  }

  static void check_envelope(const hr::Result& result, const Message& wanted) {
    if (result.error && result.error != hr::Errc::short_buffer) return;
    if (result.tag == wanted.tag && result.size == wanted.content.size()) return;
    throw Violation{"lost or doubled message: " + std::to_string(result.size) + " bytes with tag " +
                    std::to_string(result.tag.value) + " came in place of " +
                    std::to_string(wanted.content.size()) + " with tag " + std::to_string(wanted.tag.value)};
  }

  hr::Result control_result(RequestOf<Host>& request) {
    hr::Result result = request.wait();
    check_envelope(result, {control_tag, bytes_of(heard_)});
    return result;
  }

  [[nodiscard]] std::span<std::byte> area() const { return line_.stock.areas()[said_.round % 2].bytes(); }

  // Nothing but the notice says that the list is in place.
  void check_notice() {
    const hr::Result result = notice_in_.wait();
    // The peer may have cancelled its write, which only the marker tells.
    if (result.error == hr::Errc::withdrawn || result.error == hr::Errc::closed) return;
    check_envelope(result, {notice_tag(said_.round), theirs_.pages.notice});
    require_success(result);
    check_bytes(notice_, theirs_.pages.notice, "a notice");
    theirs_.pages.check(area(), "a list, at its notice");
    tally(board->lists, theirs_.pages.content);
    noticed_ = true;
  }

  // A write that was cancelled without harm has put all its bytes in place, or none.
  void finish_list() {
    const hr::Result result = notice_in_.cancel();
    const bool arrived = !result.error;
    if (heard_.sent_notice != 0) {
      if (result.error == hr::Errc::cancelled) throw Violation{"lost message: a notice"};
      require_success(result);
    } else if (arrived) {
      throw Violation{"doubled message: the notice of a write that was cancelled has arrived"};
    }
    if (arrived && !noticed_) check_notice();
    const std::span<std::byte> used = theirs_.pages.part_of(area());
    if (!arrived && !is_zero(used)) theirs_.pages.check(area(), "a list that was cancelled");
    std::memset(used.data(), 0, used.size());
  }

  void check_marker() {
    if (heard_.round != said_.round) throw Violation{"lost or doubled message: another round's marker came"};
    if (any_running(first_receive_, jobs_.size()))
      throw Violation{"lost message: a receive still waits after the peer's flush"};
    if (heard_.wrote != 0) {
      check_bytes(line_.stock.window.bytes().subspan(theirs_.write_offset, theirs_.written.size()),
                  theirs_.written, "a write");
      tally(board->writes, theirs_.written);
    }
    finish_list();
    if (!doubtful_in_) return;
    const hr::Result result = doubtful_in_.cancel();
    if (heard_.sent_doubtful == 0) {
      if (!result.error) throw Violation{"doubled message: a send that was cancelled has arrived"};
      return;
    }
    if (result.error == hr::Errc::cancelled) throw Violation{"lost message: one that outran its cancel"};
    check_envelope(result, theirs_.doubtful);
    require_success(result);
    check_bytes(doubtful_place_.bytes, theirs_.doubtful.content, "a message");
    tally(board->messages, theirs_.doubtful.content);
  }

  Line<Host>& line_;
  Random random_;
  Plan ours_;
  Plan theirs_;
  Marker said_;
  Marker heard_;
  std::vector<Job> jobs_;  // what this end starts, and from `first_receive_` on its receives
  Place doubtful_place_;
  std::vector<std::byte> notice_ = std::vector<std::byte>(theirs_.pages.notice.size());
  std::vector<RequestOf<Host>> requests_;  // one for each job
  RequestOf<Host> notice_in_, doubtful_in_, flush_, marker_in_, marker_out_;
  std::size_t next_send_ = 0;
  std::size_t first_receive_ = 0;
  std::size_t next_receive_ = 0;
  bool listening_ = false;
  bool noticed_ = false;
  bool heard_all_ = false;
  bool checked_ = false;
};

}  // namespace test::soak
