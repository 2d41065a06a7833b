#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <boost/lockfree/stack.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "errors.hpp"
#include "headrace/feed/batch.hpp"
#include "headrace/feed/dlpack.hpp"

namespace binding {

namespace feed = headrace::feed;

/// Gives up a batch behind a CUDA stream's work, on any thread. A stream that is being captured cannot be
/// waited for, so its batch is kept until a later call.
// NOLINTNEXTLINE(bugprone-exception-escape): a destructor calls it, and has no answer to a full heap
inline void release_after(feed::Batch batch, std::uintptr_t stream) noexcept {
  using Dropped = std::pair<feed::Batch, std::uintptr_t>;
  // NOLINTBEGIN(bugprone-unhandled-exception-at-new): for the same reason
  static auto& kept = *new boost::lockfree::stack<Dropped*>{0};
  std::vector<Dropped*> due{new Dropped{std::move(batch), stream}};
  // NOLINTEND(bugprone-unhandled-exception-at-new)
  kept.consume_all([&](Dropped* dropped) { due.push_back(dropped); });
  for (Dropped* const dropped : due) {
    try {
      dropped->first.release_after(reinterpret_cast<CUstream_st*>(dropped->second));
    } catch (const headrace::detail::StreamIsCaptured&) {
      kept.push(dropped);
      continue;
    } catch (const headrace::Error&) {  // NOLINT(bugprone-empty-catch)
      // The stream or its context is gone, as at exit, so there is nothing to wait for.
    }
    delete dropped;
  }
}

/// Shared by a batch's tensors. The last may go on any thread, with no GIL, or after Python has ended.
struct SharedBatch {
  explicit SharedBatch(feed::Batch taken) noexcept : batch{std::move(taken)} {}
  SharedBatch(const SharedBatch&) = delete;
  SharedBatch& operator=(const SharedBatch&) = delete;

  ~SharedBatch() {
    if (stream) release_after(std::move(batch), *stream);
  }

  feed::Batch batch;
  /// PyTorch drops a tensor while the kernels that read it are still queued in this CUDA stream.
  std::optional<std::uintptr_t> stream;
};

/// One tensor, as a producer in DLPack's Python protocol.
struct Export {
  using Pair = std::pair<int, int>;

  [[nodiscard]] Pair device() const {
    const std::optional<int> gpu = tensor.slice().memory().cuda_device();
    return {gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)};
  }

  /// A batch has landed before it is handed out, so a CUDA consumer's stream has nothing to wait for.
  [[nodiscard]] py::capsule dlpack(const py::object& stream, [[maybe_unused]] std::optional<Pair> max_version,
                                   std::optional<Pair> wanted, std::optional<bool> copy) const {
    if (device().first == kDLCPU && !stream.is_none()) throw py::buffer_error{"host memory has no stream"};
    if (copy.value_or(false) || wanted.value_or(device()) != device())
      throw py::buffer_error{"a batch's tensors are exported only in place"};
#if DLPACK_MAJOR_VERSION >= 1
    if (max_version && max_version->first >= 1) return capsule<DLManagedTensorVersioned, versioned_name>();
#endif
    return capsule<DLManagedTensor, plain_name>();
  }

  std::shared_ptr<SharedBatch> owner;
  feed::Tensor tensor;

 private:
  static constexpr char plain_name[] = "dltensor";
  static constexpr char versioned_name[] = "dltensor_versioned";

  template <class Managed>
  struct Kept : Managed {
    std::shared_ptr<SharedBatch> owner;
    std::unique_ptr<Managed, void (*)(Managed*)> inner;
  };

  template <class Managed, const char* name>
  [[nodiscard]] py::capsule capsule() const {
    Managed* const made = feed::to_dlpack<Managed>(tensor);
    std::unique_ptr<Managed, void (*)(Managed*)> inner{made, made->deleter};
    auto kept = std::make_unique<Kept<Managed>>(Kept<Managed>{*made, owner, std::move(inner)});
    kept->deleter = [](Managed* self) { delete static_cast<Kept<Managed>*>(self); };
    py::capsule result{static_cast<Managed*>(kept.get()), name, [](PyObject* self) {
                         // A consumer that takes the tensor renames the capsule.
                         if (PyCapsule_IsValid(self, name) == 0) return;
                         auto* const unused = static_cast<Managed*>(PyCapsule_GetPointer(self, name));
                         unused->deleter(unused);
                       }};
    [[maybe_unused]] const auto* const owned_by_capsule = kept.release();
    return result;
  }
};

inline void bind_batch(py::module_& module) {
  py::class_<Export>(module, "Export")
      .def("__dlpack_device__", &Export::device)
      .def("__dlpack__", &Export::dlpack, py::kw_only(), py::arg("stream") = py::none(),
           py::arg("max_version") = py::none(), py::arg("dl_device") = py::none(),
           py::arg("copy") = py::none())
      .def("__dlpack__", [](const Export& /*self*/, const py::args& /*given*/, const py::kwargs& /*named*/) {
        throw py::type_error{
            "__dlpack__ takes only the keywords stream, max_version and dl_device (pairs of "
            "integers), and copy (a bool)"};
      });

  py::class_<SharedBatch, std::shared_ptr<SharedBatch>>(module, "Batch")
      .def_readwrite("stream", &SharedBatch::stream)
      .def("id", [](const SharedBatch& self) { return to_python(self.batch.id()); })
      .def("span",
           [](const SharedBatch& self) {
             const headrace::ConstSlice all = self.batch.slice();
             const void* const start = all.memory().cuda_device() ? all.device_data() : all.bytes().data();
             return std::pair{reinterpret_cast<std::uintptr_t>(start), all.size()};
           })
      .def("tensors", [](const std::shared_ptr<SharedBatch>& self) {
        py::dict all;
        for (const feed::Tensor& tensor : self->batch.tensors())
          all[py::str{tensor.name()}] = Export{self, tensor};
        return all;
      });
}

}  // namespace binding
