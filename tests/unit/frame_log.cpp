// The log from which a striped channel sends its frames, and sends them again.
#include <headrace/channel/rails/frame_log.hpp>

#include "support/bytes.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("a logged frame's payload counts once, however often it is refused or replayed") {
  hr::detail::FrameLog log;
  log.append({}, Bytes(small), small);
  std::size_t counted = 0;
  for (const bool has_room : {false, true, true}) {
    const std::uint32_t sent = log.send([&](auto /*header*/, auto /*body*/, std::size_t payload) {
      if (has_room) counted += payload;
      return has_room;
    });
    CHECK(sent == (has_room ? 1U : 0U));
    log.rewind();
  }
  CHECK(counted == small);
}

}  // namespace
}  // namespace test
