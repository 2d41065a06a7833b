#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/core/tag.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/types/batch_id.hpp"

// A loader and a worker exchange these messages, and only this file knows their bytes. Every message has the
// control tag. The loader numbers its requests, and a batch's payload is sent with that number as its tag.
namespace headrace::detail::feed {

inline constexpr Tag control_tag{0};
/// This spells "hrfeed", followed by the version.
inline constexpr std::uint64_t protocol_id = 0x0001'6465'6566'7268;
/// No more than this of a worker's error is passed on.
inline constexpr std::size_t max_error_text = 8192;

/// An `Ask` carries no more than this.
inline constexpr std::size_t max_arguments = std::size_t{64} << 20;
/// `Siblings` lists no more than this.
inline constexpr std::size_t max_siblings = 256;

// The loader sends these.

/// Asks for a `Status`.
struct Ping {};

/// Asks the worker to make a batch. It is answered by `Ready` or `Failed`.
struct Ask {
  std::uint64_t request = 0;
  headrace::feed::BatchId batch{};
  /// The trainer needs a batch with a lower step sooner. The index does not tell, since padding wraps it.
  std::uint64_t step = 0;
  /// The trainer would read the batch in the worker's memory.
  bool borrows = false;
  /// It would write there too. This is only for a worker whose status has `reports`, and older ones ignore
  /// it.
  bool writes = false;
  // These two are only for a worker whose status has `reports`.
  /// The worker sends `Started` if the batch takes a while.
  bool report = false;
  /// The worker makes nothing else meanwhile, and sends `Admitted` first.
  bool alone = false;
  /// Only a batch of an open epoch has these, and only for a worker whose status has `takes_arguments`. They
  /// refer to the sender's own data, or to the bytes that were decoded.
  std::optional<ConstBytes> arguments{};
};

/// Asks for the payload of a batch that is ready.
struct Fetch {
  std::uint64_t request = 0;
};

/// Tells the worker to forget the request, or returns the memory that was lent for it.
struct Drop {
  std::uint64_t request = 0;
  /// The lent memory may still be in use, so the worker must free it and never reuse it.
  bool keep = false;
};

/// Says that the loader has no room yet for a batch that is ready.
struct Defer {
  std::uint64_t request = 0;
};

/// Asks for `Siblings`. It is only for a worker whose status has `has_siblings`.
struct ListSiblings {};

// The worker sends these. Their views refer to the sender's own data, or to the bytes that were decoded.

/// Describes the worker. It comes first, and again whenever it changes.
struct Status {
  /// This tells the worker from others.
  std::uint64_t identity = 0;
  std::uint64_t batches = 0;
  std::uint64_t threads = 0;
  std::string_view dataset{};
  /// The worker honours an `Ask`'s `report` and `alone`.
  bool reports = false;
  bool takes_arguments = false;
  bool has_siblings = false;
};

/// Offers a batch that has been made.
struct Ready {
  std::uint64_t request = 0;
  std::uint64_t size = 0;
  Duration make_time{};
  /// Unless this is 0, the batch may be borrowed from the start of that region until `Drop` or `Fetch`.
  std::uint64_t region = 0;
  ConstBytes header{};
  /// The worker understands `Drop::keep`.
  bool keepable = false;
};

/// Says that the worker's code threw.
struct Failed {
  std::uint64_t request = 0;
  std::string_view text{};
};

/// Answers `Fetch` when the batch's memory has gone to another batch. The loader must ask again.
struct Evicted {
  std::uint64_t request = 0;
};

/// Says that a thread is making the batch. It comes again after each `Ping`.
struct Started {
  std::uint64_t request = 0;
  /// This leaves out any time for which the worker was stopped.
  Duration ran{};
};

/// Says that a batch which is to be made alone has the worker to itself, and is about to start.
struct Admitted {
  std::uint64_t request = 0;
};

/// Names the other workers on this one's host, as siblings.hpp describes.
struct Siblings {
  std::vector<std::uint16_t> offsets;
};

using Message = std::variant<Ping, Ask, Fetch, Drop, Defer, ListSiblings, Status, Ready, Failed, Evicted,
                             Started, Admitted, Siblings>;

enum class MessageKind : std::uint64_t {
  ping = 1,
  ask,
  fetch,
  drop,
  defer,
  status,
  ready,
  failed,
  evicted,
  started,
  admitted,
  list_siblings,
  siblings
};

/// Every message starts with this, and some have a tail after it.
struct MessageHeader {
  MessageKind kind{};
  std::uint64_t request = 0;
  std::uint64_t a = 0;
  std::uint64_t b = 0;
  std::uint64_t c = 0;
  std::uint64_t d = 0;
};

inline ConstBytes text_bytes(std::string_view text) noexcept { return std::as_bytes(std::span{text}); }

inline std::string_view as_text(ConstBytes bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::vector<std::byte> pack(const MessageHeader& header, ConstBytes tail = {}) {
  std::vector<std::byte> bytes(sizeof header + tail.size());
  store(bytes.data(), header);
  copy_bytes(bytes.data() + sizeof header, tail.data(), tail.size());
  return bytes;
}

inline std::vector<std::byte> encode(const Ping& /*ping*/) { return pack({MessageKind::ping}); }
inline std::vector<std::byte> encode(const Fetch& fetch) { return pack({MessageKind::fetch, fetch.request}); }
inline std::vector<std::byte> encode(const Drop& drop) {
  return pack({MessageKind::drop, drop.request, drop.keep ? 1U : 0U});
}
inline std::vector<std::byte> encode(const Defer& defer) { return pack({MessageKind::defer, defer.request}); }

inline std::vector<std::byte> encode(const Ask& ask) {
  const auto flags = static_cast<std::byte>((ask.report ? 1U : 0U) | (ask.alone ? 2U : 0U) |
                                            (ask.arguments ? 4U : 0U) | (ask.writes ? 8U : 0U));
  std::vector<std::byte> bytes = pack({MessageKind::ask, ask.request, ask.batch.seed, ask.batch.epoch,
                                       ask.batch.index, 2 * ask.step + (ask.borrows ? 1U : 0U)},
                                      ConstBytes{&flags, flags != std::byte{} ? 1U : 0U});
  if (ask.arguments) bytes.insert(bytes.end(), ask.arguments->begin(), ask.arguments->end());
  return bytes;
}

inline std::vector<std::byte> encode(const Status& status) {
  return pack(
      {MessageKind::status, protocol_id, status.identity, status.batches, status.threads,
       (status.reports ? 1U : 0U) | (status.takes_arguments ? 2U : 0U) | (status.has_siblings ? 4U : 0U)},
      text_bytes(status.dataset));
}

inline std::vector<std::byte> encode(const Ready& ready) {
  const auto nanoseconds = static_cast<std::uint64_t>(ready.make_time.count());
  return pack(
      {MessageKind::ready, ready.request, ready.size, nanoseconds, ready.region, ready.keepable ? 1U : 0U},
      ready.header);
}

inline std::vector<std::byte> encode(const Failed& failed) {
  return pack({MessageKind::failed, failed.request}, text_bytes(failed.text.substr(0, max_error_text)));
}

inline std::vector<std::byte> encode(const Evicted& evicted) {
  return pack({MessageKind::evicted, evicted.request});
}

inline std::vector<std::byte> encode(const Started& started) {
  return pack({MessageKind::started, started.request, static_cast<std::uint64_t>(started.ran.count())});
}

inline std::vector<std::byte> encode(const Admitted& admitted) {
  return pack({MessageKind::admitted, admitted.request});
}

inline std::vector<std::byte> encode(const ListSiblings& /*list*/) {
  return pack({MessageKind::list_siblings});
}

inline std::vector<std::byte> encode(const Siblings& siblings) {
  return pack({MessageKind::siblings, 0, siblings.offsets.size()},
              std::as_bytes(std::span{siblings.offsets}));
}

inline std::optional<Message> decode_siblings(std::uint64_t count, ConstBytes tail) {
  if (count > max_siblings || tail.size() < count * sizeof(std::uint16_t)) return std::nullopt;
  Siblings siblings;
  for (std::size_t at = 0; at < count; ++at)
    siblings.offsets.push_back(load<std::uint16_t>(tail.data() + at * sizeof(std::uint16_t)));
  return siblings;
}

/// Gives nothing unless the bytes are a message of this version. It ignores the words and the tail that a
/// kind does not use, so that a later version can use them.
inline std::optional<Message> decode(ConstBytes bytes) {
  if (bytes.size() < sizeof(MessageHeader)) return std::nullopt;
  const auto [kind, request, a, b, c, d] = load<MessageHeader>(bytes.data());
  const ConstBytes tail = bytes.subspan(sizeof(MessageHeader));
  switch (kind) {
    case MessageKind::ping: return Ping{};
    case MessageKind::ask: {
      const unsigned flags = tail.empty() ? 0U : std::to_integer<unsigned>(tail[0]);
      return Ask{.request = request,
                 .batch = {a, b, c},
                 .step = d / 2,
                 .borrows = d % 2 != 0,
                 .writes = (flags & 8U) != 0,
                 .report = (flags & 1U) != 0,
                 .alone = (flags & 2U) != 0,
                 .arguments = (flags & 4U) != 0 ? std::optional{tail.subspan(1)} : std::nullopt};
    }
    case MessageKind::fetch: return Fetch{request};
    case MessageKind::drop: return Drop{request, a % 2 != 0};
    case MessageKind::defer: return Defer{request};
    case MessageKind::status:
      if (request != protocol_id) return std::nullopt;
      return Status{.identity = a,
                    .batches = b,
                    .threads = c,
                    .dataset = as_text(tail),
                    .reports = (d & 1U) != 0,
                    .takes_arguments = (d & 2U) != 0,
                    .has_siblings = (d & 4U) != 0};
    case MessageKind::ready:
      return Ready{.request = request,
                   .size = a,
                   .make_time = Duration{static_cast<Duration::rep>(b)},
                   .region = c,
                   .header = tail,
                   .keepable = d % 2 != 0};
    case MessageKind::failed:
      return Failed{.request = request, .text = as_text(tail).substr(0, max_error_text)};
    case MessageKind::evicted: return Evicted{request};
    case MessageKind::started: return Started{request, Duration{static_cast<Duration::rep>(a)}};
    case MessageKind::admitted: return Admitted{request};
    case MessageKind::list_siblings: return ListSiblings{};
    case MessageKind::siblings: return decode_siblings(a, tail);
  }
  return std::nullopt;
}

}  // namespace headrace::detail::feed
