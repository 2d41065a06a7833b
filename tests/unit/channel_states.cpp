#include <algorithm>
#include <array>

#include "headrace/channel/protocol/shutdown.hpp"
#include "headrace/channel/wire/control.hpp"
#include "headrace/channel/wire/frames.hpp"
#include "headrace/channel/wire/hello.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;

// tests/system/wire.cpp pins the earlier values of each, as they cross the wire.
static_assert(static_cast<int>(FrameType::request_acks) == 14 && static_cast<int>(FrameType::control) == 16 &&
              static_cast<int>(FrameType::ipc_forgotten) == 22 && static_cast<int>(FrameType::probe) == 24);
static_assert(static_cast<int>(ControlMessage::Type::fence) == 9 &&
              static_cast<int>(ControlMessage::Type::pong) == 12);
static_assert(static_cast<int>(Hello::Kind::rejoin) == 4 && static_cast<int>(Hello::Kind::refusal) == 7);

TEST_CASE("the two directions of a close take their steps in any interleaving") {
  // Each true is the next step of this end's close, and each false the next of the peer's.
  std::array is_local{false, false, true, true, true, true};
  do {
    TraceTrack untraced;
    Shutdown shutdown{untraced};
    CHECK_FALSE(shutdown.has_begun());
    for (const bool local : is_local) {
      if (!local && shutdown.peer() == Shutdown::Peer::open) {
        shutdown.on_closing_received();
      } else if (!local) {
        shutdown.on_drained_sent();
      } else if (shutdown.local() == Shutdown::Local::open) {
        CHECK_FALSE(shutdown.on_drained_received());
        shutdown.on_close_called();
      } else if (shutdown.local() == Shutdown::Local::flushing) {
        CHECK_FALSE(shutdown.on_drained_received());
        shutdown.on_closing_sent();
      } else if (shutdown.local() == Shutdown::Local::closing_sent) {
        CHECK(shutdown.on_drained_received());
      } else {
        shutdown.on_transfers_ended();
      }
      CHECK(shutdown.has_begun());
    }
    // A peer that repeats its frames moves neither machine back.
    shutdown.on_closing_received();
    CHECK(shutdown.on_drained_received());
    CHECK(shutdown.local() == Shutdown::Local::finishing);
    CHECK(shutdown.peer() == Shutdown::Peer::drained_sent);
  } while (std::next_permutation(is_local.begin(), is_local.end()));
}
