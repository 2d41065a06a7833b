#include "engine.hpp"

#include <fcntl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine_channel.hpp"
#include "engine_list.hpp"
#include "engine_memory.hpp"
#include "engine_request.hpp"
#include "engine_stats.hpp"
#include "gil.hpp"
#include "headrace/engine.hpp"
#include "node.hpp"

namespace binding::engine {
namespace {

/// Holds a handle that one Python thread may close while others use it.
template <class Handle>
class Closable {
 public:
  /// The text is the error of calls that come too late, and must be a literal.
  Closable(Handle handle, const char* closed_text) noexcept
      : handle_{std::move(handle)}, closed_text_{closed_text} {}
  Closable(const Closable&) = delete;
  Closable& operator=(const Closable&) = delete;

  /// It takes no lock, which a forked child could find held.
  ~Closable() {
    without_gil([&] { handle_.reset(); });
  }

  /// `call` runs without the GIL.
  template <class Call>
  auto use(Call call) {
    if (closing_) refuse();
    const WithoutGil released;
    const std::shared_lock lock{mutex_};
    if (!handle_) refuse();
    return call(*handle_);
  }

  /// Waits for the calls in progress, and destroys the handle.
  void close() {
    closing_ = true;
    const WithoutGil released;
    const std::unique_lock lock{mutex_};
    handle_.reset();
  }

 private:
  [[noreturn]] void refuse() const { throw hr::Error{hr::Errc::closed, closed_text_}; }

  std::shared_mutex mutex_;
  std::optional<Handle> handle_;
  const char* closed_text_;
  /// The GIL guards it. It keeps new calls from starving `close` of the lock.
  bool closing_ = false;
};

class Listener {
 public:
  Listener(hr::EngineListener listener, std::shared_ptr<hr::Pool> pool)
      : pool_{std::move(pool)}, listener_{std::move(listener), "the listener is closed"} {}

  /// Waits until `take` has a channel. It stays here, so that a signal handler that raises loses none.
  void wait(double seconds) {
    if (!accepted_.empty()) return;
    std::optional<hr::EngineChannel> channel =
        listener_.use([&](hr::EngineListener& listener) { return listener.try_accept(as_timeout(seconds)); });
    if (channel) accepted_.push_back(std::make_unique<Channel>(std::move(*channel), pool_));
  }

  /// Gives null if none has come, or another thread was first.
  std::unique_ptr<Channel> take() {
    if (accepted_.empty()) return nullptr;
    std::unique_ptr<Channel> channel = std::move(accepted_.front());
    accepted_.pop_front();
    return channel;
  }

  /// The caller closes it.
  int duplicate_fd() {
    return listener_.use([](const hr::EngineListener& listener) {
      const int fd = ::fcntl(listener.fd(), F_DUPFD_CLOEXEC, 0);
      if (fd < 0) throw hr::detail::system_failure("cannot wait for the listener");
      return fd;
    });
  }

  std::string address() {
    return listener_.use([](const hr::EngineListener& listener) { return listener.address(); });
  }

  py::tuple stats() {
    const auto stats = listener_.use([](const hr::EngineListener& listener) { return listener.stats(); });
    return py::make_tuple(stats.accepted, stats.refused, in_python_terms(lenient_text(stats.last_refusal)));
  }

  void close() {
    listener_.close();
    const auto dropped = std::exchange(accepted_, {});
  }

 private:
  std::shared_ptr<hr::Pool> pool_;
  Closable<hr::EngineListener> listener_;
  std::deque<std::unique_ptr<Channel>> accepted_;
};

class Engine {
 public:
  explicit Engine(hr::AnyEngine engine) : engine_{std::move(engine), "the engine is closed"} {}

  std::unique_ptr<Listener> listen(const std::string& addresses) {
    return std::make_unique<Listener>(
        engine_.use([&](hr::AnyEngine& engine) { return engine.listen(addresses); }), pool_);
  }

  std::unique_ptr<Channel> connect(const std::string& addresses) {
    return std::make_unique<Channel>(
        engine_.use([&](hr::AnyEngine& engine) { return engine.connect(addresses); }), pool_);
  }

  std::unique_ptr<Allocation> allocate(std::size_t size) {
    return std::make_unique<Allocation>(
        engine_.use([&](hr::AnyEngine& engine) { return engine.allocate(size); }));
  }

  std::unique_ptr<Window> expose(const MemoryRef& memory, std::string_view access, bool direct) {
    hr::EngineWindow window = engine_.use([&](hr::AnyEngine& engine) {
      return engine.expose(memory->slices(), access_named(access), exposure_for(direct));
    });
    return std::make_unique<Window>(std::move(window), memory);
  }

  py::list report() {
    py::list reports;
    for (const hr::TransportReport& report :
         engine_.use([](const hr::AnyEngine& engine) { return engine.report(); }))
      reports.append(py::make_tuple(report.transport, report.usable, lenient_text(report.detail)));
    return reports;
  }

  void close() { engine_.close(); }

 private:
  /// It takes the messages that are received with no destination.
  std::shared_ptr<hr::Pool> pool_ = std::make_shared<hr::Pool>(make_message_pool());
  Closable<hr::AnyEngine> engine_;
};

std::unique_ptr<Engine> make_engine(const std::vector<std::string>& transports, unsigned threads,
                                    const std::vector<int>& cpus, const std::string& near,
                                    std::uint32_t connections, const std::optional<std::string>& key_file,
                                    bool trust_network, double handshake_timeout, double host_timeout,
                                    double cancel_grace, bool reconnect, const std::string& fabric_provider) {
  return std::make_unique<Engine>(without_gil([&] {
    const hr::Options options{.key = key_in(key_file),
                              .trust_network = trust_network,
                              .handshake_timeout = as_timeout(handshake_timeout).duration(),
                              .host_timeout = as_timeout(host_timeout).duration(),
                              .cancel_grace = as_timeout(cancel_grace).duration(),
                              .tcp = {.connections = connections},
                              .reconnect = reconnect,
                              .wait_at_max_announcements = true,
                              .fabric = {.provider = fabric_provider}};
    return hr::AnyEngine{[&](const hr::Options& own) { return make_node_with(transports, own); },
                         options,
                         {.threads = threads, .cpus = cpus, .near = near}};
  }));
}

std::vector<std::uint64_t> pop_all(hr::EngineQueue<>& queue) {
  std::vector<std::uint64_t> keys;
  while (const auto completion = queue.try_pop()) keys.push_back(completion->value);
  return keys;
}

void bind_memory(py::module_& module) {
  module.attr("dlpack_version") = Memory::dlpack_version;
  py::class_<Allocation>(module, "Allocation", py::buffer_protocol()).def_buffer(&Allocation::describe);

  py::class_<Memory, MemoryRef>(module, "Memory")
      .def(py::init())
      .def("append", &Memory::append)
      .def("size", &Memory::size)
      .def("first_read_only", &Memory::first_read_only)
      .def("is_same", &Memory::is_same)
      .def("devices", &Memory::devices);

  py::class_<PieceList>(module, "PieceList")
      .def(py::init(&PieceList::from_offsets))
      .def_static("blocks", &PieceList::from_blocks)
      .def("first_invalid", &PieceList::first_invalid)
      .def("pieces", [](const PieceList& self) { return self.list.pieces(); })
      .def("bytes", [](const PieceList& self) { return self.list.bytes(); });
}

void bind_request(py::module_& module) {
  py::class_<Request>(module, "EngineRequest")
      .def("key", &Request::key)
      .def("done", &Request::done)
      .def("wait", &Request::wait)
      .def("is_moving", &Request::is_moving)
      .def("cancel", &Request::cancel)
      .def("error", &Request::error)
      .def("cause", &Request::cause)
      .def("size", &Request::size)
      .def("piece", &Request::piece)
      .def("result", &Request::result);

  py::class_<hr::EngineQueue<>>(module, "EngineQueue")
      .def(py::init())
      .def("fd", &hr::EngineQueue<>::fd)
      .def("watch", [](hr::EngineQueue<>& self, Request& request) { request.report_to(self); })
      .def("pop_all", &pop_all);
}

void bind_channel(py::module_& module) {
  module.attr("token_size") = sizeof(hr::WindowToken::Bytes);
  module.def("window_size", [](std::string_view token) { return token_in(token).size(); });
  py::class_<Window>(module, "EngineWindow").def("token", &Window::token).def("revoke", &Window::revoke);

  py::class_<Channel>(module, "EngineChannel")
      .def("ready", &Channel::ready)
      .def("flush", &Channel::flush)
      .def("close", &Channel::close)
      .def("follow", &Channel::follow)
      .def("send", &Channel::send)
      .def("recv", &Channel::recv)
      .def("write", &Channel::write)
      .def("read", &Channel::read)
      .def("write_list", &Channel::write_list)
      .def("read_list", &Channel::read_list)
      .def("expose", &Channel::expose)
      .def("stats", [](const Channel& self) { return to_python(self.stats()); })
      .def("reason", [](const Channel& self) {
        const hr::ChannelStats stats = self.stats();
        return stats.error ? reason_of(stats) : py::str{};
      });
}

}  // namespace
}  // namespace binding::engine

void binding::bind_engine(py::module_& module) {
  using engine::Engine;
  using engine::Listener;
  engine::bind_memory(module);
  engine::bind_request(module);
  engine::bind_channel(module);

  py::class_<Listener>(module, "EngineListener")
      .def("wait", &Listener::wait)
      .def("take", &Listener::take)
      .def("duplicate_fd", &Listener::duplicate_fd)
      .def("address", &Listener::address)
      .def("stats", &Listener::stats)
      .def("close", &Listener::close);

  py::class_<Engine>(module, "Engine")
      .def(py::init(&engine::make_engine))
      .def("listen", &Engine::listen)
      .def("connect", &Engine::connect)
      .def("allocate", &Engine::allocate)
      .def("expose", &Engine::expose)
      .def("report", &Engine::report)
      .def("close", &Engine::close);
}
