#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "engine_list.hpp"
#include "engine_memory.hpp"
#include "engine_request.hpp"
#include "gil.hpp"
#include "headrace/engine.hpp"

namespace binding::engine {

inline hr::Access access_named(std::string_view name) noexcept {
  if (name == "read") return hr::Access::read;
  return name == "write" ? hr::Access::write : hr::Access::read_write;
}

inline hr::Exposure exposure_for(bool direct) noexcept {
  return direct ? hr::Exposure::direct : hr::Exposure::served;
}

inline hr::WindowToken token_in(std::string_view bytes) {
  return hr::WindowToken::from_bytes(std::as_bytes(std::span{bytes}));
}

/// A window that holds its memory until it is revoked.
class Window {
 public:
  Window(hr::EngineWindow window, MemoryRef memory) noexcept
      : memory_{std::move(memory)}, window_{std::move(window)} {}
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() { revoke(); }

  [[nodiscard]] py::bytes token() const {
    const hr::WindowToken::Bytes bytes = window_.token().to_bytes();
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  void revoke() noexcept {
    if (!memory_) return;
    without_gil([&] { window_.revoke(); });
    memory_.reset();
  }

 private:
  MemoryRef memory_;
  hr::EngineWindow window_;
};

/// A channel. Posting one piece of memory only queues it, and so keeps the GIL, which could take milliseconds
/// to get back.
class Channel {
 public:
  using Posted = std::unique_ptr<Request>;
  /// This is a tag and a message.
  using Notice = std::pair<std::uint64_t, std::string>;

  Channel(hr::EngineChannel channel, std::shared_ptr<hr::Pool> pool) noexcept
      : pool_{std::move(pool)}, channel_{std::move(channel)} {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() {
    without_gil([&] { channel_ = {}; });
  }

  Posted ready() { return std::make_unique<Request>(channel_.ready()); }
  Posted flush() { return std::make_unique<Request>(channel_.flush()); }
  Posted close() { return std::make_unique<Request>(channel_.close()); }

  /// The stream is one of the memory's GPU `device`, whose default stream is 0 whichever context is current.
  void follow(const Memory& memory, int device, std::uintptr_t stream) {
    hr::detail::follow(channel_, reinterpret_cast<CUstream_st*>(stream), &memory.device(device));
  }

  Posted send(std::uint64_t tag, const MemoryRef& source) {
    return post(source, [&](const auto& data) { return channel_.send(hr::Tag{tag}, data); });
  }

  /// With no destination, the message is leased.
  Posted recv(std::optional<std::uint64_t> tag, const MemoryRef& destination) {
    using Filter = hr::detail::TagFilter;
    const Filter filter = tag ? Filter{hr::Tag{*tag}} : Filter{hr::any_tag};
    if (!destination)
      return std::make_unique<Request>(channel_.recv(filter, *pool_), nullptr, Request::Message::leased);
    return post(destination, [&](const auto& data) { return channel_.recv(filter, data); });
  }

  Posted write(std::string_view token, std::uint64_t offset, const MemoryRef& source,
               const std::optional<Notice>& notice) {
    return post(source, [&](const auto& data) {
      return notice ? channel_.write(token_in(token), offset, data, view_of(*notice))
                    : channel_.write(token_in(token), offset, data);
    });
  }

  Posted read(std::string_view token, std::uint64_t offset, const MemoryRef& destination) {
    return post(destination, [&](const auto& data) { return channel_.read(token_in(token), offset, data); });
  }

  Posted write_list(std::string_view token, const PieceList& pieces, const std::optional<Notice>& notice) {
    hr::EngineRequest request = without_gil([&] {
      return notice ? channel_.write(token_in(token), pieces.list, view_of(*notice))
                    : channel_.write(token_in(token), pieces.list);
    });
    return std::make_unique<Request>(std::move(request), pieces.memory);
  }

  Posted read_list(std::string_view token, const PieceList& pieces) {
    hr::EngineRequest request = without_gil([&] { return channel_.read(token_in(token), pieces.list); });
    return std::make_unique<Request>(std::move(request), pieces.memory);
  }

  std::unique_ptr<Window> expose(const MemoryRef& memory, std::string_view access, bool direct) {
    hr::EngineWindow window = without_gil(
        [&] { return channel_.expose(memory->slices(), access_named(access), exposure_for(direct)); });
    return std::make_unique<Window>(std::move(window), memory);
  }

  [[nodiscard]] hr::ChannelStats stats() const {
    return without_gil([&] { return channel_.stats(); });
  }

 private:
  static hr::Notice view_of(const Notice& notice) noexcept {
    return {hr::Tag{notice.first}, std::as_bytes(std::span{notice.second})};
  }

  /// The library has a shorter path for one slice than for a list of one.
  template <class Call>
  static Posted post(const MemoryRef& memory, Call call) {
    const std::vector<hr::Slice>& slices = memory->slices();
    return std::make_unique<Request>(slices.size() == 1 ? call(slices.front()) : call(slices), memory);
  }

  std::shared_ptr<hr::Pool> pool_;
  hr::EngineChannel channel_;
};

}  // namespace binding::engine
