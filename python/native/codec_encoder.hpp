// Writes a value in the format of codec_format.hpp.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory_resource>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "codec.hpp"
#include "codec_part.hpp"
#include "gil.hpp"

namespace binding::codec {

/// Collects the parts of one value while it is pickled, and then writes them with the pickle.
class Encoder {
 public:
  /// Gives the function for `Pickler.persistent_id`. The pickler calls it for every object, so it avoids
  /// pybind11's dispatch.
  static py::object persistent_id(py::handle self) {
    static PyMethodDef definition{"persistent_id", &Encoder::identify, METH_O, nullptr};
    return checked(PyCFunction_New(&definition, self.ptr()));
  }

  void write(const py::bytes& pickled, const Outgoing& out) const {
    using headrace::detail::round_up;
    using headrace::detail::feed::tensor_alignment;
    if (out.writer == nullptr)
      throw headrace::Error{headrace::Errc::invalid_handle,
                            "a batch can be encoded only inside its callback"};
    const std::string_view pickle = pickled;
    const std::vector<Place> places = choose_places(headrace::detail::feed::max_tensors - 1);
    const std::size_t head = head_size(pickle, places);
    std::size_t total = round_up(head, tensor_alignment);
    for (std::size_t number = 0; number < parts_.size(); ++number) {
      if (places[number] == Place::apart) total += round_up(parts_[number].layout.size(), tensor_alignment);
    }

    // Winning the GIL back can take longer than a small copy.
    std::optional<WithoutGil> released;
    if (total >= 256 * headrace::detail::kib) released.emplace();
    const Stores stores = total >= min_uncached_batch ? Stores::uncached : Stores::cached;
    out.writer->reserve(total);
    write_head(pickle, places, out.writer->add("head", DType::uint8, {head}).data());
    for (std::size_t number = 0; number < parts_.size(); ++number) {
      if (places[number] != Place::apart) continue;
      const Part& part = parts_[number];
      part.copy_to(out.writer->add(std::to_string(number), DType::uint8, {part.layout.size()}).data(),
                   stores);
    }
  }

  [[nodiscard]] py::bytes to_bytes(const py::bytes& pickled) const {
    const std::string_view pickle = pickled;
    const std::vector<Place> places = choose_places(0);
    const py::bytes made{nullptr, head_size(pickle, places)};
    write_head(pickle, places, reinterpret_cast<std::byte*>(PyBytes_AS_STRING(made.ptr())));
    return made;
  }

 private:
  /// A smaller part is copied by the trainer, so that keeping it keeps nothing else.
  static constexpr std::size_t min_apart_size = 64 * headrace::detail::kib;
  /// A batch of this size does not fit in a core's own cache. Uncached stores write it a fifth sooner, and
  /// the trainer reads it no later.
  static constexpr std::size_t min_uncached_batch = 2 * headrace::detail::mib;

  static PyObject* identify(PyObject* self, PyObject* value) {
    try {
      const Torch& torch = Torch::get();
      if (!torch.is_tensor(value) && !torch.is_array(value) && !is_stack(value)) Py_RETURN_NONE;
      const std::optional<std::size_t> number = py::handle{self}.cast<Encoder&>().number_of(value);
      if (!number) Py_RETURN_NONE;
      return PyLong_FromSize_t(*number);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }

  std::optional<std::size_t> number_of(py::handle value) {
    if (const auto known = numbers_.find(value.ptr()); known != numbers_.end()) return known->second.number;
    std::optional<Part> part = part_for(value);
    if (!part) return std::nullopt;
    const std::size_t number = parts_.size();
    parts_.push_back(std::move(*part));
    numbers_.emplace(value.ptr(), Seen{number, py::reinterpret_borrow<py::object>(value)});
    return number;
  }

  [[nodiscard]] std::vector<Place> choose_places(std::size_t most_apart) const {
    std::vector<Place> places(parts_.size(), Place::in_head);
    for (std::size_t number = 0; number < parts_.size() && most_apart != 0; ++number) {
      if (parts_[number].layout.size() < min_apart_size) continue;
      places[number] = Place::apart;
      --most_apart;
    }
    return places;
  }

  [[nodiscard]] std::size_t head_size(std::string_view pickle, std::span<const Place> places) const {
    std::size_t size = sizeof(Preamble) + pickle.size();
    for (std::size_t number = 0; number < parts_.size(); ++number) {
      const Layout& layout = parts_[number].layout;
      size += sizeof(PartRecord) + layout.axes.size() * sizeof(Axis);
      if (places[number] == Place::in_head) size += layout.size();
    }
    return size;
  }

  void write_head(std::string_view pickle, std::span<const Place> places, std::byte* to) const {
    using headrace::detail::bytes_of;
    const auto put = [&](ConstBytes bytes) { to = std::ranges::copy(bytes, to).out; };
    put(bytes_of(Preamble{.parts = parts_.size(), .pickle_size = pickle.size()}));
    put(std::as_bytes(std::span{pickle}));
    for (std::size_t number = 0; number < parts_.size(); ++number) {
      const auto& [kind, type, axes] = parts_[number].layout;
      put(bytes_of(PartRecord{kind, type, places[number], static_cast<std::uint8_t>(axes.size())}));
      put(std::as_bytes(std::span{axes.data(), axes.size()}));
      if (places[number] == Place::in_head) to = parts_[number].copy_to(to, Stores::cached);
    }
  }

  /// The object is kept so that no later one can have its address.
  struct Seen {
    std::size_t number;
    py::object value;
  };

  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::deque<Part> parts_{&arena_};
  std::pmr::unordered_map<PyObject*, Seen> numbers_{&arena_};
};

}  // namespace binding::codec
