#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/seam/direct.hpp"
#include "headrace/seam/rail.hpp"

// Transports deliver into the channel by static calls. Calls the other way go through these two
// interfaces, one indirect call each, so that channels and requests are plain types and the protocol is
// compiled once however many node types a program has.
namespace headrace::detail {

class RailSink;

/// Erases the type of a rail. An optional call that the rail lacks does nothing.
class AnyRail {
 public:
  virtual ~AnyRail() = default;
  virtual bool post(FrameHeader header, ConstBytes body) = 0;
  virtual std::size_t post(ChunkHeader header, Piece source) = 0;
  virtual std::size_t extend_chunk(const Piece& source) = 0;
  virtual DeviceRoute device_route(const Piece& on_device, bool as_source) = 0;
  virtual bool export_region(Region& region) = 0;
  virtual BlockRef import_region(std::uint64_t region) = 0;
  virtual bool send_descriptor(std::uint64_t key, const Fd& file) = 0;
  virtual Fd take_descriptor(std::uint64_t key) = 0;
  virtual DirectPort* direct_port() noexcept = 0;
  virtual void adopt_socket(Fd socket) = 0;
  virtual std::string answer() = 0;
  virtual void take_answer(const std::string& answer) = 0;
  virtual void abandon() noexcept = 0;
  virtual void close(Callback<> on_drained) noexcept = 0;
  [[nodiscard]] virtual bool holds_sources() const noexcept = 0;
  [[nodiscard]] virtual RailReport report() const = 0;
  [[nodiscard]] virtual std::optional<PathSample> sample_path() const = 0;
  [[nodiscard]] virtual std::string_view nic() const = 0;
};

/// Erases the type of a driver.
class AnyDriver {
 public:
  virtual ~AnyDriver() = default;
  virtual std::unique_ptr<AnyRail> offer(RailSink& sink, const RailParams& params, std::string& offer) = 0;
  virtual std::unique_ptr<AnyRail> dial(RailSink& sink, const RailParams& params) = 0;
  virtual void flush() = 0;
  virtual bool poll() = 0;
  [[nodiscard]] virtual bool behind() const noexcept = 0;
  virtual bool arm() = 0;
  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] virtual std::vector<Nic> nics() const = 0;
};

template <Rail R>
class RailOf final : public AnyRail {
 public:
  explicit RailOf(std::unique_ptr<R> rail) noexcept : rail_{std::move(rail)} {}

  [[gnu::flatten]] bool post(FrameHeader header, ConstBytes body) override {
    return rail_->post(header, body);
  }
  std::size_t post(ChunkHeader header, Piece source) override { return rail_->post(header, source); }
  [[nodiscard]] RailReport report() const override { return rail_->report(); }

  [[nodiscard]] std::optional<PathSample> sample_path() const override {
    if constexpr (SampledRail<R>) return rail_->sample_path();
    return std::nullopt;
  }

  [[nodiscard]] std::string_view nic() const override {
    if constexpr (NicRail<R>) return rail_->nic();
    return {};
  }

  std::size_t extend_chunk([[maybe_unused]] const Piece& source) override {
    if constexpr (GatheringRail<R>) return rail_->extend_chunk(source);
    return 0;
  }

  DeviceRoute device_route([[maybe_unused]] const Piece& on_device,
                           [[maybe_unused]] bool as_source) override {
    if constexpr (DeviceRail<R>) {
      return rail_->device_route(on_device, as_source);
    } else {
      return {GpuRoute::staged, "the rail is a CPU path, which moves only host memory"};
    }
  }

  bool export_region([[maybe_unused]] Region& region) override {
    if constexpr (SharedMemoryRail<R>) return rail_->export_region(region);
    return false;
  }

  BlockRef import_region([[maybe_unused]] std::uint64_t region) override {
    if constexpr (SharedMemoryRail<R>) return rail_->import_region(region);
    return {};
  }

  DirectPort* direct_port() noexcept override {
    if constexpr (DirectRail<R>) return rail_->direct_port();
    return nullptr;
  }

  bool send_descriptor([[maybe_unused]] std::uint64_t key, [[maybe_unused]] const Fd& file) override {
    if constexpr (SharedMemoryRail<R>) return rail_->send_descriptor(key, file);
    return false;
  }

  Fd take_descriptor([[maybe_unused]] std::uint64_t key) override {
    if constexpr (SharedMemoryRail<R>) return rail_->take_descriptor(key);
    return {};
  }

  void adopt_socket([[maybe_unused]] Fd socket) override {
    if constexpr (SocketRail<R>) rail_->adopt_socket(std::move(socket));
  }

  std::string answer() override {
    if constexpr (AnsweringRail<R>) return rail_->answer();
    return {};
  }

  void take_answer([[maybe_unused]] const std::string& answer) override {
    if constexpr (AnsweringRail<R>) rail_->take_answer(answer);
  }

  void abandon() noexcept override {
    if constexpr (LingeringRail<R>) rail_->abandon();
  }

  void close([[maybe_unused]] Callback<> on_drained) noexcept override {
    if constexpr (DrainingRail<R>) rail_->close(on_drained);
  }

  [[nodiscard]] bool holds_sources() const noexcept override {
    if constexpr (DrainingRail<R>) return rail_->holds_sources();
    return false;
  }

 private:
  std::unique_ptr<R> rail_;
};

template <class D>
class DriverOf final : public AnyDriver {
 public:
  explicit DriverOf(DriverContext context) : driver_{context} {}

  std::unique_ptr<AnyRail> offer(RailSink& sink, const RailParams& params, std::string& offer) override {
    return std::make_unique<RailOf<typename D::Rail>>(driver_.offer(sink, params, offer));
  }
  std::unique_ptr<AnyRail> dial(RailSink& sink, const RailParams& params) override {
    return std::make_unique<RailOf<typename D::Rail>>(driver_.dial(sink, params));
  }
  void flush() override { driver_.flush(); }
  bool poll() override { return driver_.poll(); }
  bool arm() override { return driver_.arm(); }
  [[nodiscard]] std::string describe() const override { return driver_.describe(); }

  [[nodiscard]] std::vector<Nic> nics() const override {
    if constexpr (NicDriver<D>) return driver_.nics();
    return {};
  }

  [[nodiscard]] bool behind() const noexcept override {
    if constexpr (BudgetedDriver<D>) return driver_.behind();
    return false;
  }

  /// Gives the transport's capabilities as they are on this host.
  [[nodiscard]] Capabilities refine(Capabilities capabilities) const {
    if constexpr (OffloadingDriver<D>) capabilities.offload = driver_.offloads();
    return capabilities;
  }

 private:
  D driver_;
};

/// Holds one of the transports that a node's type names.
struct TransportSlot {
  Capabilities capabilities;
  /// It is null when the transport is not usable here.
  std::unique_ptr<AnyDriver> driver;
  Failure why_not;
};

}  // namespace headrace::detail
