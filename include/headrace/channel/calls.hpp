#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/channel/intake.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/channel/setup/gate.hpp"
#include "headrace/core/linkage.hpp"

// The calls of the public handles that reach into the engine. With HEADRACE_SEPARATE_COMPILATION only the
// library's own file reads this.
namespace headrace {

template <class Name>
detail::TransportSlot detail::open_transport(DriverContext context) {
  using T = Backend<Name>;
  static_assert(Transport<T, Lane>);
  try {
    return {T::capabilities, std::make_unique<DriverOf<typename T::template Driver<Lane>>>(context), {}};
  } catch (const Error& error) {
    return {T::capabilities, nullptr, Failure{error}};
  }
}

[[gnu::noinline]] HEADRACE_CALL void detail::Disposer::operator()(EngineBase* engine) const noexcept {
  // A forked child leaves everything be: the engine's memory is shared with the parent's peers.
  if (!engine->forked()) delete static_cast<Engine*>(engine);
}

HEADRACE_CALL void detail::Disposer::operator()(ChannelImpl* link) const noexcept { delete link; }
HEADRACE_CALL void detail::Disposer::operator()(ListenerImpl* gate) const noexcept { delete gate; }
HEADRACE_CALL void detail::Disposer::operator()(Exposure* exposure) const noexcept { delete exposure; }

HEADRACE_CALL bool Request::test() {
  if (engine_.usable()) running() ? static_cast<void>(engine_->poll()) : engine_->send_off();
  return !running();
}

HEADRACE_CALL Result Request::cancel() {
  if (running()) op_->link->cancel(*op_);
  return collect();
}

[[gnu::noinline]] HEADRACE_CALL Errc Request::block(detail::EngineBase& engine, const detail::Op& op,
                                                    Timeout timeout) {
  switch (static_cast<detail::Engine&>(engine).wait([&op](bool) { return op.ended(); }, timeout)) {
    case detail::Engine::Outcome::timed_out: return Errc::timed_out;
    case detail::Engine::Outcome::interrupted: return Errc::interrupted;
    default: return {};
  }
}

[[gnu::noinline]] HEADRACE_CALL void Request::send_off(detail::EngineBase& engine) {
  if (engine.usable()) static_cast<detail::Engine&>(engine).send_off();
}

[[gnu::noinline]] HEADRACE_CALL std::error_code Request::collect_failure() noexcept {
  if (state_ != State::empty) state_ = State::collected;
  if (state_ == State::empty || engine_.forked()) {
    size_ = 0;
    tag_ = {};
    return engine_.why_unusable();
  }
  if (detail::Op* const op = std::exchange(op_, nullptr)) {
    error_ = op->error;
    size_ = error_ == Errc::short_buffer || error_ == Errc::pool_exhausted ? op->size : 0;
    tag_ = {op->tag};
    engine_->recycle(*op);
  }
  return error_.code();
}

[[gnu::noinline]] HEADRACE_CALL Result Request::give_up(Errc early) {
  Result result = cancel();
  if (result.error == Errc::cancelled) result.error = early;
  return result;
}

[[gnu::noinline]] HEADRACE_CALL void Request::drop() noexcept { static_cast<void>(cancel()); }

HEADRACE_CALL void Window::revoke() noexcept {
  detail::Exposure* const exposure = exposure_.get();
  if (exposure != nullptr && exposure->link != nullptr) exposure->link->revoke(*exposure);
  exposure_ = {};
}

template <class Submit>
detail::Op* Channel::start(detail::Op::Kind kind, Submit submit) {
  detail::ChannelImpl* const link = impl_.get();
  if (link == nullptr || !impl_.engine()->open()) return nullptr;
  detail::Op& op = impl_.engine()->new_op(kind, link);
  submit(*link, op);
  return &op;
}

template <class Data>
Request Channel::reach(detail::Op::Kind kind, WindowToken window, std::uint64_t offset, const Data& data,
                       Priority priority) {
  return request_for(start(kind, [&](detail::ChannelImpl& link, detail::Op& op) {
    op.priority = priority;
    op.window = window.key_;
    op.window_offset = offset;
    data.copy_to(op.memory);
    op.size = op.memory.size();
    link.submit(op);
  }));
}

HEADRACE_CALL Request Channel::ready() {
  return request_for(start(detail::Op::Kind::ready,
                           [](detail::ChannelImpl& link, detail::Op& op) { link.await_ready(op); }));
}

[[gnu::flatten]] HEADRACE_CALL bool Channel::try_send(Tag tag, detail::ConstBytes bytes, Priority priority) {
  detail::ChannelImpl* const link = impl_.get();
  return link != nullptr && link->try_send(tag.value, bytes, priority);
}

[[gnu::noinline]] HEADRACE_CALL detail::Op* Channel::start_send(Tag tag, const detail::Source& source,
                                                                Priority priority) {
  return start(detail::Op::Kind::send, [&](detail::ChannelImpl& link, detail::Op& op) {
    op.tag = tag.value;
    op.priority = priority;
    source.copy_to(op.memory);
    op.size = op.memory.size();
    link.submit(op);
  });
}

[[gnu::flatten]] HEADRACE_CALL detail::Op* Channel::start_recv(std::uint64_t tag, bool any,
                                                               detail::Bytes bytes, detail::Block* block) {
  return start(detail::Op::Kind::recv, [&](detail::ChannelImpl& link, detail::Op& op) {
    op.filter.tag = tag;
    op.filter.any = any;
    impl_.engine()->set_destination(op, {bytes.data(), bytes.size(), block});
    link.receive(op);
  });
}

HEADRACE_CALL detail::Op* Channel::start_recv(detail::TagFilter tag, const detail::Destination& list) {
  return start(detail::Op::Kind::recv, [&](detail::ChannelImpl& link, detail::Op& op) {
    op.filter = tag;
    list.copy_to(op.memory);
    link.receive(op);
  });
}

HEADRACE_CALL Request Channel::recv(detail::TagFilter tag, Pool& pool) {
  detail::Block* const arena = detail::Internals::of(pool).get();
  if (arena == nullptr) return Request{Errc::invalid_handle};
  return request_for(start(detail::Op::Kind::recv, [&](detail::ChannelImpl& link, detail::Op& op) {
    op.filter = tag;
    op.pool = detail::BlockRef{arena};
    link.receive(op);
  }));
}

HEADRACE_CALL Request Channel::write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                                     Priority priority) {
  return reach(detail::Op::Kind::write, window, offset, source, priority);
}

HEADRACE_CALL Request Channel::read(WindowToken window, std::uint64_t offset,
                                    const detail::Destination& destination, Priority priority) {
  return reach(detail::Op::Kind::read, window, offset, destination, priority);
}

HEADRACE_CALL Request Channel::flush() {
  return request_for(
      start(detail::Op::Kind::flush, [](detail::ChannelImpl& link, detail::Op& op) { link.flush(op); }));
}

HEADRACE_CALL Request Channel::close() {
  return request_for(
      start(detail::Op::Kind::close, [](detail::ChannelImpl& link, detail::Op& op) { link.close(op); }));
}

HEADRACE_CALL void Channel::set_flow(const Flow& flow) {
  static_cast<void>(impl_.engine().require());
  const bool valid = flow.weight > 0 && flow.weight <= 1e9;
  if (!valid) throw Error{Errc::bad_option, "Flow::weight must be above 0 and at most 1e9"};
  impl_.get()->set_flow(flow);
}

HEADRACE_CALL ChannelStats Channel::stats() const {
  if (const detail::ChannelImpl* const link = impl_.get()) return link->stats();
  ChannelStats stats;
  stats.state = ChannelState::failed;
  stats.error = impl_.engine().why_unusable();
  stats.reason = stats.error.message();
  return stats;
}

HEADRACE_CALL Window Channel::open_window(const detail::Piece& piece, Access access) {
  detail::Engine& engine = impl_.engine().require();
  auto exposure = std::make_unique<detail::Exposure>();
  exposure->piece = piece;
  exposure->keep = detail::BlockRef{piece.block};
  exposure->readable = access != Access::write;
  exposure->writable = access != Access::read;
  impl_.get()->expose(*exposure);
  const WindowToken token{exposure->key, piece.size};
  return {{engine, std::move(exposure)}, token};
}

HEADRACE_CALL std::optional<Channel> Listener::try_accept(Timeout timeout) {
  detail::Engine& engine = impl_.engine().require();
  detail::ListenerImpl& gate = *impl_.get();
  if (!gate.has_channel()) engine.wait([&](bool) { return gate.has_channel(); }, timeout);
  if (!gate.has_channel()) return std::nullopt;
  return detail::Internals::make<Channel>(detail::Owned<detail::ChannelImpl>{engine, gate.take_channel()});
}

HEADRACE_CALL std::string Listener::address() const {
  return impl_.get() != nullptr ? impl_.get()->address() : "";
}

HEADRACE_CALL ListenerStats Listener::stats() const {
  return impl_.get() != nullptr ? impl_.get()->stats() : ListenerStats{};
}

HEADRACE_CALL AnyNode::AnyNode(const Options& options, std::initializer_list<detail::Engine::Opener> openers)
    : impl_{*new detail::Engine{options, openers}} {}

HEADRACE_CALL void AnyNode::shut_down() noexcept {
  if (impl_.usable()) impl_->shut_down();
}

HEADRACE_CALL Listener AnyNode::listen(std::string_view addresses) {
  detail::Engine& engine = impl_.require();
  return detail::Internals::make<Listener>(
      detail::Owned<detail::ListenerImpl>{engine, std::make_unique<detail::ListenerImpl>(engine, addresses)});
}

HEADRACE_CALL Channel AnyNode::connect(std::string_view addresses) {
  detail::Engine& engine = impl_.require();
  auto targets = detail::plan_targets(addresses, engine.options.local_address);
  return detail::Internals::make<Channel>(detail::Owned<detail::ChannelImpl>{
      engine, std::make_unique<detail::ChannelImpl>(engine, std::move(targets))});
}

HEADRACE_CALL Buffer AnyNode::allocate(std::size_t size, Memory memory) {
  const bool shareable = impl_.require().maps_buffers();
  return detail::Internals::make<Buffer>(
      detail::whole_block(detail::Region::allocate(size, memory, shareable)));
}

HEADRACE_CALL Buffer AnyNode::adopt(std::span<std::byte> bytes, Memory memory) {
  static_cast<void>(impl_.require());
  return detail::Internals::make<Buffer>(detail::whole_block(detail::Region::adopt(bytes, memory)));
}

HEADRACE_CALL bool AnyNode::poll() { return impl_.usable() && impl_->poll(); }

HEADRACE_CALL bool AnyNode::poll(Timeout timeout) {
  return impl_.usable() &&
         impl_->wait([](bool worked) { return worked; }, timeout) == detail::Engine::Outcome::done;
}

HEADRACE_CALL std::optional<std::size_t> AnyNode::wait_any(std::span<Request> requests, Timeout timeout) {
  const auto open = [](const Request& request) { return request.state_ == Request::State::uncollected; };
  const auto ended = [&](const Request& request) { return open(request) && !request.running(); };
  // From the last one found, or collecting them all in turn would take quadratic time.
  const auto start =
      requests.begin() + static_cast<std::ptrdiff_t>(last_found_ < requests.size() ? last_found_ : 0);
  const auto find = [&] {
    if (const auto later = std::find_if(start, requests.end(), ended); later != requests.end()) return later;
    const auto earlier = std::find_if(requests.begin(), start, ended);
    return earlier != start ? earlier : requests.end();
  };
  auto found = find();
  if (impl_.usable() && (found != requests.end() || std::none_of(requests.begin(), requests.end(), open))) {
    impl_->send_off();
  } else if (impl_.usable()) {
    std::uint64_t seen = impl_->endings();
    impl_->wait(
        [&](bool) {
          return std::exchange(seen, impl_->endings()) != impl_->endings() &&
                 (found = find()) != requests.end();
        },
        timeout);
  }
  if (found == requests.end()) return std::nullopt;
  return last_found_ = static_cast<std::size_t>(found - requests.begin());
}

HEADRACE_CALL bool AnyNode::arm() { return impl_.usable() && impl_->arm(); }

HEADRACE_CALL int AnyNode::fd() const noexcept { return impl_.usable() ? impl_->poller().fd() : -1; }

HEADRACE_CALL void AnyNode::wake() noexcept {
  if (impl_.usable()) impl_->poller().wake();
}

HEADRACE_CALL std::vector<TransportReport> AnyNode::report() const {
  std::vector<TransportReport> reports;
  for (const detail::TransportSlot& slot : impl_.require().transports()) {
    reports.push_back({std::string{slot.capabilities.name}, slot.driver != nullptr,
                       slot.driver ? slot.driver->describe() : slot.why_not.reason});
  }
  return reports;
}

namespace detail {

HEADRACE_CALL Result take_result(Request& request) {
  HEADRACE_ASSERT(is_done(request), "only a request that is done has a result");
  return request.cancel();
}

HEADRACE_CALL bool has_opened(const Channel& channel) noexcept {
  return Internals::of(channel).get()->started();
}

HEADRACE_CALL std::error_code error_of(const Channel& channel) noexcept {
  return Internals::of(channel).get()->ending().code;
}

HEADRACE_CALL std::optional<Channel> accept_pending(Listener& listener) {
  return Internals::of(listener).get()->has_channel() ? listener.try_accept() : std::nullopt;
}

HEADRACE_CALL const ListenerStats& stats_of(const Listener& listener) noexcept {
  return Internals::of(listener).get()->stats();
}

HEADRACE_CALL void check_addresses(std::string_view addresses) { plan_targets(addresses, ""); }

HEADRACE_CALL bool maps_buffers(const AnyNode& node) { return Internals::of(node).require().maps_buffers(); }

HEADRACE_CALL bool shares_memory(const Channel& channel) noexcept {
  return Internals::of(channel).get()->shares_memory();
}

HEADRACE_CALL bool export_region(Channel& channel, Region& region) {
  return Internals::of(channel).get()->export_region(region);
}

HEADRACE_CALL BlockRef import_region(Channel& channel, std::uint64_t region) {
  return Internals::of(channel).get()->import_region(region);
}

HEADRACE_CALL std::shared_ptr<Tracer> tracer_of(const AnyNode& node) {
  return Internals::of(node).require().shared_tracer();
}

}  // namespace detail
}  // namespace headrace
