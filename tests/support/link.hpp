// The fixture of most tests: two nodes and a channel between them, all polled by the test's own thread.
#pragma once

#include <functional>
#include <optional>

#include "support/backend.hpp"
#include "support/bytes.hpp"
#include "support/expect.hpp"
#include "support/time.hpp"

namespace test {

inline constexpr hr::Tag tag{1};
inline constexpr hr::Tag other_tag{2};

// How `Link::expose` opens its windows. Set once, before the first test.
inline hr::Exposure suite_exposure = hr::Exposure::served;

// Something between the two nodes that needs polling too, such as a relay.
class Route {
 public:
  Route() = default;
  Route(const Route&) = delete;
  Route(Route&&) = delete;
  Route& operator=(const Route&) = delete;
  Route& operator=(Route&&) = delete;
  virtual ~Route() = default;

  // Gives the address to dial in place of `target`.
  virtual std::string lead_to(const std::string& target) = 0;
  virtual void poll() = 0;
};

// `tx` dialled and `rx` was accepted. The names give the usual direction; both ends can do everything.
struct Link {
  explicit Link(const Backend& backend, Route* through = nullptr) : Link{backend, backend, through} {}
  Link(const Backend& dialling, const Backend& listening, Route* through = nullptr);

  void poll();
  void poll_until(const std::function<bool()>& done);

  // Polls for long enough that whatever can happen has.
  void settle();

  // Polls until the request has ended, and collects its result.
  hr::Result finish(hr::Request& request);
  hr::Result finish(hr::Request&& request);

  // The first error among the requests, once all have ended.
  std::error_code finish_all(std::span<hr::Request> requests);

  // Opens a window on `rx`. A test hands the token over in memory, ahead of the keys that a message would
  // follow, so this waits for those.
  template <class Data = std::initializer_list<hr::Slice>>
  hr::Window expose(Data&& data, hr::Access access = hr::Access::read_write,
                    hr::Exposure exposure = suite_exposure) {
    hr::Window window = rx.expose(std::forward<Data>(data), access, exposure);
    if (exposure == hr::Exposure::direct) EXPECT_OK(finish(rx.flush()));
    return window;
  }

  // Polls until the listener has a peer.
  hr::Channel accept();

  // Whether a fresh message gets from `tx` to `rx` intact. It has a tag of its own.
  bool carries(std::size_t size = small);

  Route* route;
  hr::AnyNode tx_node;
  hr::AnyNode rx_node;
  hr::Listener listener;
  hr::Channel tx;
  hr::Channel rx;
};

// A buffer of the node's, in the memory that the suite runs on.
hr::Buffer allocate(hr::AnyNode& node, std::size_t size);

// The same, holding the pattern for `seed`.
hr::Buffer filled(hr::AnyNode& node, std::size_t size, std::uint64_t seed, hr::Memory memory = buffer_memory);

// Memory as if the node had not allocated it: a raw span or, since device memory cannot be one, adopted.
class Foreign {
 public:
  Foreign(hr::AnyNode& node, hr::Slice memory);

  [[nodiscard]] hr::Slice slice() const { return slice_; }

 private:
  hr::Buffer adopted_;
  hr::Slice slice_;
};

// Destroys what the handle owns, and leaves the handle moved from.
template <class Handle>
void destroy(Handle& handle) {
  [[maybe_unused]] const Handle doomed{std::move(handle)};
}

// What a call threw; a code of success if it threw nothing.
struct Thrown {
  std::error_code code;
  std::string text;
};

template <class Call>
Thrown thrown_by(Call call) {
  try {
    static_cast<void>(call());
  } catch (const hr::Error& error) {
    return {.code = error.code(), .text = error.what()};
  }
  return {};
}

// The reason given for a fallback that has `word` in its name or its reason.
std::optional<std::string> fallback_about(const hr::ChannelStats& stats, std::string_view word);

}  // namespace test
