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

/// Transfers from GPU to GPU between processes that share memory. The sender offers a handle in place of
/// chunks, and the receiver's GPU copies. The copy counts only once the sender has confirmed that its request
/// still stood, since a sender that gave up may have reused the source. The destructor waits for the copies.
class Ipc {
 public:
  Ipc(Engine& engine, Bundle& bundle, Transfers& transfers, GpuLedger& ledger, Task& service)
      : engine_{engine}, bundle_{bundle}, transfers_{transfers}, ledger_{ledger}, service_{service} {}

  /// Takes the op out of the line for chunks, if its source can be offered.
  void offer(Op& op) {
    const Piece source = op.memory.at(0, op.size);
    const Export* const shared = share(source, op.size);
    if (shared == nullptr) return;
    const IpcOffer offer{shared->named.handle, static_cast<std::uint64_t>(source.data - shared->named.base),
                         shared->allocation ? source.region()->id() : 0};
    op.Hook<Queued>::unlink();
    op.started = op.size;
    op.ipc = Op::Ipc::offered;
    bundle_.post(frame_header(FrameType::ipc_offer, op.id), bytes_of(offer));
  }

  /// False for an invalid frame.
  bool on_frame(FrameHeader head, ConstBytes body) {
    switch (type_of(head)) {
      case FrameType::ipc_offer: {
        const auto offer = body_as<IpcOffer>(body);
        return offer && on_offer(transfers_.find(head.word), *offer);
      }
      case FrameType::ipc_refused: return on_refused(at_step(head.word, Op::Ipc::offered), body);
      case FrameType::ipc_copied: return on_copied(at_step(head.word, Op::Ipc::offered));
      case FrameType::ipc_confirmed: return on_confirmed(at_step(head.word, Op::Ipc::copied));
      case FrameType::ipc_forget:
        views_.erase(views_.lower_bound({head.word, nullptr}), end_of_views(head.word));
        bundle_.post(frame_header(FrameType::ipc_forgotten, head.word));
        return true;
      case FrameType::ipc_forgotten: return forgetting_.erase(head.word) != 0;
      default: return false;
    }
  }

  /// The channel is closing, after which the peer may free its memory without a word.
  void stop_caching() noexcept {
    views_.clear();
    closing_ = true;
  }

  /// Answers the offers whose copies have ended. True while any is running. May throw.
  bool tend() {
    while (!pulls_.empty() && copies_.take()) {
      Op& op = *pulls_.front().op;
      pulls_.front().view.reset();
      pulls_.pop();
      op.ipc = Op::Ipc::copied;
      bundle_.post(frame_header(FrameType::ipc_copied, op.id));
    }
    return !pulls_.empty();
  }

  /// Before this end says that it has finished, since the peer may then free what it has shared.
  void close_views() {
    if (!pulls_.empty()) ledger_.guard([&] { copies_.wait(); });
    for (std::size_t index = 0; index < pulls_.size(); ++index) pulls_[index].view.reset();
    views_.clear();
  }

 private:
  /// Opening a handle takes about as long as staging this much.
  static constexpr std::size_t least_uncached = 1 * mib;
  static constexpr std::size_t max_views = 4096;
  static constexpr std::size_t max_reason = 512;

  struct Export {
    IpcExport named;
    /// An importer must close before the owner frees. Adopted memory cannot be held like this, so the peer
    /// closes it after each transfer.
    KeepAlive allocation;
    std::string refusal;
  };

  struct Pull {
    Op* op = nullptr;
    KeepAlive view;
  };

  struct Watched {};
  using Views = std::map<std::pair<std::uint64_t, const Device*>, DeviceMemory>;

  [[nodiscard]] Op* at_step(std::uint64_t id, Op::Ipc step) const noexcept {
    Op* const op = transfers_.find(id);
    return op != nullptr && op->ipc == step ? op : nullptr;
  }

  Views::iterator end_of_views(std::uint64_t region) {
    auto at = views_.lower_bound({region, nullptr});
    while (at != views_.end() && at->first.first == region) ++at;
    return at;
  }

  std::nullptr_t decline(std::string_view reason) {
    ledger_.note_fallback("cuda ipc", reason);
    return nullptr;
  }

  const Export* share(const Piece& source, std::uint64_t size) {
    if (!engine_.options.gpu.ipc) return decline("Options::gpu.ipc is off");
    if (bundle_.limited()) return decline("the channel has a rate limit");
    if (source.size != size) return decline("the source is a list");
    Region& region = *source.region();
    if (!region.allocation() && size < least_uncached)
      return decline("adopted memory goes by IPC from 1 MiB on");
    const auto [at, added] = exports_.try_emplace(region.id());
    Export& shared = at->second;
    if (added) {
      watched_.insert(region, std::make_unique<Watched>());
      if (!sweep_.running() || watched_.has_gone()) sweep();
      try {
        shared.named = source.device()->export_ipc(region.bytes());
        shared.allocation = region.allocation();
      } catch (const Error& error) {
        shared.refusal = error.what();
      }
    }
    return shared.refusal.empty() ? &shared : decline(shared.refusal);
  }

  /// Buffers go on any thread, and wake nobody.
  void sweep() {
    watched_.sweep([&](std::uint64_t region) {
      if (KeepAlive allocation = std::move(exports_.extract(region).mapped().allocation)) {
        forgetting_.emplace(region, std::move(allocation));
        bundle_.post(frame_header(FrameType::ipc_forget, region));
      }
      return true;
    });
    if (!exports_.empty()) sweep_.set_in(std::chrono::milliseconds{100});
  }

  bool on_offer(Op* op, const IpcOffer& offer) {
    if (op == nullptr || !op->receives() || op->started != 0 || op->size == 0 || !op->memory.on_device())
      return false;
    DeviceMemory view;
    try {
      view = open(*op, offer);
    } catch (const Error& error) {
      const std::string_view reason = std::string_view{error.what()}.substr(0, max_reason);
      decline(reason);
      bundle_.post(frame_header(FrameType::ipc_refused, op->id), std::as_bytes(std::span{reason}));
      return true;
    }
    if (offer.offset > view.bytes.size() || op->size > view.bytes.size() - offer.offset) return false;
    op->started = op->size;
    op->ipc = Op::Ipc::copying;
    pulls_.push({op, std::move(view.owner)});
    ledger_.note_use();
    ledger_.guard([&] { copies_.scatter(op->memory, 0, view.bytes.subspan(offer.offset, op->size)); });
    engine_.schedule(service_);
    return true;
  }

  /// Throws to say why not.
  DeviceMemory open(const Op& op, const IpcOffer& offer) {
    if (!engine_.options.gpu.ipc) throw Error{Errc::bad_option, "Options::gpu.ipc is off"};
    Device* const device = op.memory.at(0, 1).device();
    const auto same = [&](const Piece& piece) { return piece.device() == device; };
    if (device == nullptr || !op.memory.all_of(0, op.size, same))
      throw Error{Errc::wrong_memory, std::string{mixed_destination}};
    if (const auto known = views_.find({offer.region, device}); known != views_.end()) return known->second;
    if (views_.size() >= max_views) throw Error{Errc::bad_size, "too many buffers are mapped; use a Pool"};
    DeviceMemory view = device->import_ipc(offer.handle);
    if (offer.region != 0 && !closing_) views_[{offer.region, device}] = view;
    return view;
  }

  bool on_refused(Op* op, ConstBytes body) {
    if (op == nullptr || body.size() > max_reason) return false;
    const std::string_view text{reinterpret_cast<const char*>(body.data()), body.size()};
    const std::string reason = "at the peer: " + printable(text);
    decline(reason);
    // Any other refusal would come again for the same source.
    if (text != mixed_destination) exports_.at(op->memory.at(0, 1).region()->id()).refusal = reason;
    op->started = 0;
    op->ipc = Op::Ipc::none;
    bundle_.push(*op);
    return true;
  }

  bool on_copied(Op* op) {
    if (op == nullptr) return false;
    bundle_.post(frame_header(FrameType::ipc_confirmed, op->id));
    count(*op, bundle_.lead()->chunk_bytes_sent, true);
    transfers_.sent(*op, op->size);
    return true;
  }

  bool on_confirmed(Op* op) {
    if (op == nullptr) return false;
    count(*op, bundle_.lead()->chunk_bytes_received, false);
    transfers_.placed(*op, op->size);
    return true;
  }

  void count(Op& op, std::uint64_t& of_rail, bool sent) {
    op.ipc = Op::Ipc::none;
    of_rail += op.size;
    ledger_.count({GpuRoute::ipc, "both buffers are on the GPUs of one host"}, op.size, sent);
  }

  static constexpr std::string_view mixed_destination = "the destination is not all on one device";

  Engine& engine_;
  Bundle& bundle_;
  Transfers& transfers_;
  GpuLedger& ledger_;
  Task& service_;
  std::map<std::uint64_t, Export> exports_;
  std::map<std::uint64_t, KeepAlive> forgetting_;
  RegionCache<Watched> watched_;
  Timer sweep_{engine_.timers(), Callback<>::to<&Ipc::sweep>(this)};
  Views views_;
  bool closing_ = false;
  Fifo<Pull> pulls_;
  /// Last, so that it waits before any view is closed.
  CopyQueue copies_;
};

}  // namespace headrace::detail
