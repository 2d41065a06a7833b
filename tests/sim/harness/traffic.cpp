#include "sim/harness/traffic.hpp"

#include <cstring>
#include <list>

namespace test::sim {
namespace {

void demand(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error{otherwise};
}

void wipe(Bytes& bytes) {
  if (!bytes.empty()) std::memset(bytes.data(), 0, bytes.size());
}

// Names the place of each piece of one range, last piece first.
hr::PieceList in_reverse(const std::vector<std::span<std::byte>>& cut) {
  std::deque<hr::ListPiece> pieces;
  for (const std::span<std::byte> piece : cut)
    pieces.emplace_front(piece, static_cast<std::uint64_t>(piece.data() - cut.front().data()));
  return pieces;
}

}  // namespace

Traffic::Traffic(World& world, Pair& pair, Random& random, Duration length, bool doomed, std::size_t scale,
                 Priorities priorities)
    : world_{world}, pair_{pair}, random_{random}, doomed_{doomed}, scale_{scale}, priorities_{priorities} {
  for (const std::size_t side : {dialler, acceptor}) plan(side, length);
  for (End& end : ends_) {
    // A list, since Clang 19 finds a deprecated call in GCC 12's `stable_sort`.
    std::list<Call> in_order{end.calls.begin(), end.calls.end()};
    in_order.sort([](const Call& left, const Call& right) { return left.due < right.due; });
    end.calls.assign(in_order.begin(), in_order.end());
    // Only a message that came twice could match this.
    end.calls.push_back({Kind::spare_recv, end.calls.empty() ? world.now() : end.calls.back().due});
  }
  closes_.fill(random.one_in(3));
  closes_.at(random.below(2)) = true;
}

// After a failed check, rails may still point into the memory that goes with this.
Traffic::~Traffic() {
  for (Host* const host : pair_.hosts) host->node = {};
}

void Traffic::plan(std::size_t side, Duration length) {
  Instant due = world_.now();
  Instant receive_due = due;
  for (std::uint64_t left = random_.below(24); left > 0; --left) {
    // Bursts, and gaps in which rails fall idle.
    if (random_.one_in(3)) due += random_.up_to(length / 3);
    const Kind kind =
        random_.pick({Kind::send, Kind::send, Kind::send, Kind::write, Kind::read, Kind::flush});
    Transfer* const transfer = kind == Kind::flush ? nullptr : &add_transfer();
    ends_.at(side).calls.push_back({kind, due, transfer});
    if (kind == Kind::send) {
      // Receives are posted in the order of their messages, some before them and some after.
      receive_due = std::max(receive_due, due - 20ms + random_.up_to(30ms));
      ends_.at(1 - side).calls.push_back({Kind::recv, receive_due, transfer});
    } else if (transfer != nullptr) {
      Bytes& open = kind == Kind::write ? transfer->destination : transfer->source;
      transfer->window = pair_.ends.at(1 - side).expose(std::span{open});
    }
  }
}

Traffic::Transfer& Traffic::add_transfer() {
  const auto most = random_.pick<std::size_t>(
      {1, 100, 100, 5 * kib, 10 * kib, 40 * kib, 100 * kib * scale_, 300 * kib * scale_});
  Transfer& transfer = transfers_.emplace_back();
  transfer.seed = random_.next();
  transfer.tag = hr::Tag{random_.below(3)};
  if (random_.one_in(8) && priorities_ == Priorities::mixed) transfer.priority = hr::Priority::urgent;
  transfer.source = pattern(random_.below(most), transfer.seed);
  transfer.destination.resize(transfer.source.size());
  return transfer;
}

Instant Traffic::next_call() const {
  Instant next = never;
  for (const End& end : ends_) {
    const auto later =
        std::ranges::find_if(end.calls, [&](const Call& call) { return call.due > world_.now(); });
    if (later != end.calls.end()) next = std::min(next, later->due);
  }
  return next;
}

bool Traffic::over() const {
  return std::ranges::all_of(ends_,
                             [](const End& end) { return std::ranges::all_of(end.calls, &Call::ended); });
}

std::string Traffic::unfinished() const {
  constexpr std::array names{"send", "recv", "write", "read", "flush", "close", "spare recv"};
  std::string text;
  for (const std::size_t side : {dialler, acceptor}) {
    text += side == dialler ? "\ndialler:" : "\nacceptor:";
    for (const Call& call : ends_.at(side).calls) {
      if (!call.ended) text += std::string{" "} + names.at(static_cast<std::size_t>(call.kind));
    }
  }
  return text;
}

void Traffic::check_memory() const {
  for (const Transfer& transfer : transfers_)
    demand(!transfer.retired || all_zero(transfer.destination),
           "a buffer was written after its request ended");
}

bool Traffic::run(std::size_t side) {
  End& end = ends_.at(side);
  Host& host = *pair_.hosts.at(side);
  if (!end.closing && may_close(side)) {
    end.closing = true;
    end.calls.push_back({Kind::close, world_.now()});
  }
  const std::size_t made = end.requests.size();
  while (end.requests.size() < end.calls.size() && end.calls[end.requests.size()].due <= world_.now())
    end.requests.push_back(make(side, end.calls[end.requests.size()]));
  if (end.requests.size() == made && end.completions == host.completions()) return false;
  while (const std::optional<std::size_t> index = host.node.wait_any(end.requests, 0s))
    check(side, *index, end.requests[*index].wait(0s));
  end.completions = host.completions();
  return true;
}

// Its own sends, reads and writes may be under way. The peer's would be refused.
bool Traffic::may_close(std::size_t side) const {
  const End& end = ends_.at(side);
  const auto receives = [](const Call& call) { return call.kind == Kind::recv; };
  const auto starts = [&](const Call& call) { return call.kind <= Kind::flush && !receives(call); };
  return closes_.at(side) && end.requests.size() == end.calls.size() &&
         std::ranges::none_of(end.calls, [&](const Call& call) { return receives(call) && !call.ended; }) &&
         std::ranges::none_of(ends_.at(1 - side).calls,
                              [&](const Call& call) { return starts(call) && !call.ended; });
}

std::vector<std::span<std::byte>> Traffic::cut_up(Bytes& bytes) {
  std::vector<std::span<std::byte>> list;
  std::span<std::byte> rest{bytes};
  while (random_.one_in(2)) {
    list.push_back(rest.first(random_.below(rest.size() + 1)));
    rest = rest.subspan(list.back().size());
  }
  list.push_back(rest);
  return list;
}

hr::Request Traffic::make(std::size_t side, const Call& call) {
  hr::Channel& channel = pair_.ends.at(side);
  if (call.kind == Kind::close) return channel.close();
  // A failure drops the large messages and keeps the small, so a receive could get another's. This call
  // just gives the error.
  if (doomed_ && channel.stats().state == hr::ChannelState::failed) return channel.ready();
  if (call.kind == Kind::flush) return channel.flush();
  if (call.kind == Kind::spare_recv) return channel.recv(hr::any_tag, std::span{spare_});

  Transfer& transfer = *call.transfer;
  const auto list =
      cut_up(call.kind == Kind::send || call.kind == Kind::write ? transfer.source : transfer.destination);
  if (call.kind > Kind::recv && random_.one_in(2)) {
    const hr::WindowToken token = transfer.window.token();
    return call.kind == Kind::write ? channel.write(token, in_reverse(list), transfer.priority)
                                    : channel.read(token, in_reverse(list), transfer.priority);
  }
  switch (call.kind) {
    case Kind::send:
      return list.size() == 1 ? channel.send(transfer.tag, list[0], transfer.priority)
                              : channel.send(transfer.tag, list, transfer.priority);
    case Kind::recv:
      return random_.one_in(2) ? channel.recv(hr::any_tag, list) : channel.recv(transfer.tag, list);
    case Kind::write: return channel.write(transfer.window.token(), 0, list, transfer.priority);
    default: return channel.read(transfer.window.token(), 0, list, transfer.priority);
  }
}

void Traffic::check(std::size_t side, std::size_t index, const hr::Result& result) {
  Call& call = ends_.at(side).calls[index];
  if (call.kind == Kind::spare_recv) {
    demand(result.error != success, "a message came twice");
  } else if (result.error && !doomed_) {
    throw std::runtime_error{"a request failed: " + result.error.message()};
  }
  call.ended = true;
  if (call.transfer == nullptr) {
    if (!result.error) check_arrived(side, index);
    return;
  }

  Transfer& transfer = *call.transfer;
  if (call.kind != Kind::send && !result.error) {
    demand(result.size == transfer.source.size() && (call.kind != Kind::recv || result.tag == transfer.tag),
           "a message came out of order");
    demand(matches(transfer.destination, transfer.seed), "wrong bytes arrived");
  }
  // The peer's window is at rest only if the call succeeded.
  if (call.kind == Kind::send || call.kind == Kind::write || (call.kind == Kind::read && !result.error))
    wipe(transfer.source);
  if (call.kind == Kind::recv || call.kind == Kind::read || (call.kind == Kind::write && !result.error)) {
    wipe(transfer.destination);
    transfer.retired = true;
  }
}

// What a flush or a close promises of the calls before it.
void Traffic::check_arrived(std::size_t side, std::size_t calls) const {
  std::uint64_t messages = 0;
  for (const Call& call : std::span{ends_.at(side).calls}.first(calls)) {
    if (call.kind != Kind::send && call.kind != Kind::write) continue;
    const Transfer& transfer = *call.transfer;
    messages += call.kind == Kind::send;
    const bool may_be_held =
        call.kind == Kind::send && transfer.source.size() <= Cpu::capabilities.eager_limit;
    demand(may_be_held || transfer.retired || matches(transfer.destination, transfer.seed),
           "a flush or a close ended before the bytes had arrived");
  }
  demand(pair_.ends.at(1 - side).stats().messages_received >= messages,
         "a flush or a close ended before the messages had arrived");
}

}  // namespace test::sim
