// The bytes of the feed's messages, which every release must keep.
#include <headrace/feed/protocol/messages.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

// Spells six little-endian words and a tail, without the library's help.
Bytes spelled(const std::array<std::uint64_t, 6>& words, std::string_view tail = {}) {
  Bytes bytes;
  for (const std::uint64_t word : words) {
    for (int shift = 0; shift < 64; shift += 8) bytes.push_back(static_cast<std::byte>(word >> shift));
  }
  for (const char letter : tail) bytes.push_back(static_cast<std::byte>(letter));
  return bytes;
}

// The fields of each sample differ, so a message that decodes and encodes to its own bytes was read right.
template <class Message>
void check_bytes(const Message& message, const Bytes& expected) {
  CHECK(wire::encode(message) == expected);
  CHECK(wire::encode(std::get<Message>(wire::decode(expected).value())) == expected);
}

constexpr std::uint64_t wide_request = 0x8877'6655'4433'2211;
constexpr std::uint64_t hrfeed_version_1 = 0x0001'6465'6566'7268;

TEST_CASE("each of a loader's messages has the bytes of version 1") {
  CHECK(wire::control_tag.value == 0);
  check_bytes(wire::Ping{}, spelled({1}));
  check_bytes(wire::Ask{.request = wide_request, .batch = {.seed = 11, .epoch = 12, .index = 13}, .step = 20},
              spelled({2, wide_request, 11, 12, 13, 40}));
  check_bytes(wire::Ask{.request = 9, .step = 20, .borrows = true}, spelled({2, 9, 0, 0, 0, 41}));
  check_bytes(wire::Fetch{wide_request}, spelled({3, wide_request}));
  check_bytes(wire::Drop{wide_request}, spelled({4, wide_request}));
  check_bytes(wire::Defer{wide_request}, spelled({5, wide_request}));
}

TEST_CASE("each of a worker's messages has the bytes of version 1") {
  check_bytes(wire::Status{.identity = 11, .batches = 12, .threads = 13, .dataset = "photos"},
              spelled({6, hrfeed_version_1, 11, 12, 13}, "photos"));
  check_bytes(wire::Ready{.request = wide_request,
                          .size = 11,
                          .make_time = 12us,
                          .region = 13,
                          .header = wire::text_bytes("head")},
              spelled({7, wide_request, 11, 12'000, 13}, "head"));
  check_bytes(wire::Failed{.request = wide_request, .text = "no file"},
              spelled({8, wide_request}, "no file"));
  check_bytes(wire::Evicted{wide_request}, spelled({9, wide_request}));
}

TEST_CASE(
    "what was added to version 1 lies in bytes that the first release ignores, or is sent only if asked "
    "for") {
  check_bytes(wire::Status{.identity = 11, .batches = 12, .threads = 13, .reports = true},
              spelled({6, hrfeed_version_1, 11, 12, 13, 1}));
  check_bytes(wire::Ask{.request = 9, .report = true}, spelled({2, 9}, "\1"));
  check_bytes(wire::Ask{.request = 9, .borrows = true, .writes = true}, spelled({2, 9, 0, 0, 0, 1}, "\10"));
  check_bytes(wire::Ask{.request = 9, .alone = true}, spelled({2, 9}, "\2"));
  check_bytes(wire::Started{wide_request, 12us}, spelled({10, wide_request, 12'000}));
  check_bytes(wire::Admitted{wide_request}, spelled({11, wide_request}));
  check_bytes(wire::Status{.has_siblings = true}, spelled({6, hrfeed_version_1, 0, 0, 0, 4}));
  check_bytes(wire::ListSiblings{}, spelled({12}));
  check_bytes(wire::Siblings{{0x0201, 0x0403}}, spelled({13, 0, 2}, "\1\2\3\4"));
}

TEST_CASE("a list of siblings is refused if it is cut short, or longer than 256") {
  CHECK(!wire::decode(spelled({13, 0, 2}, "\1\2\3")));
  CHECK(wire::decode(spelled({13, 0, 256}, std::string(514, 'x'))));
  CHECK(!wire::decode(spelled({13, 0, 257}, std::string(514, 'x'))));
}

TEST_CASE("version 1.1 is offered by a bit of the status, and a request's arguments follow its flags") {
  using namespace std::string_view_literals;
  check_bytes(wire::Status{.identity = 11, .batches = 12, .threads = 13, .takes_arguments = true},
              spelled({6, hrfeed_version_1, 11, 12, 13, 2}));
  check_bytes(wire::Ask{.request = 9, .arguments = wire::text_bytes("a\0z"sv)}, spelled({2, 9}, "\4a\0z"sv));
  check_bytes(wire::Ask{.request = 9, .report = true, .arguments = wire::text_bytes("")},
              spelled({2, 9}, "\5"));
  // Without the flag, the rest of the tail is left for a later version.
  const Bytes unflagged = spelled({2, 9}, "\1more");
  CHECK(!std::get<wire::Ask>(wire::decode(unflagged).value()).arguments);
}

TEST_CASE("an error's text is cut at 8 KiB by its sender and by its receiver") {
  const std::string text(9000, 'x');
  CHECK(wire::encode(wire::Failed{.request = 1, .text = text}) == spelled({8, 1}, text.substr(0, 8192)));
  const Bytes whole = spelled({8, 1}, text);
  CHECK(std::get<wire::Failed>(wire::decode(whole).value()).text.size() == 8192);
}

TEST_CASE("a message that is short, of no kind or of another version is refused, and spare words are not") {
  Bytes cut = spelled({1});
  cut.pop_back();
  for (const Bytes& bytes :
       {Bytes{}, cut, spelled({0}), spelled({14}), spelled({6, hrfeed_version_1 + (1ULL << 48), 1, 1})})
    CHECK(!wire::decode(bytes));
  CHECK(wire::decode(spelled({6, hrfeed_version_1, 1, 1, 1, 99})));
  CHECK(wire::decode(spelled({3, 1, 2, 3, 4, 5}, "more")));
}

}  // namespace
}  // namespace test
