// Reads and makes PyTorch's tensors and NumPy's arrays through Python, with no link to either library.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "codec_format.hpp"
#include "gil.hpp"

namespace binding::codec {

/// Takes what a function of Python's C API returned, and throws if it failed.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set{};
  return py::reinterpret_steal<py::object>(result);
}

inline bool has_type(py::handle value, py::handle type) noexcept {
  return reinterpret_cast<PyObject*>(Py_TYPE(value.ptr())) == type.ptr();
}

/// Looks up what it needs of both libraries once. Every call needs the GIL.
class Torch {
 public:
  /// It is never destroyed, because Python may have ended by then.
  static const Torch& get() {
    static constinit const Torch* instance = nullptr;
    if (instance == nullptr) instance = new Torch;
    return *instance;
  }

  /// These two are false for subclasses.
  [[nodiscard]] bool is_tensor(py::handle value) const noexcept { return has_type(value, tensor_); }
  [[nodiscard]] bool is_array(py::handle value) const noexcept { return has_type(value, array_); }
  [[nodiscard]] bool is_mapped_array(py::handle value) const noexcept { return has_type(value, memmap_); }

  /// Reading `__dict__` would make a dictionary for each tensor.
  [[nodiscard]] static bool has_attributes(py::handle tensor) noexcept {
    PyObject* const* const attributes = _PyObject_GetDictPtr(tensor.ptr());
    return attributes != nullptr && *attributes != nullptr && PyDict_Size(*attributes) != 0;
  }

  /// Gives nothing unless the tensor is just its elements, in host memory, and of a type that a part can
  /// have.
  [[nodiscard]] std::optional<Elements> tensor_elements(py::handle tensor) const {
    const auto holds = [](const py::object& answer) { return answer.ptr() == Py_True; };
    const std::optional<DType> type = tensor_type(read(dtype_, tensor));
    if (!type || !holds(read(is_cpu_, tensor)) || !read(layout_, tensor).is(strided_) ||
        holds(read(is_nested_, tensor)) || holds(read(requires_grad_, tensor)) ||
        holds(call(is_neg_, tensor)) || (*type >= DType::complex64 && holds(call(is_conj_, tensor))) ||
        (!has_names_.is_none() && holds(call(has_names_, tensor)))) {
      return std::nullopt;
    }
    const py::object shape = read(shape_, tensor);
    const py::object strides = call(stride_, tensor);
    const auto rank = static_cast<std::size_t>(PyTuple_GET_SIZE(shape.ptr()));
    if (rank > max_part_rank) return std::nullopt;
    Elements found{static_cast<const std::byte*>(PyLong_AsVoidPtr(call(data_ptr_, tensor).ptr())), *type,
                   Axes(rank)};
    for (std::size_t axis = 0; axis < rank; ++axis) {
      found.axes[axis] = {PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis)),
                          PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis))};
    }
    if (PyErr_Occurred() != nullptr) throw py::error_already_set{};
    if (found.data == nullptr && count_of(found.axes) != 0) return std::nullopt;
    return found;
  }

  /// Gives nothing unless the array is of a type that a part can have, and its strides are whole elements.
  [[nodiscard]] std::optional<Elements> array_elements(py::handle value) const {
    const auto array = py::reinterpret_borrow<py::array>(value);
    const std::optional<DType> type = array_type(array.dtype());
    const auto rank = static_cast<std::size_t>(array.ndim());
    if (!type || rank > max_part_rank) return std::nullopt;
    const auto width = static_cast<std::int64_t>(size_of(*type));
    Elements found{static_cast<const std::byte*>(array.data()), *type, Axes(rank)};
    for (std::size_t axis = 0; axis < rank; ++axis) {
      if (array.strides()[axis] % width != 0) return std::nullopt;
      found.axes[axis] = {array.shape()[axis], array.strides()[axis] / width};
    }
    return found;
  }

  /// Makes a tensor or an array with memory of its own.
  [[nodiscard]] py::object copy(const Layout& layout, ConstBytes from) const {
    if (layout.kind == Kind::array) return copy_array(layout, from);
    // One allocation holds the description and the elements, which are aligned as PyTorch's own are.
    std::size_t room = from.size() + 64;
    auto* const managed = new (::operator new(sizeof(DLManagedTensor) + room)) DLManagedTensor{};
    ManagedPtr owned{managed};
    managed->deleter = [](DLManagedTensor* self) { ::operator delete(self); };
    void* data = managed + 1;
    std::align(64, from.size(), data, room);
    headrace::detail::copy_bytes(static_cast<std::byte*>(data), from.data(), from.size());
    return make_tensor(layout, data, std::move(owned));
  }

  /// Makes a tensor or an array over `data`. It drops `owner` when it dies: on any thread, perhaps with no
  /// GIL.
  template <class Owner>
  [[nodiscard]] py::object view(const Layout& layout, void* data, std::unique_ptr<Owner> owner) const {
    if (layout.kind == Kind::array) {
      const py::capsule base{owner.get(), [](void* kept) { delete static_cast<Owner*>(kept); }};
      [[maybe_unused]] const Owner* const owned_by_capsule = owner.release();
      return make_array(layout, data, base);
    }
    ManagedPtr owned{new DLManagedTensor{}};
    owned->manager_ctx = owner.release();
    owned->deleter = [](DLManagedTensor* self) {
      delete static_cast<Owner*>(self->manager_ctx);
      delete self;
    };
    return make_tensor(layout, data, std::move(owned));
  }

 private:
  struct CallDeleter {
    void operator()(DLManagedTensor* managed) const noexcept { managed->deleter(managed); }
  };
  using ManagedPtr = std::unique_ptr<DLManagedTensor, CallDeleter>;
  using Types = std::array<py::object, headrace::detail::feed::dtypes.size()>;

  Torch() {
    for (std::size_t number = 0; number < tensor_types_.size(); ++number) {
      const auto type = static_cast<DType>(number);
      const std::string name{name_of(type)};
      if (can_be_part(Kind::tensor, type)) tensor_types_[number] = torch_.attr(name.c_str());
      if (can_be_part(Kind::array, type)) array_types_[number] = py::dtype{name};
    }
  }

  /// These two skip the lookup of a name, which takes as long as the rest of the call.
  static py::object read(const py::object& property, py::handle self) {
    return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), self.ptr(), nullptr));
  }
  static py::object call(const py::object& function, py::handle argument) {
    return checked(park_at_exit([&] { return PyObject_CallOneArg(function.ptr(), argument.ptr()); }));
  }

  [[nodiscard]] std::optional<DType> tensor_type(py::handle dtype) const noexcept {
    for (std::size_t number = 0; number < tensor_types_.size(); ++number) {
      if (dtype.is(tensor_types_[number])) return static_cast<DType>(number);
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<DType> array_type(const py::dtype& dtype) const {
    for (std::size_t number = 0; number < array_types_.size(); ++number) {
      const py::object& known = array_types_[number];
      if (!known || py::reinterpret_borrow<py::dtype>(known).num() != dtype.num()) continue;
      // An array that was unpickled has a copy of the usual dtype.
      const bool same =
          dtype.is(known) || (dtype.equal(known) && !dtype.has_fields() && dtype.attr("metadata").is_none());
      return same ? std::optional{static_cast<DType>(number)} : std::nullopt;
    }
    return std::nullopt;
  }

  [[nodiscard]] py::object make_tensor(const Layout& layout, void* data, ManagedPtr managed) const {
    // PyTorch copies these during the call.
    std::array<std::int64_t, max_part_rank> shape;
    std::array<std::int64_t, max_part_rank> strides;
    for (std::size_t axis = 0; axis < layout.axes.size(); ++axis) {
      shape[axis] = layout.axes[axis].extent;
      strides[axis] = layout.axes[axis].stride;
    }
    const auto& facts = headrace::detail::feed::dtypes[static_cast<std::size_t>(layout.type)];
    const DLDataType type{facts.dlpack_code, static_cast<std::uint8_t>(8 * facts.size), 1};
    const auto rank = static_cast<int>(layout.axes.size());
    managed->dl_tensor = {data, {kDLCPU, 0}, rank, type, shape.data(), strides.data(), 0};
    const py::object capsule = checked(PyCapsule_New(managed.get(), "dltensor", [](PyObject* self) {
      // PyTorch renames a capsule whose tensor it has taken.
      if (PyCapsule_IsValid(self, "dltensor") != 0)
        CallDeleter{}(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, "dltensor")));
    }));
    [[maybe_unused]] const DLManagedTensor* const owned_by_capsule = managed.release();
    return call(from_dlpack_, capsule);
  }

  /// Without `data`, NumPy allocates room for the count of elements.
  [[nodiscard]] py::array make_array(const Layout& layout, const void* data, py::handle base) const {
    std::vector<py::ssize_t> shape;
    std::vector<py::ssize_t> strides;
    for (const Axis axis : layout.axes) {
      shape.push_back(axis.extent);
      strides.push_back(axis.stride * static_cast<std::int64_t>(size_of(layout.type)));
    }
    const auto type = py::reinterpret_borrow<py::dtype>(array_types_[static_cast<std::size_t>(layout.type)]);
    return {type, std::move(shape), std::move(strides), data, base};
  }

  [[nodiscard]] py::object copy_array(const Layout& layout, ConstBytes from) const {
    if (span_of(layout.axes) != count_of(layout.axes)) throw_malformed("an array is not dense");
    py::array made = make_array(layout, nullptr, {});
    headrace::detail::copy_bytes(static_cast<std::byte*>(made.mutable_data()), from.data(), from.size());
    return made;
  }

  py::object torch_ = py::module_::import("torch");
  py::object tensor_ = torch_.attr("Tensor");
  py::object strided_ = torch_.attr("strided");
  py::object from_dlpack_ = torch_.attr("_C").attr("_from_dlpack");
  /// A program may patch `Tensor`, but not this base class.
  py::object base_ = torch_.attr("_C").attr("TensorBase");
  py::object dtype_ = base_.attr("dtype");
  py::object shape_ = base_.attr("shape");
  py::object layout_ = base_.attr("layout");
  py::object is_cpu_ = base_.attr("is_cpu");
  py::object is_nested_ = base_.attr("is_nested");
  py::object requires_grad_ = base_.attr("requires_grad");
  py::object stride_ = base_.attr("stride");
  py::object data_ptr_ = base_.attr("data_ptr");
  py::object is_neg_ = base_.attr("is_neg");
  py::object is_conj_ = base_.attr("is_conj");
  /// Named tensors are a prototype, which a later PyTorch may lack.
  py::object has_names_ = py::getattr(base_, "has_names", py::none());
  py::object array_ = py::module_::import("numpy").attr("ndarray");
  py::object memmap_ = py::module_::import("numpy").attr("memmap");
  Types tensor_types_;
  Types array_types_;
};

}  // namespace binding::codec
