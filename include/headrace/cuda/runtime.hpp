#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/list.hpp"
#include "headrace/cuda/gpu.hpp"

namespace headrace::detail::cuda {

/// Starts the driver on demand, and keeps the process's devices and pinned ranges. Any thread may use it.
class Runtime final : public DeviceRuntime, public PinningRuntime {
 public:
  DeviceMemory allocate(int device, std::size_t size) override { return primary(device)->allocate(size); }

  DeviceMemory adopt(int device, Bytes bytes) override {
    if (bytes.empty()) return allocate(device, 0);
    State& state = start(device);
    const PointerInfo first = query_pointer(*state.driver, bytes.data());
    const auto refuse = [&](const std::string& why) {
      return Error{Errc::wrong_memory, "cannot adopt " + format_size(bytes.size()) +
                                           " as memory of CUDA device " + std::to_string(device) + ": " +
                                           why};
    };
    if (!first.on_device) throw refuse("it is not device memory");
    if (first.device != device) throw refuse("it is on device " + std::to_string(first.device));
    const PointerInfo last = query_pointer(*state.driver, &bytes.back());
    if (!last.on_device || last.device != device) throw refuse("it passes the end of its allocation");
    // Memory from a pool or a growable segment belongs to no context.
    if (first.context == nullptr) return {primary(device), bytes, {}};
    const std::lock_guard lock{state.mutex};
    register_pending(state, {*state.driver, first.context});
    return {gpu_of(state, first.context), bytes, {}};
  }

  std::string pci_address(int device) override {
    const Driver& cu = *start(device).driver;
    CUdevice handle = 0;
    bool known = cu.device_get(&handle, device) == CUDA_SUCCESS;
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      known = known && cu.device_attribute(&value, which, handle) == CUDA_SUCCESS;
      return static_cast<unsigned>(value);
    };
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.0", attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                  attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID));
    return known ? text.data() : "";
  }

  void require_host(Bytes bytes) override {
    State& state = current();
    const std::lock_guard lock{state.mutex};
    if (context_in_use(state) && query_pointer(*state.driver, bytes.data()).on_device)
      throw Error{Errc::wrong_memory, "cannot adopt device memory as host memory; pass Memory::cuda(device)"};
  }

  KeepAlive pin(Bytes bytes) override {
    State& state = current();
    auto pin = std::make_shared<PinnedRange>(state, bytes);
    const std::lock_guard lock{state.mutex};
    const auto context = context_in_use(state);
    state.unregistered.push_back(*pin);
    if (context) register_pending(state, *context);
    return pin;
  }

  /// Throws unless what `pin` gave is registered, or can be now.
  static void require_registered(const KeepAlive& held) {
    State& state = current();
    const std::lock_guard lock{state.mutex};
    const auto context = context_in_use(state);
    if (!context)
      throw Error{Errc::no_gpu, "cannot register memory with CUDA: the process has no CUDA context yet"};
    register_pending(state, *context);
    auto& pin = *static_cast<PinnedRange*>(held.get());
    if (!pin.registration) pin.registration = register_host(*context, pin.bytes);
  }

  void record(std::unique_ptr<Fence>& fence, CUstream stream, Device* home) override {
    State& state = start(0);
    // The default stream is that of the current context; with none, of the buffer's own.
    const Context context =
        context_of(*state.driver, stream, has_current_context(*state.driver) ? nullptr : home);
    if (fence && static_cast<EventFence&>(*fence).context() == context.handle())
      return static_cast<EventFence&>(*fence).record(stream);
    {
      const std::lock_guard lock{state.mutex};
      register_pending(state, context);
    }
    auto recorded = std::make_unique<EventFence>(context);
    recorded->record(stream);
    fence = std::move(recorded);
  }

  std::unique_ptr<StreamMark> mark(CUstream stream, Device* owner) override {
    return std::make_unique<EventMark>(context_of(*start(0).driver, stream, owner), stream);
  }

  KeepAlive pin_now(Bytes bytes) override {
    KeepAlive held = pin(bytes);
    require_registered(held);
    return held;
  }

  bool can_record_all() override {
    State& state = current();
    const std::lock_guard lock{state.mutex};
    return context_in_use(state) && state.driver->context_record != nullptr;
  }

  /// Pinned memory is registered for every context, so this covers each primary one and the caller's own.
  std::unique_ptr<Fence> record_all() override {
    if (!can_record_all()) return nullptr;
    State& state = current();
    const Driver& cu = *state.driver;
    auto fence = std::make_unique<ContextsFence>();
    CUcontext own = nullptr;
    if (cu.context_current(&own) == CUDA_SUCCESS && own != nullptr) fence->add({cu, own});
    int devices = 0;
    cu.check(cu.device_count(&devices), "cannot count the CUDA devices");
    const std::lock_guard lock{state.mutex};
    for (int device = 0; device < devices; ++device) {
      if (has_primary_context(cu, device)) fence->add(primary(state, device)->context());
    }
    return fence;
  }

 private:
  struct State;

  /// Describes pinned memory that is registered, or that waits in `State::unregistered` for a context.
  struct PinnedRange : Hook<> {
    PinnedRange(State& of, Bytes pinned) noexcept : state{of}, bytes{pinned} {}
    PinnedRange(const PinnedRange&) = delete;
    PinnedRange& operator=(const PinnedRange&) = delete;

    ~PinnedRange() {
      if (state.fork_detector.forked()) return;
      const std::lock_guard lock{state.mutex};
      unlink();
    }

    State& state;
    Bytes bytes;
    KeepAlive registration;
  };

  enum class Phase : std::uint8_t {
    not_started,
    /// From now on, `driver` and `devices` do not change.
    started,
    /// An ancestor started the driver before it forked this process, and the driver does not survive that.
    lost_in_fork,
  };

  struct State {
    static constexpr const char* process_key = "cuda::Runtime::State 3";

    explicit State(const State* parent)
        : phase{parent == nullptr || parent->phase == Phase::not_started ? Phase::not_started
                                                                         : Phase::lost_in_fork} {}

    std::mutex mutex;
    ForkDetector fork_detector;
    std::optional<Driver> driver;
    std::atomic<Phase> phase;
    int devices = 0;
    /// Primary contexts are kept for good: the last release would destroy one, and its registrations.
    std::map<int, std::shared_ptr<Gpu>> primaries;
    std::map<CUcontext, std::weak_ptr<Gpu>> gpus;
    List<PinnedRange> unregistered;
  };

  struct PointerInfo {
    bool on_device = false;
    int device = 0;
    CUcontext context = nullptr;
  };

  static State& current() { return process_wide<RenewedAfterFork<State>>().get(); }

  /// Starts the driver, and checks that it has this device.
  static State& start(int device) {
    State& state = current();
    if (state.phase != Phase::started) {
      const std::lock_guard lock{state.mutex};
      if (state.phase != Phase::started) start_driver(state);
    }
    if (device >= 0 && device < state.devices) return state;
    throw Error{Errc::no_gpu, "there is no CUDA device " + std::to_string(device) + ": this process sees " +
                                  std::to_string(state.devices) +
                                  "; check nvidia-smi and CUDA_VISIBLE_DEVICES"};
  }

  static void start_driver(State& state) {
    if (state.phase == Phase::lost_in_fork)
      throw Error{Errc::no_gpu, "cannot use CUDA in a child that was forked after CUDA had started"};
    if (!state.driver) state.driver = Driver::load();
    constexpr const char* doing = "cannot start CUDA (check nvidia-smi and CUDA_VISIBLE_DEVICES)";
    state.driver->check(state.driver->init(0), doing, Errc::no_gpu);
    state.driver->check(state.driver->device_count(&state.devices), doing, Errc::no_gpu);
    HEADRACE_ASSERT(state.phase == Phase::not_started, "the driver is started once");
    state.phase = Phase::started;
  }

  static std::shared_ptr<Gpu> primary(int device) {
    State& state = start(device);
    const std::lock_guard lock{state.mutex};
    return primary(state, device);
  }

  static bool has_current_context(const Driver& cu) noexcept {
    CUcontext context = nullptr;
    return cu.context_current(&context) == CUDA_SUCCESS && context != nullptr;
  }

  /// A default stream is that of `owner`, unless that is null.
  static Context context_of(const Driver& cu, CUstream stream, Device* owner) {
    const bool is_default = stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    if (is_default && owner != nullptr) return static_cast<Gpu*>(owner)->context();
    // Of the questions about a stream, only this one is promised to leave its capture whole.
    if (is_captured(cu, stream)) throw StreamIsCaptured{};
    CUcontext handle = nullptr;
    cu.check(cu.stream_context(stream, &handle), "cannot find the stream's CUDA context");
    return {cu, handle};
  }

  // The rest are called with the mutex held.

  static std::shared_ptr<Gpu> primary(State& state, int device) {
    if (const auto known = state.primaries.find(device); known != state.primaries.end()) return known->second;
    const Driver& cu = *state.driver;
    CUdevice handle = 0;
    CUcontext context = nullptr;
    cu.check(cu.device_get(&handle, device), "cannot find a CUDA device", Errc::no_gpu);
    cu.check(cu.primary_retain(&context, handle), "cannot open a CUDA device", Errc::no_gpu);
    std::shared_ptr<Gpu> gpu = gpu_of(state, context);
    state.primaries.emplace(device, gpu);
    register_pending(state, gpu->context());
    return gpu;
  }

  static std::shared_ptr<Gpu> gpu_of(State& state, CUcontext context) {
    std::shared_ptr<Gpu> gpu = state.gpus[context].lock();
    if (gpu) return gpu;
    gpu = std::make_shared<Gpu>(Context{*state.driver, context});
    state.gpus[context] = gpu;
    return gpu;
  }

  /// Returns a context that exists already. Making one would take hundreds of megabytes of a GPU that the
  /// process may never have meant to use.
  static std::optional<Context> context_in_use(State& state) {
    if (state.phase == Phase::lost_in_fork || (!state.driver && !Driver::present())) return std::nullopt;
    if (!state.primaries.empty()) return state.primaries.begin()->second->context();
    try {
      if (!state.driver) state.driver = Driver::load();
    } catch (const Error&) {
      // The driver is too old to use.
      return std::nullopt;
    }
    const Driver& cu = *state.driver;
    CUcontext context = nullptr;
    int devices = 0;
    if (cu.context_current(&context) != CUDA_SUCCESS || cu.device_count(&devices) != CUDA_SUCCESS)
      return std::nullopt;
    if (context != nullptr) return Context{cu, context};
    for (int device = 0; device < devices; ++device) {
      if (has_primary_context(cu, device)) return primary(state, device)->context();
    }
    return std::nullopt;
  }

  static bool has_primary_context(const Driver& cu, int device) noexcept {
    CUdevice handle = 0;
    unsigned flags = 0;
    int active = 0;
    return cu.device_get(&handle, device) == CUDA_SUCCESS &&
           cu.primary_state(handle, &flags, &active) == CUDA_SUCCESS && active != 0;
  }

  /// Registers the ranges that waited for a context. Memory that the driver refuses stays as it was: locked,
  /// and copied synchronously.
  static void register_pending(State& state, const Context& context) {
    while (PinnedRange* const pin = state.unregistered.pop_front()) {
      try {
        pin->registration = register_host(context, pin->bytes);
      } catch (const Error&) {
        continue;
      }
    }
  }

  static PointerInfo query_pointer(const Driver& cu, const std::byte* at) noexcept {
    unsigned type = 0;
    PointerInfo info;
    std::array which{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_CONTEXT};
    std::array<void*, 3> values{&type, &info.device, static_cast<void*>(&info.context)};
    info.on_device =
        cu.pointer_attributes(which.size(), which.data(), values.data(), address(at)) == CUDA_SUCCESS &&
        type == CU_MEMORYTYPE_DEVICE;
    return info;
  }
};

}  // namespace headrace::detail::cuda
