#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/gpu/copy_queue.hpp"
#include "headrace/channel/protocol/ipc_exports.hpp"
#include "headrace/channel/protocol/ipc_imports.hpp"
#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/channel/wire/control.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail {

/// Runs transfers from GPU to GPU between processes that share memory. The sender offers ranges of its
/// allocations in place of chunks, and the receiver's GPU copies. The copy counts only once the sender has
/// confirmed that its request still stood, since a sender that gave up may have reused the source. The
/// destructor waits for the copies.
class CudaIpc {
 public:
  CudaIpc(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, Transfers& transfers, GpuAccess& gpu,
          const Terms& peers_terms)
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        transfers_{transfers},
        gpu_{gpu},
        exports_{node, rails, peers_terms.takes_ipc_lists} {}

  /// Takes a granted op out of the queue for chunks, if its source can be offered.
  void offer(Op& op) {
    if (op.size <= max_short_payload) return;
    if (!node_.options.gpu.ipc) return fall_back(ipc_is_off);
    if (rails_.rate_limited()) return fall_back("the channel has a rate limit");
    if (const std::string_view refusal = exports_.offer(op); !refusal.empty()) return fall_back(refusal);
    op.Hook<Queued>::unlink();
    node_.enter(op, Op::State::moving);
    op.started = op.size;
    op.ipc = Op::IpcState::offered;
  }

  /// It gives false for an invalid frame.
  bool on_frame(FrameHeader header, ConstBytes body) {
    switch (type_of(header)) {
      case FrameType::ipc_offer: return on_offer(find_unstarted(header.word), body);
      case FrameType::ipc_allocation: return on_allocation(find_unstarted(header.word), body);
      case FrameType::ipc_ranges: return on_ranges(find_unstarted(header.word), body);
      case FrameType::ipc_refused: return on_refused(find_in_state(header.word, Op::IpcState::offered), body);
      case FrameType::ipc_copied: return on_copied(find_in_state(header.word, Op::IpcState::offered));
      case FrameType::ipc_confirmed: return on_confirmed(find_in_state(header.word, Op::IpcState::copied));
      case FrameType::ipc_forget:
        imports_.forget(header.word);
        rails_.post(frame_header(FrameType::ipc_forgotten, header.word));
        return true;
      case FrameType::ipc_forgotten: return exports_.on_forgotten(header.word);
      default: return false;
    }
  }

  /// Call this when the channel starts to close, after which the peer may free its memory without a word.
  void stop_caching() noexcept {
    if (!closing_) imports_.clear();
    closing_ = true;
  }

  /// Starts copies, and answers the offers whose copies have ended. It tells whether any is left, and may
  /// throw.
  bool progress() {
    start_copies();
    while (!jobs_.empty()) {
      Job& job = jobs_.front();
      for (; job.running != 0 && copies_.take(); --job.running) --running_;
      if (job.running != 0 || started_jobs_ == 0) break;
      Op& op = *job.op;
      close_mappings(jobs_.pop().mappings);
      --started_jobs_;
      op.ipc = Op::IpcState::copied;
      rails_.post(frame_header(FrameType::ipc_copied, op.id));
    }
    return !jobs_.empty();
  }

  /// Call this before this end says that it has finished, since the peer may then free what it has shared.
  void close_imports() {
    if (running_ != 0 && !gpu_.guard([&] { copies_.wait(); })) return imports_.clear();
    close_mappings(mappings_.size());
    jobs_.clear();
    sources_.clear();
    started_jobs_ = 0;
    running_ = 0;
    imports_.clear();
  }

 private:
  static constexpr std::size_t max_reason = 512;
  /// A long list starts a part at a time, so that a round stays short and the driver's queue never blocks.
  static constexpr std::size_t copies_per_pass = 256;
  static constexpr std::size_t max_running = 2 * copies_per_pass;
  static constexpr std::string_view ipc_is_off = "Options::gpu.ipc is off";
  static constexpr std::string_view mixed_destination = "the destination is not all on one device";

  struct Source {
    ConstBytes bytes;
    const void* allocation = nullptr;
  };

  /// Holds an offer that was taken.
  struct Job {
    Op* op = nullptr;
    std::size_t mappings = 0;
    std::uint64_t queued_bytes = 0;
    std::size_t running = 0;
  };

  /// Holds the ranges of an offer while its frames arrive.
  struct Incoming {
    std::uint64_t transfer = 0;
    std::vector<IpcRange> ranges;
    std::uint64_t bytes = 0;
  };

  [[nodiscard]] Op* find_in_state(std::uint64_t id, Op::IpcState state) const noexcept {
    Op* const op = transfers_.find(id);
    return op != nullptr && op->ipc == state ? op : nullptr;
  }

  /// It gives null unless the peer may offer the transfer's payload.
  [[nodiscard]] Op* find_unstarted(std::uint64_t id) const noexcept {
    Op* const op = transfers_.find(id);
    if (op == nullptr || !op->receives() || op->started != 0 || op->size == 0) return nullptr;
    return op->memory.on_device() && rails_.shares_memory() ? op : nullptr;
  }

  void fall_back(std::string_view reason) { gpu_.record_fallback("cuda ipc", reason); }

  static IpcImports::Lifetime lifetime(bool lasting) noexcept {
    return lasting ? IpcImports::Lifetime::until_forgotten : IpcImports::Lifetime::one_offer;
  }

  bool on_offer(Op* op, ConstBytes body) {
    const auto offer = body_as<IpcOffer>(body);
    if (op == nullptr || !offer) return false;
    imports_.add_handle(offer->key, offer->handle, lifetime(offer->key != 0));
    const IpcRange range{offer->key, offer->offset, op->size};
    return take_offer(*op, {&range, 1});
  }

  bool on_allocation(const Op* op, ConstBytes body) {
    const auto allocation = body_as<IpcAllocation>(body);
    if (op == nullptr || !allocation) return false;
    if (allocation->virtual_size == 0) {
      imports_.add_handle(allocation->key, allocation->handle, lifetime(allocation->lasting != 0));
      return true;
    }
    const Fd file = rails_.primary()->take_descriptor(allocation->key);
    if (node_.options.gpu.ipc)
      imports_.add_descriptor(allocation->key, file, allocation->virtual_size, first_device_of(op->memory));
    return true;
  }

  bool on_ranges(Op* op, ConstBytes body) {
    if (op == nullptr || body.empty() || body.size() % sizeof(IpcRange) != 0) return false;
    if (!incoming_.ranges.empty() && (incoming_.transfer != op->id || incoming_.bytes >= op->size))
      return false;
    incoming_.transfer = op->id;
    for (std::size_t at = 0; at < body.size(); at += sizeof(IpcRange)) {
      const auto range = load_once<IpcRange>(&body[at]);
      if (range.size == 0 || range.size > op->size - incoming_.bytes ||
          incoming_.ranges.size() == max_ipc_ranges)
        return false;
      incoming_.ranges.push_back(range);
      incoming_.bytes += range.size;
    }
    if (incoming_.bytes != op->size) return true;
    const bool valid = take_offer(*op, incoming_.ranges);
    incoming_.ranges.clear();
    incoming_.bytes = 0;
    return valid;
  }

  /// The sizes of the ranges add up to the op's. It gives false if one passes the end of its allocation.
  bool take_offer(Op& op, std::span<const IpcRange> ranges) {
    try {
      Device& device = require_one_device(op);
      for (const IpcRange& range : ranges) {
        if (!ListRange{range.offset, range.size}.fits(imports_.map(range.key, device).bytes.size()))
          return false;
      }
      add_job(op, ranges, device);
    } catch (const Error& error) {
      refuse(op, std::string_view{error.what()}.substr(0, max_reason));
    }
    imports_.end_offer();
    if (closing_) imports_.clear();
    return true;
  }

  /// Every range has been mapped and checked.
  void add_job(Op& op, std::span<const IpcRange> ranges, Device& device) {
    Job job;
    job.op = &op;
    for (const IpcRange& range : ranges) {
      const DeviceMemory& mapping = imports_.map(range.key, device);
      sources_.push({mapping.bytes.subspan(range.offset, range.size), mapping.bytes.data()});
      if (job.mappings != 0 && mappings_.back() == mapping.owner) continue;
      mappings_.push(mapping.owner);
      ++job.mappings;
    }
    jobs_.push(job);
    op.started = op.size;
    op.ipc = Op::IpcState::copying;
    gpu_.mark_in_use();
    tasks_.request_transmit("a GPU is copying");
  }

  /// Lets go of the oldest. A queue's slot would otherwise keep its value.
  void close_mappings(std::size_t count) noexcept {
    for (; count != 0; --count) {
      mappings_.front().reset();
      mappings_.pop();
    }
  }

  /// It throws to say why this end takes no offer for the op.
  [[nodiscard]] Device& require_one_device(const Op& op) const {
    if (!node_.options.gpu.ipc) throw Error{Errc::bad_option, std::string{ipc_is_off}};
    Device& device = first_device_of(op.memory);
    if (!op.memory.all_of(0, op.size, [&](const Piece& piece) { return piece.device() == &device; }))
      throw Error{Errc::wrong_memory, std::string{mixed_destination}};
    return device;
  }

  void refuse(const Op& op, std::string_view reason) {
    fall_back(reason);
    rails_.post(frame_header(FrameType::ipc_refused, op.id), std::as_bytes(std::span{reason}));
  }

  void start_copies() {
    if (running_ + copies_per_pass > max_running) return;
    for (std::size_t count = 0; count < copies_per_pass && started_jobs_ < jobs_.size(); ++count) {
      Job& job = jobs_[started_jobs_];
      Source& source = sources_.front();
      const std::size_t size = job.op->memory.at(job.queued_bytes, source.bytes.size()).size;
      ++job.running;
      ++running_;
      copies_.scatter(job.op->memory, job.queued_bytes, source.bytes.first(size), source.allocation);
      job.queued_bytes += size;
      source.bytes = source.bytes.subspan(size);
      if (source.bytes.empty()) sources_.pop();
      if (job.queued_bytes == job.op->size) ++started_jobs_;
    }
  }

  bool on_refused(Op* op, ConstBytes body) {
    if (op == nullptr || body.size() > max_reason) return false;
    const std::string_view text{reinterpret_cast<const char*>(body.data()), body.size()};
    const std::string reason = "at the peer: " + printable(text);
    fall_back(reason);
    // Any other refusal than these two would come again for the same source.
    if (text == IpcImports::unknown_allocation) {
      exports_.on_unknown(*op);
    } else if (text != mixed_destination) {
      exports_.on_refused(*op, reason);
    }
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
    rails_.primary()->count_unchunked(op.size, direction);
    gpu_.count({GpuRoute::ipc, "both buffers are on the GPUs of one host"}, op.size, direction);
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  Transfers& transfers_;
  GpuAccess& gpu_;
  IpcExports exports_;
  IpcImports imports_;
  Incoming incoming_;
  bool closing_ = false;
  /// The oldest comes first. All the copies of the first `started_jobs_` have been queued.
  Fifo<Job> jobs_;
  std::size_t started_jobs_ = 0;
  std::size_t running_ = 0;
  /// These hold the jobs' sources that are yet to be queued, and the mappings that the jobs keep open.
  Fifo<Source> sources_;
  Fifo<KeepAlive> mappings_;
  /// It comes last and so is destroyed first, which waits for the copies before any mapping is closed.
  CopyQueue copies_{gpu_, std::numeric_limits<std::size_t>::max()};
};

}  // namespace headrace::detail
