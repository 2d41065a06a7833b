#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "headrace/dlpack.hpp"
#include "shared_object.hpp"

namespace binding::engine {

namespace py = pybind11;
namespace hr = headrace;

/// Memory from `Engine.allocate`. An array on it is recognised by its address, so that transports can use it
/// in place.
class Allocation {
 public:
  explicit Allocation(hr::Buffer buffer) : buffer_{std::make_shared<hr::Buffer>(std::move(buffer))} {
    if (buffer_->size() != 0) by_address().emplace(buffer_->bytes().data(), buffer_);
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    if (buffer_->size() != 0) by_address().erase(buffer_->bytes().data());
  }

  [[nodiscard]] py::buffer_info describe() const {
    return {reinterpret_cast<std::uint8_t*>(buffer_->bytes().data()),
            static_cast<py::ssize_t>(buffer_->size())};
  }

  /// Gives the buffer that holds all of the bytes, or null.
  static std::shared_ptr<hr::Buffer> holding(std::span<const std::byte> bytes) {
    const auto after = by_address().upper_bound(bytes.data());
    if (after == by_address().begin()) return nullptr;
    const auto& [start, buffer] = *std::prev(after);
    return std::less_equal{}(bytes.data() + bytes.size(), start + buffer->size()) ? buffer : nullptr;
  }

 private:
  using Index = std::map<const std::byte*, std::shared_ptr<hr::Buffer>>;

  /// It is never destroyed, since a daemon thread may still use the memory while the process exits.
  static Index& by_address() {
    static Index& index = *new Index;
    return index;
  }

  std::shared_ptr<hr::Buffer> buffer_;
};

/// The bytes of some Python objects, end to end. It keeps the objects alive and their sizes fixed, and must
/// be destroyed with the GIL. Any thread may drop the library's buffers.
class Memory {
 public:
#if DLPACK_MAJOR_VERSION >= 1
  static constexpr std::pair<int, int> dlpack_version{1, 0};
#else
  static constexpr std::pair<int, int> dlpack_version{0, 6};
#endif

  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  ~Memory() {
    buffers_.clear();
    SharedObject::drop_released();
  }

  /// Takes an object with a buffer, or a DLPack capsule. Tells whether it is read-only.
  bool append(const py::object& exported) {
    const std::size_t item = slices_.size();
    const bool read_only =
        PyCapsule_CheckExact(exported.ptr()) ? append_capsule(exported) : append_buffer(exported);
    if (read_only && !first_read_only_) first_read_only_ = item;
    size_ += slices_.back().size();
    return read_only;
  }

  /// The caller checks `first_read_only` before it lets anything write them.
  [[nodiscard]] const std::vector<hr::Slice>& slices() const noexcept { return slices_; }
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  [[nodiscard]] std::optional<std::size_t> first_read_only() const noexcept { return first_read_only_; }

  [[nodiscard]] std::set<int> devices() const {
    std::set<int> indices;
    for (const auto& [index, device] : devices_) indices.insert(index);
    return indices;
  }

  /// Takes one of `devices`.
  [[nodiscard]] hr::detail::Device& device(int index) const { return *devices_.at(index); }

  [[nodiscard]] bool is_same(const Memory& other) const noexcept {
    return std::ranges::equal(slices_, other.slices_, [](const hr::Slice& left, const hr::Slice& right) {
      return hr::detail::Internals::of(left).data == hr::detail::Internals::of(right).data &&
             left.size() == right.size();
    });
  }

 private:
  /// A NIC uses adopted memory in place, but registering less than this costs more than staging it.
  static constexpr std::size_t min_adopted_size = 256 * hr::detail::kib;

  struct ReleaseView {
    void operator()(Py_buffer* view) const noexcept {
      PyBuffer_Release(view);
      delete view;
    }
  };

  bool append_buffer(const py::object& exporter) {
    Py_buffer& view = *views_.emplace_back(new Py_buffer{});
    if (PyObject_GetBuffer(exporter.ptr(), &view, PyBUF_STRIDES) != 0) throw py::error_already_set{};
    if (PyBuffer_IsContiguous(&view, 'C') == 0)
      throw py::value_error{"its elements are not contiguous in row-major order; make it contiguous first"};
    append_host({static_cast<std::byte*>(view.buf), static_cast<std::size_t>(view.len)});
    return view.readonly != 0;
  }

  /// The capsule stays unconsumed, so that it calls the producer's deleter itself, with the GIL.
  bool append_capsule(const py::object& capsule) {
    capsules_.push_back(capsule);
#if DLPACK_MAJOR_VERSION >= 1
    if (const auto* const managed = content_of<DLManagedTensorVersioned>(capsule, "dltensor_versioned")) {
      if (managed->version.major != 1) throw py::value_error{"its DLPack version is not 1"};
      if ((managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0)
        throw py::value_error{"its __dlpack__ gave a copy"};
      append_tensor(managed->dl_tensor, capsule);
      return (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
    }
#endif
    const auto* const managed = content_of<DLManagedTensor>(capsule, "dltensor");
    if (managed == nullptr) throw py::value_error{"its __dlpack__ gave no unused DLPack capsule"};
    append_tensor(managed->dl_tensor, capsule);
    return false;
  }

  template <class Managed>
  static const Managed* content_of(const py::object& capsule, const char* name) {
    if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
    return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
  }

  /// A CUDA buffer shares the capsule, so that a peer may keep the tensor's allocation mapped between
  /// transfers.
  void append_tensor(const DLTensor& tensor, const py::object& capsule) {
    namespace detail = hr::detail;
    const std::span<std::byte> bytes = detail::dense_bytes(tensor);
    const std::optional<int> device = detail::memory_of(tensor.device).cuda_device();
    if (!device || bytes.empty()) return append_host(bytes);
    auto region = detail::Region::adopt(bytes, hr::Memory::cuda(*device));
    region->keep(SharedObject::make(capsule));
    devices_.emplace(*device, region->device());
    append_whole(detail::Internals::make<hr::Buffer>(detail::whole_block(std::move(region))));
  }

  void append_host(std::span<std::byte> bytes) {
    namespace detail = hr::detail;
    if (std::shared_ptr<hr::Buffer> buffer = Allocation::holding(bytes)) {
      const auto offset = static_cast<std::size_t>(bytes.data() - buffer->bytes().data());
      slices_.push_back(buffer->slice(offset, bytes.size()));
      buffers_.push_back(std::move(buffer));
    } else if (bytes.size() >= min_adopted_size) {
      append_whole(detail::Internals::make<hr::Buffer>(
          detail::whole_block(detail::Region::adopt(bytes, hr::Memory::host))));
    } else {
      slices_.emplace_back(bytes);
    }
  }

  void append_whole(hr::Buffer buffer) {
    buffers_.push_back(std::make_shared<hr::Buffer>(std::move(buffer)));
    slices_.emplace_back(*buffers_.back());
  }

  std::vector<std::unique_ptr<Py_buffer, ReleaseView>> views_;
  std::vector<py::object> capsules_;
  std::vector<std::shared_ptr<hr::Buffer>> buffers_;
  std::vector<hr::Slice> slices_;
  std::uint64_t size_ = 0;
  std::optional<std::size_t> first_read_only_;
  std::map<int, hr::detail::Device*> devices_;
};

/// The last copy must be dropped with the GIL.
using MemoryRef = std::shared_ptr<Memory>;

}  // namespace binding::engine
