#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/completion_queue.hpp"
#include "headrace/channel/extension.hpp"
#include "headrace/channel/impl/listener_impl.hpp"
#include "headrace/channel/impl/open_transport.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/core/linkage.hpp"

// This file joins the public handles to the classes in impl/. With HEADRACE_SEPARATE_COMPILATION, only the
// library's own files read it.
namespace headrace {

[[gnu::noinline]] HEADRACE_CALL void detail::ImplDeleter::operator()(NodeBase* node) const noexcept {
  // A forked child leaks the node, since its memory is shared with the parent's peers.
  if (!node->forked()) delete static_cast<NodeImpl*>(node);
}

HEADRACE_CALL void detail::ImplDeleter::operator()(ChannelImpl* channel) const noexcept { delete channel; }
HEADRACE_CALL void detail::ImplDeleter::operator()(ListenerImpl* listener) const noexcept { delete listener; }
HEADRACE_CALL void detail::ImplDeleter::operator()(WindowImpl* window) const noexcept { delete window; }

// Requests and windows.

HEADRACE_CALL bool Request::test() {
  HEADRACE_ASSERT_EXCLUSIVE(node_.base());
  if (!running()) {
    if (node_.usable()) node_->flush_posted();
    return true;
  }
  if (node_.usable()) node_->poll();
  return !running();
}

HEADRACE_CALL Result Request::cancel() {
  HEADRACE_ASSERT_EXCLUSIVE(node_.base());
  end_early();
  return collect();
}

HEADRACE_CALL void Request::end_early() {
  if (!running()) return;
  if (!op_->settled()) op_->channel->cancel(*op_);
  // Capturing `this` would keep every temporary request out of registers.
  node_->await_drain([op = op_] { return op->ended(); });
}

[[gnu::noinline]] HEADRACE_CALL Errc Request::wait_for(detail::NodeBase& node, const detail::Op& op,
                                                       Timeout timeout) {
  switch (static_cast<detail::NodeImpl&>(node).wait([&op](bool) { return op.ended(); }, timeout)) {
    case detail::NodeImpl::Outcome::timed_out: return Errc::timed_out;
    case detail::NodeImpl::Outcome::interrupted: return Errc::interrupted;
    default: return {};
  }
}

[[gnu::noinline]] HEADRACE_CALL void Request::flush_posted(detail::NodeBase& node) {
  if (node.usable()) static_cast<detail::NodeImpl&>(node).flush_posted();
}

[[gnu::noinline]] HEADRACE_CALL std::error_code Request::collect_failure() noexcept {
  if (state_ != State::empty) state_ = State::collected;
  if (state_ == State::empty || node_.forked()) {
    size_ = 0;
    tag_ = {};
    return node_.why_unusable();
  }
  if (op_ != nullptr) {
    error_ = op_->error;
    size_ = error_ == Errc::short_buffer || error_ == Errc::pool_exhausted ? op_->size : op_->failed_piece;
    tag_ = {op_->tag};
    node_->recycle(*op_);
    op_ = nullptr;
  }
  return error_.code();
}

[[gnu::noinline]] HEADRACE_CALL Result Request::cancel_after(Errc interruption) {
  Result result = cancel();
  if (result.error == Errc::cancelled) result.error = interruption;
  return result;
}

[[gnu::noinline]] HEADRACE_CALL void Request::cancel_and_discard() noexcept { static_cast<void>(cancel()); }

HEADRACE_CALL void Window::revoke() noexcept {
  if (detail::WindowImpl* const window = impl_.get()) {
    HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
    detail::ChannelImpl::revoke(static_cast<detail::NodeImpl&>(*impl_.node().base()), *window);
    impl_.node()->await_drain([&] { return window->users.empty(); });
  }
  impl_ = {};
}

// Completion queues.

HEADRACE_CALL void detail::EndedRequests::poll() {
  HEADRACE_ASSERT_EXCLUSIVE(node_.base());
  if (!node_.usable()) return;
  if (!ended_.empty()) return node_->flush_posted();
  node_->poll();
}

HEADRACE_CALL void detail::EndedRequests::wait(Timeout timeout) {
  HEADRACE_ASSERT_EXCLUSIVE(node_.base());
  if (!ended_.empty() || size_ == 0 || !node_.usable()) return poll();
  node_->wait([this](bool) { return !ended_.empty(); }, timeout);
}

HEADRACE_CALL bool detail::EndedRequests::arm() {
  HEADRACE_ASSERT_EXCLUSIVE(node_.base());
  // Arming the node may end a request.
  return ended_.empty() && node_.usable() && node_->arm() && ended_.empty();
}

HEADRACE_CALL int detail::EndedRequests::fd() const noexcept {
  return node_.usable() ? node_->poller().fd() : -1;
}

// Channels.

template <auto submit, class Fill, class... Arguments>
detail::Op* Channel::start(detail::Op::Kind kind, Fill fill, Arguments... arguments) {
  const detail::NodeRef& node = impl_.node();
  HEADRACE_ASSERT_EXCLUSIVE(node.base());
  detail::ChannelImpl* const channel = impl_.get();
  if (channel == nullptr || !node->open()) return nullptr;
  detail::Op& op = node->new_op(kind, channel);
  fill(op);
  node->trace_start(op, channel->peer());
  (channel->*submit)(op, arguments...);
  return &op;
}

template <class Data>
Request Channel::start_one_sided(detail::Op::Kind kind, WindowToken window, std::uint64_t offset,
                                 const Data& data, Priority priority) {
  return request_for(start<&detail::ChannelImpl::submit>(kind, [&](detail::Op& op) {
    op.priority = priority;
    op.window = detail::Internals::of(window);
    op.window_offset = offset;
    data.copy_to(op.memory);
    op.size = op.memory.size();
  }));
}

HEADRACE_CALL Request Channel::start_list(detail::Op::Kind kind, WindowToken window, const PieceList& list,
                                          const Notice* notice, Priority priority) {
  std::shared_ptr<const detail::PreparedList> prepared = detail::Internals::of(list);
  if (!prepared) prepared = std::make_shared<detail::PreparedList>();
  std::vector<std::byte> notice_bytes;
  if (notice != nullptr) notice_bytes.assign(notice->bytes.begin(), notice->bytes.end());
  const auto fill = [&](detail::Op& op) {
    op.priority = priority;
    op.window = detail::Internals::of(window);
    op.window_offset = prepared->remote().empty() ? 0 : prepared->remote().front().offset;
    op.list = std::move(prepared);
    op.memory.borrow(op.list->local());
    op.size = op.memory.size();
    if (notice == nullptr) return;
    op.notice = detail::Op::NoticeState::pending;
    op.tag = notice->tag.value;
    op.notice_bytes = std::move(notice_bytes);
  };
  return request_for(start<&detail::ChannelImpl::submit_list>(kind, fill, window.size()));
}

HEADRACE_CALL Request Channel::ready() {
  return request_for(start<&detail::ChannelImpl::await_ready>(detail::Op::Kind::ready, [](detail::Op&) {}));
}

[[gnu::flatten]] HEADRACE_CALL bool Channel::try_send(Tag tag, detail::ConstBytes bytes, Priority priority) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  detail::ChannelImpl* const channel = impl_.get();
  return channel != nullptr && channel->try_send(tag.value, bytes, priority);
}

[[gnu::noinline]] HEADRACE_CALL detail::Op* Channel::start_send(Tag tag, const detail::Source& source,
                                                                Priority priority) {
  return start<&detail::ChannelImpl::submit>(detail::Op::Kind::send, [&](detail::Op& op) {
    op.tag = tag.value;
    op.priority = priority;
    source.copy_to(op.memory);
    op.size = op.memory.size();
  });
}

[[gnu::flatten]] HEADRACE_CALL detail::Op* Channel::start_recv(std::uint64_t tag, bool any,
                                                               detail::Bytes bytes, detail::Block* block) {
  return start<&detail::ChannelImpl::receive>(detail::Op::Kind::recv, [&](detail::Op& op) {
    op.filter.tag = tag;
    op.filter.any = any;
    impl_.node()->set_destination(op, {bytes.data(), bytes.size(), block});
  });
}

HEADRACE_CALL detail::Op* Channel::start_recv(detail::TagFilter tag, const detail::Destination& list) {
  return start<&detail::ChannelImpl::receive>(detail::Op::Kind::recv, [&](detail::Op& op) {
    op.filter = tag;
    list.copy_to(op.memory);
  });
}

HEADRACE_CALL Request Channel::recv(detail::TagFilter tag, Pool& pool) {
  detail::Block* const arena = detail::Internals::of(pool).get();
  if (arena == nullptr) return Request{Errc::invalid_handle};
  return request_for(start<&detail::ChannelImpl::receive>(detail::Op::Kind::recv, [&](detail::Op& op) {
    op.filter = tag;
    op.pool = detail::BlockRef{arena};
  }));
}

HEADRACE_CALL Request Channel::write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                                     Priority priority) {
  return start_one_sided(detail::Op::Kind::write, window, offset, source, priority);
}

HEADRACE_CALL Request Channel::read(WindowToken window, std::uint64_t offset,
                                    const detail::Destination& destination, Priority priority) {
  return start_one_sided(detail::Op::Kind::read, window, offset, destination, priority);
}

HEADRACE_CALL Request Channel::write(WindowToken window, const PieceList& list, Priority priority) {
  return start_list(detail::Op::Kind::write, window, list, nullptr, priority);
}

HEADRACE_CALL Request Channel::write(WindowToken window, const PieceList& list, const Notice& notice,
                                     Priority priority) {
  return start_list(detail::Op::Kind::write, window, list, &notice, priority);
}

HEADRACE_CALL Request Channel::write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                                     const Notice& notice, Priority priority) {
  return write(window, detail::list_at(source, offset), notice, priority);
}

HEADRACE_CALL Request Channel::read(WindowToken window, const PieceList& list, Priority priority) {
  return start_list(detail::Op::Kind::read, window, list, nullptr, priority);
}

HEADRACE_CALL void Channel::follow(CUstream_st* stream) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  static_cast<void>(impl_.node().require());
  impl_.get()->follow(detail::require_device_runtime().mark(stream, nullptr));
}

HEADRACE_CALL Request Channel::flush() {
  return request_for(start<&detail::ChannelImpl::flush>(detail::Op::Kind::flush, [](detail::Op&) {}));
}

HEADRACE_CALL Request Channel::close() {
  return request_for(start<&detail::ChannelImpl::close>(detail::Op::Kind::close, [](detail::Op&) {}));
}

HEADRACE_CALL void Channel::set_flow(const Flow& flow) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  static_cast<void>(impl_.node().require());
  const bool valid = flow.weight > 0 && flow.weight <= 1e9;
  if (!valid) throw Error{Errc::bad_option, "Flow::weight must be above 0 and at most 1e9"};
  impl_.get()->set_flow(flow);
}

HEADRACE_CALL ChannelStats Channel::stats() const {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  if (const detail::ChannelImpl* const channel = impl_.get()) return channel->stats();
  ChannelStats stats;
  stats.state = ChannelState::failed;
  stats.error = impl_.node().why_unusable();
  stats.reason = stats.error.message();
  return stats;
}

HEADRACE_CALL Window Channel::open_window(const detail::Source& memory, Access access, Exposure exposure) {
  return detail::expose_as(*this, memory, access, exposure, detail::make_token(0));
}

// Listeners.

HEADRACE_CALL std::optional<Channel> Listener::try_accept(Timeout timeout) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  detail::NodeImpl& node = impl_.node().require();
  detail::ListenerImpl& listener = *impl_.get();
  if (!listener.has_channel()) node.wait([&](bool) { return listener.has_channel(); }, timeout);
  if (!listener.has_channel()) return std::nullopt;
  node.on_news();
  return detail::Internals::make<Channel>(
      detail::ImplPtr<detail::ChannelImpl>{node, listener.take_channel()});
}

HEADRACE_CALL std::string Listener::address() const {
  return impl_.get() != nullptr ? impl_.get()->address() : "";
}

HEADRACE_CALL ListenerStats Listener::stats() const {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.node().base());
  return impl_.get() != nullptr ? impl_.get()->stats() : ListenerStats{};
}

// Nodes.

HEADRACE_CALL detail::NodeRef AnyNode::start(const Options& options, Openers openers) {
  return detail::NodeRef{*new detail::NodeImpl{options, openers}};
}

HEADRACE_CALL void AnyNode::shut_down() noexcept {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.base());
  if (impl_.usable()) impl_->shut_down();
}

HEADRACE_CALL Listener AnyNode::listen(std::string_view addresses) {
  static_cast<void>(impl_.require());
  return detail::listen_at(*this, detail::resolve_listen_addresses(addresses));
}

HEADRACE_CALL Channel AnyNode::connect(std::string_view addresses) {
  return detail::dial(*this, {detail::resolve_targets(addresses, impl_.require().options.local_address)});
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

HEADRACE_CALL Window AnyNode::open_window(const detail::Source& memory, Access access, Exposure exposure) {
  return detail::expose_as(*this, memory, access, exposure, detail::make_token(0));
}

HEADRACE_CALL bool AnyNode::poll() {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.base());
  if (!impl_.usable()) return false;
  impl_->clear_news();
  return impl_->poll();
}

HEADRACE_CALL bool AnyNode::poll(Timeout timeout) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.base());
  if (!impl_.usable()) return false;
  impl_->clear_news();
  return impl_->wait([](bool worked) { return worked; }, timeout) == detail::NodeImpl::Outcome::done;
}

HEADRACE_CALL std::optional<std::size_t> AnyNode::wait_any(std::span<Request> requests, Timeout timeout) {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.base());
  const auto uncollected = [](const Request& request) {
    return request.state_ == Request::State::uncollected;
  };
  const auto ended = [&](const Request& request) { return uncollected(request) && !request.running(); };
  // The search starts at the last one found, or collecting them all in turn would take quadratic time.
  const auto start =
      requests.begin() + static_cast<std::ptrdiff_t>(last_found_ < requests.size() ? last_found_ : 0);
  const auto find = [&] {
    if (const auto later = std::find_if(start, requests.end(), ended); later != requests.end()) return later;
    const auto earlier = std::find_if(requests.begin(), start, ended);
    return earlier != start ? earlier : requests.end();
  };
  auto found = find();
  if (impl_.usable() &&
      (found != requests.end() || std::none_of(requests.begin(), requests.end(), uncollected))) {
    impl_->flush_posted();
  } else if (impl_.usable()) {
    std::uint64_t seen = impl_->completions();
    const auto any_ended = [&](bool) {
      if (seen == impl_->completions()) return false;
      seen = impl_->completions();
      found = find();
      return found != requests.end();
    };
    impl_->wait(any_ended, timeout);
  }
  if (found == requests.end()) return std::nullopt;
  if (impl_.usable()) impl_->on_news();
  last_found_ = static_cast<std::size_t>(found - requests.begin());
  return last_found_;
}

HEADRACE_CALL bool AnyNode::arm() {
  HEADRACE_ASSERT_EXCLUSIVE(impl_.base());
  return impl_.usable() && impl_->arm();
}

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

// The calls of channel/extension.hpp.
namespace detail {

HEADRACE_CALL Result take_result(Request& request) {
  HEADRACE_ASSERT(request.done(), "only a request that is done has a result");
  return request.cancel();
}

HEADRACE_CALL bool has_opened(const Channel& channel) noexcept {
  return Internals::of(channel).get()->has_opened();
}

HEADRACE_CALL AddressKind address_kind(const Channel& channel) noexcept {
  return Internals::of(channel).get()->address_kind();
}

HEADRACE_CALL std::error_code error_of(const Channel& channel) noexcept {
  return Internals::of(channel).get()->error().code;
}

HEADRACE_CALL std::optional<Channel> accept_pending(Listener& listener) {
  return Internals::of(listener).get()->has_channel() ? listener.try_accept() : std::nullopt;
}

HEADRACE_CALL bool has_pending(const Listener& listener) noexcept {
  return Internals::of(listener).get()->has_channel();
}

HEADRACE_CALL Listener listen_at(AnyNode& node, const ListenAddresses& addresses) {
  HEADRACE_ASSERT_EXCLUSIVE(Internals::of(node).base());
  NodeImpl& impl = Internals::of(node).require();
  return Internals::make<Listener>(
      ImplPtr<ListenerImpl>{impl, std::make_unique<ListenerImpl>(impl, addresses)});
}

HEADRACE_CALL Channel dial(AnyNode& node, Dialling dialling) {
  HEADRACE_ASSERT_EXCLUSIVE(Internals::of(node).base());
  NodeImpl& impl = Internals::of(node).require();
  return Internals::make<Channel>(
      ImplPtr<ChannelImpl>{impl, std::make_unique<ChannelImpl>(impl, std::move(dialling))});
}

HEADRACE_CALL void route_connections(Listener& listener,
                                     std::function<bool(const Hello&, Fd&)> route) noexcept {
  Internals::of(listener).get()->route_connections(std::move(route));
}

HEADRACE_CALL void adopt_connection(Listener& listener, const Hello& hello, Fd socket) {
  Internals::of(listener).get()->adopt_connection(hello, std::move(socket));
}

HEADRACE_CALL void offer_features(AnyNode& node, std::string features) {
  Internals::of(node).require().features = std::move(features);
}

HEADRACE_CALL const std::string& peers_features(const Channel& channel) noexcept {
  return Internals::of(channel).get()->peers_features();
}

HEADRACE_CALL void split_messages_by(Channel& channel, MessageSplitter& splitter) noexcept {
  Internals::of(channel).get()->split_messages_by(splitter);
}

HEADRACE_CALL void wait_at_max_announcements(Channel& channel) noexcept {
  Internals::of(channel).get()->wait_at_max_announcements();
}

HEADRACE_CALL void stop_receiving(Channel& channel) { Internals::of(channel).get()->stop_receiving(); }

HEADRACE_CALL void abort_channel(Channel& channel, const Failure& why) noexcept {
  Internals::of(channel).get()->abort(why);
}

HEADRACE_CALL const ListenerStats& stats_of(const Listener& listener) noexcept {
  return Internals::of(listener).get()->stats();
}

HEADRACE_CALL void check_addresses(std::string_view addresses) { resolve_targets(addresses, ""); }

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

HEADRACE_CALL PieceList part_of(const PieceList& list, std::uint64_t first_byte, std::uint64_t length) {
  if (length == 0) return {};
  return Internals::make<PieceList>(
      std::make_shared<const PreparedList>(Internals::of(list)->part(first_byte, length)));
}

HEADRACE_CALL PieceList list_at(const Source& memory, std::uint64_t offset) {
  Segments segments;
  memory.copy_to(segments);
  PreparedList list;
  list.append(segments, {0, segments.size()}, offset);
  return Internals::make<PieceList>(std::make_shared<const PreparedList>(std::move(list)));
}

HEADRACE_CALL WindowToken make_token(std::uint64_t size) {
  return Internals::make<WindowToken>(make_secret()[0], size);
}

/// Makes a window that is yet to be opened. It takes only the key from `token`.
inline Window make_window(NodeImpl& node, const Source& memory, Access access, WindowToken token) {
  auto window = std::make_unique<WindowImpl>();
  window->key = Internals::of(token);
  memory.copy_to(window->memory);
  window->readable = access != Access::write;
  window->writable = access != Access::read;
  const auto sized = Internals::make<WindowToken>(window->key, window->memory.size());
  return Internals::make<Window>(ImplPtr<WindowImpl>{node, std::move(window)}, sized);
}

HEADRACE_CALL Window expose_as(AnyNode& node, const Source& memory, Access access, Exposure exposure,
                               WindowToken token) {
  HEADRACE_ASSERT_EXCLUSIVE(Internals::of(node).base());
  NodeImpl& impl = Internals::of(node).require();
  Window window = make_window(impl, memory, access, token);
  Internals::of(window).get()->open_in(impl.windows);
  if (exposure == Exposure::direct) DirectGrants::add_to_all(impl, *Internals::of(window).get());
  return window;
}

HEADRACE_CALL Window expose_as(Channel& channel, const Source& memory, Access access, Exposure exposure,
                               WindowToken token) {
  const ImplPtr<ChannelImpl>& impl = Internals::of(channel);
  HEADRACE_ASSERT_EXCLUSIVE(impl.node().base());
  Window window = make_window(impl.node().require(), memory, access, token);
  impl.get()->expose(*Internals::of(window).get());
  if (exposure == Exposure::direct) impl.get()->make_direct(*Internals::of(window).get());
  return window;
}

HEADRACE_CALL bool close_window(Window& window) noexcept {
  WindowImpl& impl = *Internals::of(window).get();
  ChannelImpl::close_window(impl);
  return !impl.users.empty() || !impl.grants.empty();
}

HEADRACE_CALL std::shared_ptr<Tracer> tracer_of(const AnyNode& node) {
  return Internals::of(node).require().tracer();
}

}  // namespace detail
}  // namespace headrace
