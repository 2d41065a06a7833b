// A TCP relay on the test's own thread: a forwarded port that can hold, slow or cut what goes through it.
#pragma once

#include <limits>
#include <list>

#include "support/link.hpp"
#include "support/socket.hpp"

namespace test {

class Relay final : public Route {
 public:
  std::string lead_to(const std::string& target) override;
  void poll() override;

  [[nodiscard]] std::string address() const { return entrance_.value().address(); }

  // Later connections go there, as a load balancer may send them.
  void redirect(std::string target) { target_ = std::move(target); }

  // Bytes passed on from the dialling end.
  [[nodiscard]] std::size_t forwarded() const { return forwarded_; }

  // Lets only this many more bytes through from the dialling end, until `release`.
  void hold_after(std::size_t bytes) { allowance_ = bytes; }
  [[nodiscard]] bool holding() const { return allowance_ == 0; }
  void release() { allowance_ = std::numeric_limits<std::size_t>::max(); }

  // Holds both ways of the first connection, which is a channel's set-up socket.
  void hold_first(bool held) { first_held_ = held; }

  // Moves at most this many bytes a poll, which cuts frames at awkward places.
  void trickle(std::size_t bytes) { step_ = bytes; }

  // From now on, every byte that the dialling end sends arrives as 0xff.
  void garble();

  // Overwrites this word, whichever end sends it in one piece.
  void hide(std::string word) { hidden_ = std::move(word); }

  // What each end of a connection has sent.
  struct Recording {
    std::string sent;
    std::string answered;
  };

  // Keeps all that passes on later connections.
  void record() { recording_ = true; }
  [[nodiscard]] std::vector<Recording> recordings() const;

  // Resets every connection, towards both ends.
  void reset();

 private:
  struct End {
    explicit End(Socket connected) : socket{std::move(connected)} {}

    Socket socket;
    std::string unsent;  // read from this end, and not yet taken by the other
    std::optional<std::string> tape;
    bool ended = false;
    bool garbled = false;
  };

  struct Connection {
    End dialler;
    End target;
  };

  std::size_t pass(End& from, const End& to, std::size_t limit) const;

  std::optional<Socket> entrance_;
  std::string target_;
  std::string hidden_;
  std::list<Connection> connections_;
  bool recording_ = false;
  bool first_held_ = false;
  std::size_t forwarded_ = 0;
  std::size_t allowance_ = std::numeric_limits<std::size_t>::max();
  std::size_t step_ = 256 * kib;
};

}  // namespace test
