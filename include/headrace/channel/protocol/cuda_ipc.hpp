#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/core/text.hpp"
#include "headrace/memory/copy_queue.hpp"
#include "headrace/memory/region_cache.hpp"

namespace headrace::detail {

/// Runs transfers from GPU to GPU between processes that share memory. The sender offers a handle in place of
/// chunks, and the receiver's GPU copies. The copy counts only once the sender has confirmed that its request
/// still stood, since a sender that gave up may have reused the source. The destructor waits for the copies.
class CudaIpc {
 public:
  CudaIpc(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, Transfers& transfers, GpuAccess& gpu)
      : node_{node}, tasks_{tasks}, rails_{rails}, transfers_{transfers}, gpu_{gpu} {}

  /// Takes a granted op out of the queue for chunks, if its source can be offered.
  void offer(Op& op) {
    const Piece source = op.memory.at(0, op.size);
    const Export* const shared = export_source(source, op.size);
    if (shared == nullptr) return;
    const IpcOffer offer{shared->exported.handle,
                         static_cast<std::uint64_t>(source.data - shared->exported.base),
                         shared->allocation ? source.region()->id() : 0};
    op.Hook<Queued>::unlink();
    node_.enter(op, Op::State::moving);
    op.started = op.size;
    op.ipc = Op::IpcState::offered;
    rails_.post(frame_header(FrameType::ipc_offer, op.id), bytes_of(offer));
  }

  /// It gives false for an invalid frame.
  bool on_frame(FrameHeader header, ConstBytes body) {
    switch (type_of(header)) {
      case FrameType::ipc_offer: {
        const auto offer = body_as<IpcOffer>(body);
        return offer && on_offer(transfers_.find(header.word), *offer);
      }
      case FrameType::ipc_refused: return on_refused(find_in_state(header.word, Op::IpcState::offered), body);
      case FrameType::ipc_copied: return on_copied(find_in_state(header.word, Op::IpcState::offered));
      case FrameType::ipc_confirmed: return on_confirmed(find_in_state(header.word, Op::IpcState::copied));
      case FrameType::ipc_forget:
        imports_.erase(imports_.lower_bound({header.word, nullptr}), end_of_imports(header.word));
        rails_.post(frame_header(FrameType::ipc_forgotten, header.word));
        return true;
      case FrameType::ipc_forgotten: {
        const std::size_t erased = forgetting_.erase(header.word);
        return erased != 0;
      }
      default: return false;
    }
  }

  /// Call this when the channel starts to close, after which the peer may free its memory without a word.
  void stop_caching() noexcept {
    imports_.clear();
    closing_ = true;
  }

  /// Answers the offers whose copies have ended. It tells whether any is still running, and may throw.
  bool progress() {
    while (!running_.empty() && copies_.take()) {
      Op& op = *running_.front().op;
      running_.front().mapping.reset();
      running_.pop();
      op.ipc = Op::IpcState::copied;
      rails_.post(frame_header(FrameType::ipc_copied, op.id));
    }
    return !running_.empty();
  }

  /// Call this before this end says that it has finished, since the peer may then free what it has shared.
  void close_imports() {
    if (!running_.empty()) gpu_.guard([&] { copies_.wait(); });
    for (std::size_t index = 0; index < running_.size(); ++index) running_[index].mapping.reset();
    imports_.clear();
  }

 private:
  /// Opening a handle takes about as long as staging this much.
  static constexpr std::size_t least_adopted_size = 1 * mib;
  static constexpr std::size_t max_imports = 4096;
  static constexpr std::size_t max_reason = 512;

  struct Export {
    IpcExport exported;
    /// An importer must close before the owner frees. Adopted memory cannot be held like this, so the peer
    /// closes it after each transfer.
    KeepAlive allocation;
    std::string refusal;
  };

  struct Copy {
    Op* op = nullptr;
    KeepAlive mapping;
  };

  struct Watched {};
  using Imports = std::map<std::pair<std::uint64_t, const Device*>, DeviceMemory>;

  [[nodiscard]] Op* find_in_state(std::uint64_t id, Op::IpcState state) const noexcept {
    Op* const op = transfers_.find(id);
    return op != nullptr && op->ipc == state ? op : nullptr;
  }

  Imports::iterator end_of_imports(std::uint64_t region) {
    auto at = imports_.lower_bound({region, nullptr});
    while (at != imports_.end() && at->first.first == region) ++at;
    return at;
  }

  std::nullptr_t fall_back(std::string_view reason) {
    gpu_.record_fallback("cuda ipc", reason);
    return nullptr;
  }

  const Export* export_source(const Piece& source, std::uint64_t size) {
    if (!node_.options.gpu.ipc) return fall_back("Options::gpu.ipc is off");
    if (rails_.rate_limited()) return fall_back("the channel has a rate limit");
    if (source.size != size) return fall_back("the source is a list");
    Region& region = *source.region();
    if (!region.allocation() && size < least_adopted_size)
      return fall_back("adopted memory goes by IPC from 1 MiB on");
    const auto [at, added] = exports_.try_emplace(region.id());
    Export& shared = at->second;
    if (added) {
      watched_.insert(region, std::make_unique<Watched>());
      if (!sweep_.running() || watched_.has_released()) sweep();
      try {
        shared.exported = source.device()->export_ipc(region.bytes());
        shared.allocation = region.allocation();
      } catch (const Error& error) {
        shared.refusal = error.what();
      }
    }
    return shared.refusal.empty() ? &shared : fall_back(shared.refusal);
  }

  /// Looks for exported buffers that were freed. That happens on any thread, and wakes nobody.
  void sweep() {
    watched_.sweep([&](std::uint64_t region) {
      KeepAlive allocation = std::move(exports_.extract(region).mapped().allocation);
      if (allocation) {
        forgetting_.emplace(region, std::move(allocation));
        rails_.post(frame_header(FrameType::ipc_forget, region));
      }
      return true;
    });
    if (!exports_.empty()) sweep_.set_in(std::chrono::milliseconds{100});
  }

  bool on_offer(Op* op, const IpcOffer& offer) {
    if (op == nullptr || !op->receives() || op->started != 0 || op->size == 0 || !op->memory.on_device())
      return false;
    DeviceMemory mapping;
    try {
      mapping = import_source(*op, offer);
    } catch (const Error& error) {
      const std::string_view reason = std::string_view{error.what()}.substr(0, max_reason);
      fall_back(reason);
      rails_.post(frame_header(FrameType::ipc_refused, op->id), std::as_bytes(std::span{reason}));
      return true;
    }
    if (offer.offset > mapping.bytes.size() || op->size > mapping.bytes.size() - offer.offset) return false;
    op->started = op->size;
    op->ipc = Op::IpcState::copying;
    running_.push({op, std::move(mapping.owner)});
    gpu_.mark_in_use();
    gpu_.guard([&] { copies_.scatter(op->memory, 0, mapping.bytes.subspan(offer.offset, op->size)); });
    tasks_.request_transmit("a GPU is copying");
    return true;
  }

  /// It throws to say why the source cannot be mapped.
  DeviceMemory import_source(const Op& op, const IpcOffer& offer) {
    if (!node_.options.gpu.ipc) throw Error{Errc::bad_option, "Options::gpu.ipc is off"};
    Device* const device = op.memory.at(0, 1).device();
    const auto same = [&](const Piece& piece) { return piece.device() == device; };
    if (device == nullptr || !op.memory.all_of(0, op.size, same))
      throw Error{Errc::wrong_memory, std::string{mixed_destination}};
    if (const auto known = imports_.find({offer.region, device}); known != imports_.end())
      return known->second;
    if (imports_.size() >= max_imports)
      throw Error{Errc::bad_size, "too many buffers are mapped; use a Pool"};
    DeviceMemory mapping = device->import_ipc(offer.handle);
    if (offer.region != 0 && !closing_) imports_[{offer.region, device}] = mapping;
    return mapping;
  }

  bool on_refused(Op* op, ConstBytes body) {
    if (op == nullptr || body.size() > max_reason) return false;
    const std::string_view text{reinterpret_cast<const char*>(body.data()), body.size()};
    const std::string reason = "at the peer: " + printable(text);
    fall_back(reason);
    // Any other refusal would come again for the same source.
    if (text != mixed_destination) exports_.at(op->memory.at(0, 1).region()->id()).refusal = reason;
    op->started = 0;
    node_.enter(*op, Op::State::granted);
    op->ipc = Op::IpcState::none;
    rails_.queue_payload(*op);
    return true;
  }

  bool on_copied(Op* op) {
    if (op == nullptr) return false;
    rails_.post(frame_header(FrameType::ipc_confirmed, op->id));
    count(*op, Direction::send);
    transfers_.on_sent(*op, op->size);
    return true;
  }

  bool on_confirmed(Op* op) {
    if (op == nullptr) return false;
    count(*op, Direction::receive);
    transfers_.on_placed(*op, op->size);
    return true;
  }

  void count(Op& op, Direction direction) {
    op.ipc = Op::IpcState::none;
    rails_.primary()->count_ipc(op.size, direction);
    gpu_.count({GpuRoute::ipc, "both buffers are on the GPUs of one host"}, op.size, direction);
  }

  static constexpr std::string_view mixed_destination = "the destination is not all on one device";

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  Transfers& transfers_;
  GpuAccess& gpu_;
  std::map<std::uint64_t, Export> exports_;
  /// This keeps each freed allocation until the peer has unmapped it.
  std::map<std::uint64_t, KeepAlive> forgetting_;
  RegionCache<Watched> watched_;
  Timer sweep_{node_.timers(), Callback<>::to<&CudaIpc::sweep>(this)};
  Imports imports_;
  bool closing_ = false;
  Fifo<Copy> running_;
  /// It comes last and so is destroyed first, which waits for the copies before any mapping is closed.
  CopyQueue copies_;
};

}  // namespace headrace::detail
