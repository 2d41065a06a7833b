#include "support/relay.hpp"

#include <sys/socket.h>

#include <algorithm>

namespace test {

std::string Relay::lead_to(const std::string& target) {
  target_ = first_address(target);
  return entrance_.emplace(Socket::listening(host_of(target))).address();
}

void Relay::poll() {
  if (std::optional<Socket> dialler = entrance_.value().try_accept()) {
    connections_.push_back({.dialler = End{std::move(*dialler)}, .target = End{Socket::connected(target_)}});
    if (recording_) connections_.back().dialler.tape = connections_.back().target.tape = "";
  }
  for (Connection& connection : connections_) {
    if (first_held_ && &connection == &connections_.front()) continue;
    const std::size_t passed = pass(connection.dialler, connection.target, std::min(step_, allowance_));
    forwarded_ += passed;
    allowance_ -= passed;
    pass(connection.target, connection.dialler, step_);
  }
}

std::vector<Relay::Recording> Relay::recordings() const {
  std::vector<Recording> all;
  all.reserve(connections_.size());
  for (const Connection& each : connections_)
    all.push_back({each.dialler.tape.value(), each.target.tape.value()});
  return all;
}

void Relay::garble() {
  for (Connection& connection : connections_) connection.dialler.garbled = true;
}

void Relay::reset() {
  for (const Connection& connection : connections_) {
    connection.dialler.socket.reset_on_close();
    connection.target.socket.reset_on_close();
  }
  connections_.clear();
}

std::size_t Relay::pass(End& from, const End& to, std::size_t limit) const {
  if (limit == 0 || from.ended) return 0;
  if (from.unsent.empty()) {
    std::optional<std::string> arrived = from.socket.read(limit);
    from.ended = !arrived;
    if (arrived) from.unsent = std::move(*arrived);
    if (from.tape) *from.tape += from.unsent;
    if (const std::size_t at = from.unsent.find(hidden_); at != std::string::npos)
      from.unsent.replace(at, hidden_.size(), hidden_.size(), '?');
    if (from.garbled) std::ranges::fill(from.unsent, '\xff');
  }
  if (from.ended) ::shutdown(to.socket.fd(), SHUT_WR);
  if (from.unsent.empty()) return 0;
  const std::size_t taken = to.socket.write(std::string_view{from.unsent}.substr(0, limit));
  from.unsent.erase(0, taken);
  return taken;
}

}  // namespace test
