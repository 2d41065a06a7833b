#include "support/hub.hpp"

namespace test {
namespace {

constexpr hr::Tag token_tag{0x70CE4};
constexpr hr::Tag echo_tag{0xEC40};

}  // namespace

void Remote::share(hr::Window& window) {
  const hr::WindowToken::Bytes bytes = window.token().to_bytes();
  EXPECT_OK(channel.send(token_tag, std::span{bytes}).wait(patience()));
}

hr::WindowToken Peer::token() {
  hr::WindowToken::Bytes bytes{};
  EXPECT_OK(channel.recv(token_tag, std::span{bytes}).wait(patience()));
  return hr::WindowToken::from_bytes(bytes);
}

Hub::Hub(Backend chosen)
    : backend{std::move(chosen)}, node{backend.node()}, listener{node.listen(backend.listen)} {}

Peer Hub::spawn(const std::function<void(Remote&)>& body) {
  const std::string address = listener.address();
  Child process{[&](const Line& parent) {
    hr::AnyNode own = backend.node();
    hr::Channel channel = own.connect(address);
    EXPECT_OK(channel.ready().wait(patience()));
    parent.say("ready");
    parent.hear(own);
    Remote remote{.node = std::move(own), .channel = std::move(channel), .parent = parent};
    body(remote);
  }};
  process.line().hear(node);
  hr::Channel channel = accept_from(listener);
  process.line().say();
  return {.process = std::move(process), .channel = std::move(channel)};
}

Peer Hub::spawn_idle() {
  return spawn([](Remote& remote) { remote.serve(); });
}

void Hub::poll_until_touched(hr::ConstSlice destination) {
  repeat_until([&] {
    node.poll();
    return touched(destination);
  });
}

hr::Channel accept_from(hr::Listener& listener) {
  std::optional<hr::Channel> channel = listener.try_accept(patience());
  if (!channel) throw std::runtime_error{"no peer came; last refusal: " + listener.stats().last_refusal};
  return std::move(*channel);
}

void ask_echo(hr::AnyNode& node, hr::Channel& channel) {
  for (const std::size_t size : {small, large}) {
    const hr::Buffer question = filled(node, size, size);
    hr::Buffer answer = allocate(node, size);
    EXPECT_OK(channel.send(echo_tag, question).wait(patience()));
    EXPECT_OK(channel.recv(echo_tag, answer).wait(patience()));
    EXPECT(matches(answer, size));
  }
}

void give_echo(hr::AnyNode& node, hr::Channel& channel) {
  for (const std::size_t size : {small, large}) {
    hr::Buffer message = allocate(node, size);
    EXPECT_OK(channel.recv(echo_tag, message).wait(patience()));
    EXPECT_OK(channel.send(echo_tag, message).wait(patience()));
  }
  node.poll();  // a send that has ended is on its way only by the next poll
}

}  // namespace test
