// C++20 coroutines on a completion queue. Eight clients and their echo servers share one thread and one node,
// and each reads as straight-line code. It takes no arguments.
#include <algorithm>
#include <coroutine>
#include <cstddef>
#include <iostream>
#include <random>
#include <span>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

#include <headrace/headrace.hpp>
#include <headrace/transport/tcp.hpp>

namespace hr = headrace;

namespace {

/// A suspended coroutine, and where the result of its request goes.
struct Suspended {
  std::coroutine_handle<> coroutine;
  hr::Result* result;
};

using Queue = hr::CompletionQueue<Suspended>;

/// Suspends a coroutine until its request ends. A failure is thrown.
class Awaiter {
 public:
  Awaiter(Queue& queue, hr::Request request) : queue_{queue}, request_{std::move(request)} {}

  // Even a request that is done goes through the queue, so that no coroutine keeps the others waiting.
  static bool await_ready() { return false; }
  void await_suspend(std::coroutine_handle<> self) { queue_.add(std::move(request_), {self, &result_}); }

  hr::Result await_resume() {
    if (result_.error) throw std::system_error(result_.error);
    return std::move(result_);
  }

 private:
  Queue& queue_;
  hr::Request request_;
  hr::Result result_;
};

/// Owns a coroutine in which `co_await` takes a request and gives its result.
class Task {
 public:
  struct Promise {
    Task get_return_object() { return Task{std::coroutine_handle<Promise>::from_promise(*this)}; }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() {}
    static void unhandled_exception() { throw; }
    Awaiter await_transform(hr::Request request) const { return {*queue, std::move(request)}; }

    Queue* queue = nullptr;
  };
  using promise_type = Promise;

  Task(Task&& other) noexcept : coroutine_{std::exchange(other.coroutine_, nullptr)} {}
  ~Task() {
    if (coroutine_) coroutine_.destroy();
  }

  void start(Queue& queue) {
    coroutine_.promise().queue = &queue;
    coroutine_.resume();
  }

 private:
  explicit Task(std::coroutine_handle<Promise> coroutine) : coroutine_{coroutine} {}

  std::coroutine_handle<Promise> coroutine_;
};

/// Runs the tasks until all have returned, or one throws.
void run(hr::AnyNode& node, std::vector<Task> tasks) {
  // The queue goes before the tasks, so no request outlives the coroutine whose memory it uses.
  Queue queue{node};
  for (Task& task : tasks) task.start(queue);
  while (auto ended = queue.pop()) {
    *ended->value.result = std::move(ended->result);
    ended->value.coroutine.resume();
  }
}

constexpr unsigned clients = 8;
constexpr std::size_t largest = std::size_t{1} << 18;
constexpr hr::Tag payload{1};
constexpr hr::Tag goodbye{2};

Task serve(hr::Channel channel, hr::Buffer buffer) {
  for (;;) {
    const hr::Result got = co_await channel.recv(hr::any_tag, buffer);
    if (got.tag == goodbye) break;
    co_await channel.send(payload, buffer.slice(0, got.size));
  }
  co_await channel.close();
}

Task ask(hr::Channel channel, unsigned seed, std::size_t& checked) {
  std::minstd_rand random{seed};
  for (std::size_t size = 1; size <= largest; size *= 4) {
    std::vector<std::byte> message(size);
    std::vector<std::byte> echo(size);
    std::ranges::generate(message, [&] { return static_cast<std::byte>(random()); });
    co_await channel.send(payload, std::span{message});
    const hr::Result got = co_await channel.recv(payload, std::span{echo});
    if (got.size != size || echo != message) throw std::runtime_error("an echo differs from its message");
    checked += size;
  }
  co_await channel.send(goodbye, std::span<const std::byte>{});
  co_await channel.close();
}

}  // namespace

int main() {
  try {
    hr::Node<hr::Tcp> node;
    hr::Listener listener = node.listen("127.0.0.1:0");
    std::size_t checked = 0;
    std::vector<Task> tasks;
    for (unsigned client = 1; client <= clients; ++client) {
      tasks.push_back(ask(node.connect(listener.address()), client, checked));
      tasks.push_back(serve(listener.accept(), node.allocate(largest)));
    }
    run(node, std::move(tasks));
    std::cout << clients << " clients had " << checked << " bytes echoed, and every byte is right\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "coroutines: " << error.what() << '\n';
    return 1;
  }
}
