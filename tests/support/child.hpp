// Real second processes, to kill, freeze and confine.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>

#include "support/descriptor.hpp"

namespace test {

// One end of the line between a process and its child, for keeping in step without the library.
class Line {
 public:
  explicit Line(Descriptor socket) : socket_{std::move(socket)} {}

  void say(std::string_view words = "go") const;

  // The other end's next words. Throws what the other end threw, or when it has gone or stays silent.
  std::string hear(Millis limit = patience()) const;

  // The same, polling `node` meanwhile.
  template <class Node>
  std::string hear(Node& node) const {
    repeat_until([&] {
      node.poll(1ms);
      return has_news();
    });
    return hear();
  }

  [[nodiscard]] bool has_news() const { return readable(socket_.get()); }

 private:
  friend class Child;

  void send(char kind, std::string_view words) const;

  Descriptor socket_;
};

// A forked process that runs `body`, which checks with EXPECT. It never outlives this object.
class Child {
 public:
  using Body = std::function<void(const Line& parent)>;

  explicit Child(const Body& body);
  Child(const Child&) = delete;
  Child(Child&& other) noexcept : pid_{std::exchange(other.pid_, 0)}, line_{std::move(other.line_)} {}
  Child& operator=(const Child&) = delete;
  Child& operator=(Child&&) = delete;
  ~Child() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] const Line& line() const { return line_; }

  // SIGKILL and SIGSTOP have taken effect when these return.
  void kill() noexcept;
  void freeze() const;
  void thaw() const;

  // Waits until the body has returned and the process has gone. Throws what the body threw.
  void join();

  // The same, polling `node` meanwhile.
  template <class Node>
  void join(Node& node) {
    repeat_until([&] {
      node.poll(1ms);
      return line_.has_news();
    });
    join();
  }

 private:
  [[noreturn]] static void run(const Body& body, const Line& parent);

  pid_t pid_ = 0;
  Line line_{Descriptor{}};
};

// Runs `body` in a child, free to change its process for good, and makes its outcome the test's.
void check_in_child(const std::function<void()>& body);

}  // namespace test
