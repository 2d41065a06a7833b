#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/linkage.hpp"
#include "headrace/engine/impl/listener_impl.hpp"
#include "headrace/engine/impl/queue_calls.hpp"
#include "headrace/engine/impl/request_calls.hpp"
#include "headrace/engine/impl/stats.hpp"
#include "headrace/engine/impl/window_impl.hpp"
#include "headrace/memory/arena.hpp"

// This file joins the engine's public handles to the classes in this folder. With
// HEADRACE_SEPARATE_COMPILATION, only the library's own file reads it.
namespace headrace {
namespace detail {

/// Makes an op, has `fill` complete its post, and passes it to the channel's main thread.
template <class Fill>
EngineRequest post_op(const std::shared_ptr<EngineChannelImpl>& channel, Post::Kind kind, Fill fill) {
  if (usable(channel) == nullptr) return Internals::make<EngineRequest>(EngineOpRef{why_unusable(channel)});
  EngineOp& op = channel->engine()->ops.acquire(channel, kind);
  EngineOpRef reference{op};
  fill(op.post);
  op.retain();
  channel->main().thread.post<&EngineOp::start>(op);
  return Internals::make<EngineRequest>(std::move(reference));
}

template <class Data>
EngineRequest post_range(const std::shared_ptr<EngineChannelImpl>& channel, Post::Kind kind,
                         WindowToken window, std::uint64_t offset, const Data& data, Priority priority) {
  return post_op(channel, kind, [&](Post& post) {
    post.priority = priority;
    post.window = window;
    post.offset = offset;
    data.copy_to(post.memory);
  });
}

/// `notice` may be null.
inline EngineRequest post_list(const std::shared_ptr<EngineChannelImpl>& channel, Post::Kind kind,
                               WindowToken window, const PieceList& list, const Notice* notice,
                               Priority priority) {
  return post_op(channel, kind, [&](Post& post) {
    post.priority = priority;
    post.window = window;
    post.list = list;
    if (notice == nullptr) return;
    post.tag = notice->tag;
    post.notice.emplace(notice->bytes.begin(), notice->bytes.end());
  });
}

inline EngineWindow open_engine_window(std::shared_ptr<EngineImpl> engine,
                                       std::shared_ptr<ChannelGroup> group, const Source& memory,
                                       Access access, Exposure exposure) {
  const auto impl =
      make_impl<EngineWindowImpl>(std::move(engine), std::move(group), memory, access, exposure);
  auto window = Internals::make<EngineWindow>(impl, impl->token());
  impl->open();
  return window;
}

}  // namespace detail

// Windows.

HEADRACE_CALL void EngineWindow::revoke() noexcept {
  if (detail::EngineWindowImpl* const window = detail::usable(impl_)) window->revoke();
}

// Channels.

HEADRACE_CALL EngineRequest EngineChannel::ready() {
  return detail::post_op(impl_, detail::Post::Kind::ready, [](detail::Post& /*post*/) {});
}

HEADRACE_CALL EngineRequest EngineChannel::send(Tag tag, const detail::Source& source, Priority priority) {
  return detail::post_op(impl_, detail::Post::Kind::send, [&](detail::Post& post) {
    post.tag = tag;
    post.priority = priority;
    source.copy_to(post.memory);
  });
}

HEADRACE_CALL EngineRequest EngineChannel::recv(detail::TagFilter tag,
                                                const detail::Destination& destination) {
  return detail::post_op(impl_, detail::Post::Kind::recv, [&](detail::Post& post) {
    post.tag = tag;
    destination.copy_to(post.memory);
  });
}

HEADRACE_CALL EngineRequest EngineChannel::recv(detail::TagFilter tag, Pool& pool) {
  const detail::BlockRef& arena = detail::Internals::of(pool);
  if (!arena) return detail::Internals::make<EngineRequest>(detail::EngineOpRef{Errc::invalid_handle});
  return detail::post_op(impl_, detail::Post::Kind::recv, [&](detail::Post& post) {
    detail::Arena::of(arena).share_between_threads();
    post.tag = tag;
    detail::Internals::of(post.pool.emplace(Buffer{})) = detail::BlockRef{arena.get()};
  });
}

HEADRACE_CALL EngineRequest EngineChannel::write(WindowToken window, std::uint64_t offset,
                                                 const detail::Source& source, Priority priority) {
  return detail::post_range(impl_, detail::Post::Kind::write, window, offset, source, priority);
}

HEADRACE_CALL EngineRequest EngineChannel::write(WindowToken window, std::uint64_t offset,
                                                 const detail::Source& source, const Notice& notice,
                                                 Priority priority) {
  return write(window, detail::list_at(source, offset), notice, priority);
}

HEADRACE_CALL EngineRequest EngineChannel::write(WindowToken window, const PieceList& list,
                                                 Priority priority) {
  return detail::post_list(impl_, detail::Post::Kind::write, window, list, nullptr, priority);
}

HEADRACE_CALL EngineRequest EngineChannel::write(WindowToken window, const PieceList& list,
                                                 const Notice& notice, Priority priority) {
  return detail::post_list(impl_, detail::Post::Kind::write, window, list, &notice, priority);
}

HEADRACE_CALL EngineRequest EngineChannel::read(WindowToken window, std::uint64_t offset,
                                                const detail::Destination& destination, Priority priority) {
  return detail::post_range(impl_, detail::Post::Kind::read, window, offset, destination, priority);
}

HEADRACE_CALL EngineRequest EngineChannel::read(WindowToken window, const PieceList& list,
                                                Priority priority) {
  return detail::post_list(impl_, detail::Post::Kind::read, window, list, nullptr, priority);
}

HEADRACE_CALL void detail::follow(EngineChannel& channel, CUstream_st* stream, Device* owner) {
  const std::shared_ptr<EngineChannelImpl>& impl = Internals::of(channel);
  EngineImpl& engine = *require(impl).engine();
  std::unique_ptr<StreamMark> mark = require_device_runtime().mark(stream, owner);
  // No request holds the op, since dropping that would cancel it.
  EngineOp& op = engine.ops.acquire(impl, Post::Kind::follow);
  op.post.mark = std::move(mark);
  impl->main().thread.post<&EngineOp::start>(op);
}

HEADRACE_CALL void EngineChannel::follow(CUstream_st* stream) { detail::follow(*this, stream, nullptr); }

HEADRACE_CALL EngineRequest EngineChannel::flush() {
  return detail::post_op(impl_, detail::Post::Kind::flush, [](detail::Post& /*post*/) {});
}

HEADRACE_CALL EngineRequest EngineChannel::close() {
  return detail::post_op(impl_, detail::Post::Kind::close, [](detail::Post& /*post*/) {});
}

HEADRACE_CALL void EngineChannel::set_flow(const Flow& flow) {
  detail::EngineChannelImpl& channel = detail::require(impl_);
  channel.main().thread.call([&] { channel.set_flow(flow); });
}

HEADRACE_CALL ChannelStats EngineChannel::stats() const {
  if (detail::usable(impl_) != nullptr)
    return detail::sum_shares(impl_->stats_by_thread(), impl_->thread_of(0));
  ChannelStats stats;
  stats.state = ChannelState::failed;
  stats.error = detail::why_unusable(impl_);
  stats.reason = stats.error.message();
  return stats;
}

HEADRACE_CALL std::vector<ChannelStats> EngineChannel::stats_by_thread() const {
  return detail::usable(impl_) != nullptr ? impl_->stats_by_thread() : std::vector<ChannelStats>{};
}

HEADRACE_CALL EngineWindow EngineChannel::open_window(const detail::Source& memory, Access access,
                                                      Exposure exposure) {
  return detail::open_engine_window(detail::require(impl_).engine(), impl_, memory, access, exposure);
}

HEADRACE_CALL void EngineChannel::destroy() noexcept {
  if (detail::EngineChannelImpl* const channel = detail::usable(impl_)) channel->destroy();
}

// Listeners.

HEADRACE_CALL std::optional<EngineChannel> EngineListener::try_accept(Timeout timeout) {
  std::shared_ptr<detail::EngineChannelImpl> channel = detail::require(impl_).accept(timeout);
  if (!channel) return std::nullopt;
  return detail::Internals::make<EngineChannel>(std::move(channel));
}

HEADRACE_CALL int EngineListener::fd() const noexcept {
  return detail::usable(impl_) != nullptr ? impl_->fd() : -1;
}

HEADRACE_CALL std::string EngineListener::address() const {
  return detail::usable(impl_) != nullptr ? impl_->address() : "";
}

HEADRACE_CALL ListenerStats EngineListener::stats() const {
  return detail::usable(impl_) != nullptr ? impl_->stats() : ListenerStats{};
}

HEADRACE_CALL void EngineListener::destroy() noexcept {
  if (detail::EngineListenerImpl* const listener = detail::usable(impl_)) listener->destroy();
}

// Engines.

HEADRACE_CALL std::shared_ptr<detail::EngineImpl> AnyEngine::start(const NodeMaker& make_node,
                                                                   const Options& options,
                                                                   const EngineOptions& engine_options) {
  return detail::make_impl<detail::EngineImpl>(make_node, options, engine_options);
}

HEADRACE_CALL void AnyEngine::shut_down() noexcept {
  if (detail::EngineImpl* const engine = detail::usable(impl_)) engine->stop();
}

HEADRACE_CALL EngineListener AnyEngine::listen(std::string_view addresses) {
  detail::require(impl_);
  const auto impl = detail::make_impl<detail::EngineListenerImpl>(impl_);
  auto listener = detail::Internals::make<EngineListener>(impl);
  impl->open(addresses);
  return listener;
}

HEADRACE_CALL EngineChannel AnyEngine::connect(std::string_view addresses) {
  detail::EngineImpl& engine = detail::require(impl_);
  std::vector<detail::Target> targets = detail::resolve_targets(addresses, engine.options.local_address);
  const auto impl = detail::make_impl<detail::EngineChannelImpl>(impl_, engine.next_thread());
  auto channel = detail::Internals::make<EngineChannel>(impl);
  impl->main().thread.call([&] {
    impl->dial(std::move(targets));
    impl->split_messages();
  });
  return channel;
}

HEADRACE_CALL Buffer AnyEngine::allocate(std::size_t size, Memory memory) {
  const bool shareable = detail::require(impl_).maps_buffers();
  return detail::Internals::make<Buffer>(
      detail::whole_block(detail::Region::allocate(size, memory, shareable)));
}

HEADRACE_CALL Buffer AnyEngine::adopt(std::span<std::byte> bytes, Memory memory) {
  detail::require(impl_);
  return detail::Internals::make<Buffer>(detail::whole_block(detail::Region::adopt(bytes, memory)));
}

HEADRACE_CALL std::vector<TransportReport> AnyEngine::report() const {
  detail::ProgressThread& thread = detail::require(impl_).thread(0);
  std::vector<TransportReport> reports;
  thread.call([&] { reports = thread.node().report(); });
  return reports;
}

HEADRACE_CALL EngineWindow AnyEngine::open_window(const detail::Source& memory, Access access,
                                                  Exposure exposure) {
  detail::require(impl_);
  return detail::open_engine_window(impl_, nullptr, memory, access, exposure);
}

}  // namespace headrace
